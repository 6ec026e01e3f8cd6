"""A model's own JSON and headers are held to the limits too."""

import struct

import pytest

from training import save_model, train

DEEP = "[" * 100_000 + "]" * 100_000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", f'{{"a": {DEEP}}}'.encode(), "nested more than 64 deep"),
        ("model.safetensors.index.json", f'{{"a": {DEEP}}}'.encode(), "nested more than 64 deep"),
        ("model.safetensors.index.json", 100_000_001, "larger than the 100,000,000 bytes"),
        ("model-00001*", struct.pack("<Q", len(DEEP)) + DEEP.encode(), "nested more than 8 deep"),
        ("model-00001*", struct.pack("<Q", 100_000_001), "a header of at most 100000000 bytes"),
    ],
    ids=["deep config", "deep index", "huge index", "deep header", "huge header"],
)
def test_a_model_file_past_a_limit_is_named(job, tmp_path, name, content, message):
    job["model"] = save_model(tmp_path / "sharded", max_shard_size="9KB")
    path = next(job["model"].glob(name))
    with path.open("wb") as file:
        file.truncate(content) if isinstance(content, int) else file.write(content)
    printed = train(**job, status=2)
    assert path.name in printed
    assert message in printed
