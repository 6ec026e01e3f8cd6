"""The manual's commands, as written, in a folder that holds small stand-ins for what they name."""

import json
import re
import runpy
import shlex
import shutil
from dataclasses import fields
from operator import attrgetter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from manual import PAGES, ROOT, blocks, commands
from pretrained import MODEL, REVISION, needs_the_hub
from training import in_a_fork, save_model, write_rows

MEGATRON = ROOT / "tests/python/fixtures/megatron"


def add_models(folder):
    small = save_model(folder / MODEL, vocab_size=49152, max_position_embeddings=128)
    AutoTokenizer.from_pretrained(MODEL, revision=REVISION).save_pretrained(small)
    for name in ("MODEL", "my-model"):
        (folder / name).symlink_to(small)
    experts = save_model(
        folder / "ibm-granite/granite-3.1-1b-a400m-instruct",
        "granitemoe",
        vocab_size=49152,
        max_position_embeddings=128,
    )
    AutoTokenizer.from_pretrained(small).save_pretrained(experts)
    shapes = runpy.run_path(ROOT / "benchmarks/harness.py")["CONFIGS"]
    configs = {
        "Qwen/Qwen2.5-7B": json.loads((MEGATRON / "config.json").read_text()),
        "Qwen/Qwen2.5-1.5B-Instruct": shapes["qwen2.5-1.5b"],
        "Qwen/Qwen3-8B": shapes["qwen3-8b"],
        "meta-llama/Llama-3.1-8B": shapes["llama-3.1-8b"],
        "meta-llama/Llama-3.1-70B": shapes["llama-3.1-70b"],
    }
    for name, config in configs.items():
        (folder / name).mkdir(parents=True)
        (folder / name / "config.json").write_text(json.dumps(config))
    (folder / "megatron-run").symlink_to(MEGATRON / "0.17-dp_reshardable")


def add_data(folder):
    for name in ("examples", "web", "code", "runs"):
        (folder / name).mkdir()
    for name in ("examples/chat.jsonl", "chat.jsonl"):
        shutil.copyfile(ROOT / "examples/chat.jsonl", folder / name)
    (folder / "examples/recipes").symlink_to(ROOT / "examples/recipes")
    (folder / "prompts.txt").write_text("Who are you?\n")
    (folder / "web/page.txt").write_text("A page of text.")
    pq.write_table(pa.table({"text": ["print(1)", "print(2)"]}), folder / "code/part.parquet")
    write_rows(folder / "data.jsonl", [{"input_ids": [1, 2, 3, row]} for row in range(8)])
    pair = {"prompt": "The sky is", "chosen": " blue.", "rejected": " green."}
    write_rows(folder / "pairs.jsonl", [pair] * 4)
    for name, run in ("a", "demo"), ("b", "again"):
        (folder / "runs" / name).symlink_to(run)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    add_models(folder)
    add_data(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield folder


def run_on_this_machine(line):
    """One host stands for several, and training stops early."""
    line = line.replace("...", "--model MODEL --data chat.jsonl --out run").replace("/shared/", "")
    line = re.sub(r"--rdzv-endpoint \S+", "--rdzv-endpoint 127.0.0.1 --nnodes 1", line)
    words = shlex.split(line, comments=True)[1:]
    if words[0] == "train":
        shutil.rmtree("run", ignore_errors=True)
        words += ["--stop-after", "4", "--device", "cpu"]
    return in_a_fork(words, status=2 if "--sharp require" in line else 0)


@needs_the_hub
def test_every_command_runs_and_prints_what_is_shown(workspace):
    printed = {}
    for page in PAGES:
        for line in commands(page):
            if line not in printed:
                printed[line] = run_on_this_machine(line)
    assert len(printed) >= 12
    assert (workspace / "both.pdf").exists()

    everything = "".join(printed.values())
    (preview,) = blocks("docs/data.md", "text")
    assert (
        preview.split() == next(text for line, text in printed.items() if "preview" in line).split()
    )
    plan = next(block for block in blocks("docs/memory.md", "") if block.startswith("$"))
    for shown in plan.splitlines()[2:-1]:
        assert shown in everything


@needs_the_hub
def test_the_python_example_prepares_data(workspace):
    (example,) = blocks("docs/data.md", "python")
    names = {}
    exec(example, names)
    assert names["file"].counts.rows == 100


@needs_the_hub
def test_the_sessions_examples_run(workspace):
    names = {"MODEL": MODEL}
    for example in blocks("docs/session.md", "python"):
        exec(example, names)
    assert names["loss"] > 0
    assert (workspace / "adapter/adapter_model.safetensors").exists()


@needs_the_hub
@pytest.mark.parametrize(
    "recipe", sorted((ROOT / "examples/recipes").iterdir()), ids=lambda p: p.stem
)
def test_a_recipe_fits_the_gpus_that_its_page_names(workspace, recipe):
    page = (ROOT / "docs/recipes.md").read_text()
    ((gpus, size),) = re.findall(rf"/{recipe.name}\) \|.*\| (\d+) \| (\w+) \|", page)
    printed = in_a_fork(["plan", "--json", "--config", str(recipe), "--gpu-memory", size])
    plan = json.loads(next(line for line in printed.splitlines() if line.startswith("{")))
    assert (plan["fits"], plan["ranks"], plan["settings"]["offload"]) == (True, int(gpus), "none")
    assert 0.1 < plan["flop"] / plan["estimated_step_s"] / 989e12 < 1  # of an H100's peak


def test_troubleshooting_quotes_messages_that_exist():
    kinds = ("src/**/*.cpp", "python/shardwright/**/*.py", "cmake/*.cmake")
    source = "".join(path.read_text() for kind in kinds for path in ROOT.glob(kind))
    source = re.sub(r'"\s+f?"', "", source)
    cells = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert cells
    for message in re.findall("`(.*?)`", " ".join(cells)):
        assert message in source, message


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_readme_leads_to_the_page_and_its_links_hold(page):
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), (path, anchor)


def test_the_table_of_other_trainers_has_their_real_settings():
    import trl
    from torchtitan.config import JobConfig

    lines = (ROOT / "docs/other-trainers.md").read_text().splitlines()
    rows = [line.split("|")[2:] for line in lines if line.startswith("| ")]
    of_trl, of_titan = (re.findall("`(.*?)`", " ".join(row[i] for row in rows)) for i in (0, 2))
    assert len(of_trl) > 10 and len(of_titan) > 10
    known = {field.name for kind in (trl.SFTConfig, trl.ModelConfig) for field in fields(kind)}
    assert set(of_trl) <= known
    attrgetter(*of_titan)(JobConfig())
