"""--report-to, against the real clients: W&B offline, and MLflow on a local database."""

import json
import sqlite3
import struct

import fsspec
import pytest

from training import metrics_of, shardwright, train, write_rows


@pytest.fixture
def tracked(job, tmp_path, monkeypatch):
    for name, value in {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CACHE_DIR": tmp_path,
        "WANDB_DATA_DIR": tmp_path,
        "WANDB_CONFIG_DIR": tmp_path,
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"input_ids": [4, 5]}])
    watched = dict(eval_split=3, eval_every=2, sample_prompts=prompts, sample_tokens=2)
    return job | watched | dict(steps=6, device="cpu", report_to=("wandb", "mlflow"))


def wandb_history(file):
    """Its log has LevelDB's format: records of 7 bytes of header, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, payload = file.read_bytes(), 7, b""
    while place + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, place)
        payload += data[place + 7 : place + 7 + length]
        place += 7 + length
        place += left if (left := -place % 32768) < 7 else 0
        if kind in (1, 4):
            items, payload = Record.FromString(payload).history.item, b""
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_a_resumed_run_goes_on_in_the_same_tracker_runs_and_fills_their_gaps(tracked, tmp_path):
    assert "failed" not in shardwright("train", **tracked, stop_after=2)
    train(**tracked | dict(report_to="none"), stop_after=4)
    assert "failed" not in shardwright("train", **tracked)
    steps = metrics_of(tracked["out"])
    losses = [(step["step"], step["loss"]) for step in steps]

    files = sorted(tracked["out"].glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name  # which is the run's id
    history = [row for file in files for row in wandb_history(file)]
    assert [
        (r["train/global_step"], r["train/loss"]) for r in history if "train/loss" in r
    ] == losses
    assert [r["train/global_step"] for r in history if "eval/loss" in r] == [0, 2, 4, 6]
    assert [r["train/global_step"] for r in history if "samples" in r] == [0, 2, 4, 6]

    database = sqlite3.connect(tmp_path / "mlflow.db")
    assert database.execute("select name, status from runs").fetchall() == [("run", "FINISHED")]
    query = "select step, value from metrics where key = 'train/loss' order by step"
    assert database.execute(query).fetchall() == losses
    assert database.execute("select value from params where key = 'steps'").fetchall() == [("6",)]


def test_the_login_in_a_url_reaches_no_tracker_and_no_model_card(tracked, tmp_path):
    url = "memory://name:hunter2@bucket/rows.jsonl"
    with fsspec.open(url, "wb") as file:
        file.write(tracked["data"].read_bytes())
    train(**tracked | dict(data=url, report_to="mlflow", steps=1))
    params = sqlite3.connect(tmp_path / "mlflow.db").execute("select * from params").fetchall()
    for text in (str(params), (tracked["out"] / "final/README.md").read_text()):
        assert "memory://bucket/rows.jsonl" in text and "hunter2" not in text


def test_a_tracker_that_fails_costs_the_run_nothing(tracked, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://here")
    printed = train(**tracked | dict(report_to="mlflow"))
    assert "mlflow failed" in printed and "finished" in printed
    assert len(metrics_of(tracked["out"])) == 6


def test_a_tracker_that_is_not_installed_is_named_first(tracked, monkeypatch):
    monkeypatch.setattr("shardwright.run.records.trackers.find_spec", lambda _: None)
    assert "pip install wandb" in train(**tracked | dict(model="/no/such/model"), status=2)
