"""Token files from Megatron's own builder give the rows that the same ids give as JSON."""

import random
import struct
from dataclasses import replace

import numpy as np
import pytest
import torch
from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder

from data_support import build_megatron, sequences_of, write_rows
from shardwright.data import DataOptions, prepare
from shardwright.errors import InputError

LENGTHS = [5, 0, 8, 1, 9, 2, 15, 16, 30]
DOCUMENTS = [random.Random(length).choices(range(100), k=length) for length in LENGTHS]


@pytest.fixture
def tokens(tmp_path):
    def prepared(*sources, **settings):
        options = replace(DataOptions(tmp_path / "model", 100, 8), **settings)
        return prepare(list(map(str, sources)), options, cache_dir=tmp_path / "cache")

    return prepared


def as_json(folder, documents):
    return write_rows(folder / "rows.jsonl", [{"input_ids": ids} for ids in documents])


@pytest.mark.parametrize("overlong", ["split", "truncate", "drop"])
@pytest.mark.parametrize("dtype", [member.name for member in DType])
def test_every_dtype_gives_the_sequences_of_the_same_rows(tmp_path, tokens, dtype, overlong):
    ours = tokens(
        build_megatron(tmp_path / "a.v1", DOCUMENTS, getattr(np, dtype)), overlong=overlong
    )
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    expected = tokens(as_json(tmp_path, DOCUMENTS), overlong=overlong)
    assert ours.counts == expected.counts
    assert sequences_of(ours, 8, 40) == sequences_of(expected, 8, 40)


def test_ids_use_the_whole_range_of_their_type(tmp_path, tokens):
    for dtype, largest in [(np.uint8, 255), (np.uint16, 65535), (np.int32, 200_000)]:
        file = tokens(build_megatron(tmp_path / "a", [[0, largest]], dtype), vocab_size=200_001)
        assert sequences_of(file, 8, 1) == [[[0, largest]]]


def test_a_pair_has_many_names_and_joins_other_files(tmp_path, tokens):
    (tmp_path / "set").mkdir()
    prefix = build_megatron(tmp_path / "set/a", DOCUMENTS[:5])
    names = [prefix, f"{prefix}.bin", f"{prefix}.idx", f"{prefix}.*", prefix.parent]
    files = [tokens(name) for name in names]
    assert len({file.fingerprint for file in files}) == 1
    assert [file.from_cache for file in files] == [False, True, True, True, True]

    empty, last = (
        build_megatron(tmp_path / "empty", []),
        build_megatron(tmp_path / "last", DOCUMENTS[7:]),
    )
    joined = tokens(prefix, empty, as_json(tmp_path, DOCUMENTS[5:7]), last, overlong="split")
    expected = tokens(as_json(tmp_path, DOCUMENTS), overlong="split")
    assert sequences_of(joined, 8, 40) == sequences_of(expected, 8, 40)


def test_the_fingerprint_follows_the_rows_and_not_the_path(tmp_path, tokens):
    first = tokens(build_megatron(tmp_path / "a", DOCUMENTS)).fingerprint
    assert tokens(build_megatron(tmp_path / "b", DOCUMENTS)).fingerprint == first
    assert tokens(tmp_path / "a", overlong="truncate").fingerprint != first
    assert (
        tokens(build_megatron(tmp_path / "a", [ids[::-1] for ids in DOCUMENTS])).fingerprint
        != first
    )


def test_sequences_of_no_document_stand_alone_and_merged_files_open(tmp_path, tokens):
    builder = IndexedDatasetBuilder(str(tmp_path / "b.bin"), np.uint16, multimodal=False)
    builder.add_index(str(build_megatron(tmp_path / "a", [[1, 2, 3, 4]])))
    builder.add_item(torch.tensor([5, 6]))
    builder.add_item(torch.tensor([7, 8]))
    builder.finalize(str(tmp_path / "b.idx"))
    rows = sequences_of(tokens(tmp_path / "b"), 8, 1, shuffle=False)
    assert rows == [[[1, 2, 3, 4], [5, 6], [7, 8]]]


@pytest.mark.parametrize(
    ("dtype", "wrong"),
    [(np.uint16, 100), (np.int8, -1), (np.int64, 2**32), (np.float32, 1.5), (np.float64, np.nan)],
)
def test_a_bad_id_is_named_before_training_and_also_when_it_is_read(tmp_path, tokens, dtype, wrong):
    checked = tokens(build_megatron(tmp_path / "a", [[1, 2], [3, 4]], dtype))
    build_megatron(tmp_path / "a", [[1, 2], [3, wrong]], dtype)
    with pytest.raises(InputError, match=rf"a\.bin, token 4: it is {wrong}, .* has 100 tokens"):
        tokens(tmp_path / "a")
    with pytest.raises(InputError, match=r"a\.bin, document 2: it holds the id"):
        sequences_of(checked, 8, 1)


def test_other_refusals_name_their_cause(tmp_path, tokens):
    prefix = build_megatron(tmp_path / "a", DOCUMENTS)
    with pytest.raises(InputError, match="document 5: it has 9 tokens, but --seq-len is 8"):
        tokens(prefix, overlong="error")
    with pytest.raises(InputError, match="no target tokens"):
        tokens(build_megatron(tmp_path / "short", [[1]]))
    index = build_megatron(tmp_path / "modes", [[1, 2]], multimodal=True).with_suffix(".idx")
    assert tokens(index).counts.tokens == 2
    index.write_bytes(index.read_bytes()[:-1] + b"\1")
    with pytest.raises(InputError, match="multimodal"):
        tokens(index)
    whole = prefix.with_suffix(".bin").read_bytes()
    for content, message in [(whole[:-2], "cut short"), (whole + b"\0\0", "describes 172 bytes")]:
        prefix.with_suffix(".bin").write_bytes(content)
        with pytest.raises(InputError, match=message):
            tokens(prefix)


def test_any_damage_to_the_index_is_refused(tmp_path, tokens):
    index = build_megatron(tmp_path / "a", DOCUMENTS[:3]).with_suffix(".idx")
    good = index.read_bytes()
    damaged = [good[:size] for size in range(len(good))]
    damaged += [good[:at] + bytes([good[at] ^ 0x80]) + good[at + 1 :] for at in range(len(good))]
    # Counts whose sizes in bytes wrap round to the true ones.
    damaged += [good[:18] + struct.pack("<QQ", 6 + 2**62, 4 + 2**61) + good[34:]]
    for content in damaged:
        index.write_bytes(content)
        with pytest.raises(InputError, match=r"a\.idx"):
            tokens(index)
