"""`shardwright.train`, a Session under a launcher, remote paths, and released import paths."""

import importlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

import shardwright
from shardwright.errors import InputError
from training import metrics_of, train

SCRIPT = """
import sys, shardwright
for _ in range(2):
    session = shardwright.Session(sys.argv[1], device="cpu")
    loss = session.forward_backward([{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}])["loss"]
if session.rank == 0:
    print(session.world_size, loss, session.optim_step()["grad_norm"])
else:
    session.optim_step()
"""


def losses(out):
    return [step["loss"] for step in metrics_of(out)]


def test_train_is_the_command(job, tmp_path):
    train(**job | {"out": tmp_path / "command"}, steps=2, betas=(0.5, 0.6), pack="false")
    (tmp_path / "settings.yaml").write_text("steps: 9\nbetas: [0.5, 0.6]\n")
    keywords = dict(config=tmp_path / "settings.yaml", steps=2, pack=False, device="cpu", **job)
    with ThreadPoolExecutor() as threads:  # where no signal handler can be set
        assert threads.submit(shardwright.train, **keywords).result() == job["out"]
    assert losses(job["out"]) == losses(tmp_path / "command")


def test_the_launcher_of_one_rank_loads_no_torch_once_the_tokens_are_cached(job, tmp_path):
    train(**job | {"out": tmp_path / "earlier"}, steps=1)
    script = "import sys, shardwright; shardwright.train({}); sys.exit('torch' in sys.modules)"
    keywords = ", ".join(f"{name}='{value}'" for name, value in job.items())
    subprocess.run([sys.executable, "-c", script.format(f"{keywords}, steps=1")], check=True)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (dict(global_bach=2), "no setting global_bach: the nearest is global_batch"),
        (dict(steps=0), "steps cannot be 0"),
        (dict(dtype="fp16"), "dtype cannot be 'fp16'"),
        (dict(lr=[1, 2]), "lr takes one value"),
    ],
)
def test_a_bad_keyword_is_named(job, keywords, message):
    with pytest.raises(InputError, match=message):
        shardwright.train(**job, **keywords)


def test_a_session_runs_alone_and_under_torchrun(job, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    alone, on_two = (
        subprocess.check_output([sys.executable, *launcher, tmp_path / "script.py", job["model"]])
        for launcher in ([], torchrun)
    )
    ranks, *figures = map(float, alone.split())
    assert ranks == 1
    assert list(map(float, on_two.split())) == pytest.approx([2, *figures], rel=1e-5)


def test_a_model_and_data_may_lie_at_an_fsspec_path(job, tmp_path):
    store = fsspec.filesystem("memory")
    store.put(str(job["model"]), "/bucket/model", recursive=True)
    lines = job["data"].read_bytes().splitlines(keepends=True)
    store.pipe({"/bucket/rows/a.jsonl": b"".join(lines[:9]), "/bucket/rows/gone.jsonl": lines[0]})
    remote = dict(model="memory://bucket/model", seq_len=16, steps=2, device="cpu")
    shardwright.train(**remote, data="memory://bucket/rows", out=tmp_path / "before")
    store.rm("/bucket/rows/gone.jsonl")
    store.pipe("/bucket/rows/a.jsonl", b"".join(lines))
    expected = losses(shardwright.train(**job, steps=2, device="cpu"))
    for number, data in enumerate(["rows", "rows/*.jsonl", "rows/a.jsonl:2"]):
        out = shardwright.train(
            **remote, data=f"memory://bucket/{data}", out=tmp_path / str(number)
        )
        assert losses(out) == expected
    assert "model: memory://bucket/model" in (out / "settings.yaml").read_text()
    for data, message in [("memory://bucket/none", "no file is there"), ("nosuch://a", "nosuch")]:
        with pytest.raises(InputError, match=f"cannot fetch {data}.*{message}"):
            shardwright.train(**remote, data=data, out=tmp_path / "none")


@pytest.mark.parametrize(
    "path",
    [
        "checkpoint.save",
        "clipping.clip_grad_norm_",
        "cli.flags.with_settings",
        "hub.locate_model",
        "importing.import_checkpoint",
        "importing.convert.Imported",
        "megatron.patch",
        "mesh.DeviceMesh",
        "optim.AdamW",
        "patching.patch",
        "records.report.report",
        "tools.export.export",
        "train.bench.bench",
        "train.hosts.meeting.__name__",
        "train.run.train",
        "train.settings.Settings",
        "train.settings.data.DataSettings",
    ],
)
def test_a_released_import_path_leads_to_the_one_module(path):
    module, _, name = f"shardwright.{path}".rpartition(".")
    imported = importlib.import_module(module)
    assert hasattr(imported, name)
    assert sys.modules[imported.__name__] is imported
    assert imported.__spec__.name == imported.__name__
    assert callable(shardwright.train)
