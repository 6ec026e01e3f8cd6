"""The limits that docs/data.md states: what is within them passes, and the rest is refused."""

import gzip
import json
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_support import prepare_sources
from shardwright.data import DataOptions, cache
from shardwright.data.columns import Columns
from shardwright.data.limits import LONGEST_HEADER, LONGEST_ROW
from shardwright.data.readers import documents, read_records
from shardwright.errors import InputError
from shardwright.json_files import LARGEST_CONFIG, read_object

MEBIBYTE = 1 << 20


def records(path):
    options = DataOptions(path.parent, 10, 10)
    return (record for _, record in read_records(path, options, Columns(None), lambda _: None))


def packed(path, start, filler, mebibytes):
    """A small file that stands for a large one."""
    path.write_bytes(gzip.compress(start) + gzip.compress(filler * MEBIBYTE) * mebibytes)
    return path


@pytest.mark.parametrize(
    ("name", "start", "filler", "message"),
    [
        ("a.jsonl.gz", b'\n{"text": "', b"a", "line 2: the row is longer than the 67,108,864"),
        ("a.txt.gz", b"one\n", b"a", "line 2: the line is longer than the 67,108,864"),
        ("a.csv.gz", b"text\n", b"a", "line 2: the line is longer than the 67,108,864"),
    ],
)
def test_an_endless_line_is_refused(tmp_path, name, start, filler, message):
    with pytest.raises(InputError, match=message):
        list(records(packed(tmp_path / name, start, filler, 65)))


def test_the_longest_row_passes(tmp_path):
    path = packed(tmp_path / "a.jsonl.gz", b'{"text": "', b"a", 63)
    path.write_bytes(path.read_bytes() + gzip.compress(b"a" * (MEBIBYTE - 12) + b'"}'))
    assert [len(record["text"]) for record in records(path)] == [LONGEST_ROW - 12]


def test_a_bomb_is_refused_before_any_row_is_read(tmp_path):
    bomb = packed(tmp_path / "a.jsonl.gz", b'{"text": "a"}', b"\n", 4096)
    with pytest.raises(InputError, match="unpacks to more than 200 times its size"):
        next(records(bomb))


def test_a_huge_row_of_parquet_is_refused(tmp_path):
    rows = pa.table({"text": ["a", "a" * (LONGEST_ROW + 1)]})
    pq.write_table(rows, tmp_path / "a.parquet", compression="zstd", write_statistics=False)
    with pytest.raises(InputError, match="row 2: a row here is larger"):
        next(records(tmp_path / "a.parquet"))


def test_a_huge_file_that_is_no_data_is_refused_before_it_is_hashed(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "hash_file", lambda _: pytest.fail("it was hashed"))
    with (tmp_path / "zeros.jsonl").open("wb") as file:
        file.truncate(1 << 30)
    with pytest.raises(InputError, match="line 1: not text"):
        prepare_sources(tmp_path, [tmp_path / "zeros.jsonl"])


def test_a_long_header_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("text" + ",a" * (LONGEST_HEADER // 2))
    with pytest.raises(InputError, match="line 1: a header may have 1,048,576 characters"):
        next(records(tmp_path / "a.csv"))


@pytest.mark.parametrize("read", [lambda path: next(records(path)), read_object])
def test_nesting_is_taken_to_64_levels(tmp_path, read):
    def nested(depth):
        (tmp_path / "a.json").write_text('{"a": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}")
        return tmp_path / "a.json"

    assert list(read(nested(64))) == ["a"]
    for depth in (65, 100_000):
        with pytest.raises(InputError, match="nested more than 64 deep"):
            read(nested(depth))


def test_a_huge_config_is_refused(tmp_path):
    with (tmp_path / "config.json").open("wb") as file:
        file.truncate(LARGEST_CONFIG + 1)
    with pytest.raises(InputError, match="larger than the 100,000,000 bytes"):
        read_object(tmp_path / "config.json")


def test_a_long_text_becomes_several_rows_and_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(documents, "_LONGEST_DOCUMENT", 8)
    (tmp_path / "a.txt").write_text("one\ntwo\nthree\nfour\nfive")
    assert [row["text"] for row in records(tmp_path / "a.txt")] == [
        "one\ntwo",
        "three\nfour",
        "five",
    ]
    assert "is read as several rows" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.json", "a.csv"])
def test_a_file_is_never_held_whole(tmp_path, name):
    texts = ["a" * 4000] * 1000
    in_one_array = json.dumps([{"text": text} for text in texts])
    (tmp_path / name).write_text(in_one_array if name == "a.json" else "\n".join(["text", *texts]))
    tracemalloc.start()
    try:
        assert sum(1 for _ in records(tmp_path / name)) == 1000
        assert tracemalloc.get_traced_memory()[1] < MEBIBYTE
    finally:
        tracemalloc.stop()
