import os

import pytest

# With more threads than free cores, OpenMP's spinning makes tiny models many times slower.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def private_token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def job(tmp_path):
    """The flags of a short run of a tiny model."""
    from training import random_rows, save_model, write_rows

    return {
        "model": save_model(tmp_path / "model"),
        "data": write_rows(tmp_path / "rows.jsonl", random_rows(20)),
        "out": tmp_path / "run",
        "seq_len": 16,
    }
