"""Sources mixed by weight."""

import numpy as np
import pytest

from data_support import build_megatron, sequences_of, write_rows
from shardwright.data import DataOptions, prepare
from shardwright.errors import InputError
from training import metrics_of, train


@pytest.fixture
def mixed(tmp_path, monkeypatch):
    """Row n of source a, b or c is the ids (1, 2 or 3; n)."""
    monkeypatch.chdir(tmp_path)
    for number, (name, rows) in enumerate([("a", 5), ("b", 12), ("c:2", 3)], start=1):
        write_rows(tmp_path / name, [{"input_ids": [number, row]} for row in range(rows)])
    options = DataOptions(tmp_path / "model", 100, 2)
    return lambda *sources, **more: prepare(sources, options, cache_dir=tmp_path / "cache", **more)


def test_each_period_holds_each_source_as_often_as_its_weight(mixed):
    file = mixed("a:0.5", "b:.3", "c:2:2e-1")
    assert [(each.name, each.share) for each in file.shares] == [
        ("a", 0.5),
        ("b", 0.3),
        ("c:2", 0.2),
    ]
    assert file.counts.rows == 20
    rows = [sequence[0] for sequence in sequences_of(file, 2, 120)]
    assert [source for source, _ in rows] == [1, 2, 3, 1, 1, 2, 1, 3, 2, 1] * 12
    for source, size in [(1, 5), (2, 12), (3, 3)]:
        passes = np.reshape([row for owner, row in rows if owner == source], (-1, size))
        assert (np.sort(passes) == np.arange(size)).all()
        assert len(np.unique(passes, axis=0)) > 1


def test_only_the_proportions_matter(mixed):
    assert mixed("a:3", "b:1").fingerprint == mixed("a:0.75", "b:0.25").fingerprint
    others = [("a:3", "b:1"), ("a:3", "b:2"), ("b:1", "a:3"), ("a", "b")]
    assert len({mixed(*sources).fingerprint for sources in others}) == 4
    assert mixed("a:7").fingerprint == mixed("a").fingerprint
    assert mixed("c:2").counts.rows == 3
    tiny = mixed("a:1.2345678901234567e-30", "b:1")
    assert sequences_of(tiny, 2, 1, shuffle=False) == [[[2, 0]]]


@pytest.mark.parametrize(
    ("sources", "flag", "message"),
    [
        (["a:1", "b"], "--data", "'b' has no weight"),
        (["a:1", "b:0"], "--data", "above 0"),
        (["a:1", "b:-1"], "--data", "above 0"),
        (["a:1", "b:1"], "--eval-data", "takes no weights"),
        (["a:1", "gone:1"], "--data", "'gone': no such file"),
    ],
)
def test_a_bad_weight_is_named(mixed, sources, flag, message):
    with pytest.raises(InputError, match=message):
        mixed(*sources, flag=flag)


def test_a_mix_trains_alike_on_any_ranks_and_across_a_resume(job, tmp_path):
    corpus = build_megatron(tmp_path / "corpus", [list(range(length)) for length in (40, 7, 23)])
    job |= {"data": (f"{job['data']}:1", f"{corpus}:2"), "steps": 5, "global_batch": 5}
    assert "66.7% of the sequences come from" in train(**job | {"out": tmp_path / "whole"})
    train(**job, stop_after=2)
    train(**job, nproc=2)
    whole, resumed = metrics_of(tmp_path / "whole"), metrics_of(job["out"])
    assert [step["total_tokens"] for step in resumed] == [step["total_tokens"] for step in whole]
    assert [step["loss"] for step in resumed] == pytest.approx([s["loss"] for s in whole], rel=1e-5)
    job["data"] = (job["data"][0], f"{corpus}:3")
    assert "--allow-change" in train(**job, status=2)
