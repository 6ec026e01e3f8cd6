"""What the command shows of its communication: SHARP, waits, traces and bandwidths."""

import json
import re

import pytest

from background import Training, only_error
from training import (
    DEVICE,
    ON_STAND_IN,
    edit_json,
    metrics_of,
    random_rows,
    shardwright,
    train,
    write_rows,
)

pytestmark = pytest.mark.gpu


def slices_of(trace, rank, category):
    return [e for e in trace if e["ph"] == "X" and e["pid"] == rank and e["cat"] == category]


def test_a_profile_has_each_rank_and_unit_and_agrees_with_the_metrics(job):
    printed = train(**job, nproc=2, steps=6, profile=True, sharp="auto")
    assert printed.count("SHARP: not in use on the shards group") == 1
    assert str(job["out"] / "trace.json") in printed
    trace = json.loads((job["out"] / "trace.json").read_text())["traceEvents"]
    assert {e["args"]["name"] for e in trace if e["name"] == "process_name"} == {"rank 0", "rank 1"}

    waited = {}
    for rank in (0, 1):
        names = [e["name"] for e in trace if e["pid"] == rank]
        for layer in ("model.layers.0", "model.layers.1"):
            for what in ("forward", "backward", "gather", "reduce", "wait gather", "wait reduce"):
                assert names.count(f"{what} {layer}") >= 3, (what, layer)
        assert names.count("optimizer") == 3
        steps = slices_of(trace, rank, "step")
        assert [step["name"] for step in steps] == ["step 3", "step 4", "step 5"]
        waits = slices_of(trace, rank, "wait")
        for number, step in enumerate(steps, start=3):
            inside = [w for w in waits if 0 <= w["ts"] - step["ts"] <= step["dur"]]
            waited.setdefault(number, []).append(sum(w["dur"] for w in inside) / 1e6)
    for number, seconds in waited.items():
        line = metrics_of(job["out"])[number - 1]
        rounding = len(waits) * 1e-6  # a trace counts whole microseconds
        assert line["comm_wait_s"] == pytest.approx(max(seconds), abs=rounding)
        assert line["comm_wait_min_s"] == pytest.approx(min(seconds), abs=rounding)
        assert seconds[line["slowest_rank"]] == pytest.approx(min(seconds), abs=2 * rounding)


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU neither sequence takes long")
def test_the_rank_with_the_most_work_is_named_as_the_slowest(job):
    # Rank 1 has a long sequence in every step, and rank 0 has next to nothing.
    rows = [{"input_ids": [5] * length} for length in (2, 4096)]
    edit_json(job["model"] / "config.json", max_position_embeddings=4096)
    job |= {"data": write_rows(job["data"], rows), "seq_len": 4096, "global_batch": 2}
    train(**job, nproc=2, steps=3, no_pack=True, no_shuffle=True)
    assert metrics_of(job["out"])[-1]["slowest_rank"] == 1


def test_required_sharp_stops_the_job_and_names_what_conflicts(job):
    job |= {"nproc": 2, "sharp": "require"}
    error = only_error(train(status=2, env={"NCCL_COLLNET_ENABLE": "0"}, **job))
    assert "not in use" in error and "NCCL_COLLNET_ENABLE=0" in error
    assert not (job["out"] / "metrics.jsonl").exists()
    error = only_error(train(status=2, **job, reduce="exchange"))
    assert "--sharp require conflicts with --reduce exchange" in error


@pytest.mark.slow
@pytest.mark.skipif(ON_STAND_IN, reason="it would take many minutes to move these gigabytes")
def test_doctor_measures_each_group_of_the_mesh():
    printed = shardwright("doctor", nproc=4, replicas=2, context_parallel=2, sharp="auto")
    assert printed.count("SHARP: not in use") == 1
    assert re.findall(r"(\w+): 2 ranks", printed) == ["shards", "replicas", "context"]
    rows = re.findall(r"^(\S.*?) +ok +(\d+) +(\S+) +(\S+) +(\S+)$", printed, re.MULTILINE)
    assert len(rows) == 12
    for name, *figures in rows:
        mebibytes, milliseconds, algorithm, bus = map(float, figures)
        assert algorithm == pytest.approx(mebibytes * 2**20 / milliseconds / 1e6, 0.01, 1e-3)
        # On two ranks, half of the bytes cross, and in an all-reduce they do so twice.
        assert bus == pytest.approx(algorithm * (1 if name == "all-reduce" else 0.5), abs=1e-3)


@pytest.mark.skipif(DEVICE != "cpu", reason="only CPU runs repeat bit for bit")
def test_a_stop_saves_without_evaluating_and_the_resume_catches_up(job, tmp_path):
    job |= {"steps": 1, "nproc": 2, "eval_every": 1, "micro_batch": 1, "no_pack": True}
    job["eval_data"] = write_rows(tmp_path / "eval.jsonl", random_rows(600, seed=1))
    with Training(**job, profile=True) as run:
        # The trace is written between the step and its evaluation, which has 300 passes.
        run.wait_until((job["out"] / "trace.json").exists)
        run.process.terminate()
        run.wait(75)
    line = metrics_of(job["out"])[-1]
    assert line["eval_deferred"] and "eval_loss" not in line
    assert (job["out"] / "checkpoints/step-1").exists() and not (job["out"] / "final").exists()

    train(**job)
    train(**job | {"out": tmp_path / "unbroken"})
    resumed, unbroken = metrics_of(job["out"]), metrics_of(tmp_path / "unbroken")
    for ours, theirs in zip(resumed, unbroken, strict=True):
        assert ours.keys() == theirs.keys()
        assert all(ours[key] == theirs[key] for key in ("step", "loss", "eval_loss"))
    assert (job["out"] / "final").exists()
