import gc
import os
from pathlib import Path

import pytest

# With more threads than free cores, OpenMP's spinning makes tiny models many times slower.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# At the default of 700, walking the objects of torch and transformers takes an eighth of the time.
gc.set_threshold(100_000)

# The command sets this before torch loads, which is too late in a fork of this process: the store's
# threads would print among its lines. A command in a new process is left to set it for itself.
with pytest.MonkeyPatch.context() as while_loading:
    while_loading.setenv("TORCH_CPP_LOG_LEVEL", "ERROR")
    import torch  # noqa: F401


class Passes:
    """Lets a run that was cut short go on: see scripts/check-gpu."""

    def __init__(self, path):
        self._path = path

    def pytest_collection_modifyitems(self, items):
        passed = set(self._path.read_text().splitlines()) if self._path.exists() else set()
        for item in items:
            if item.nodeid in passed:
                item.add_marker(pytest.mark.skip("it has passed before"))

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed:
            with self._path.open("a") as file:
                print(report.nodeid, file=file)


def pytest_addoption(parser):
    parser.addoption(
        "--passed", type=Path, help="skip the tests in this file, and add those that pass"
    )


def pytest_configure(config):
    if path := config.getoption("passed"):
        config.pluginmanager.register(Passes(path))


def pytest_collection_finish():
    gc.freeze()  # a collection in a fork would copy every page that it shares


@pytest.fixture(scope="session", autouse=True)
def private_token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def pools(tmp_path_factory):
    from rank_pool import Pools

    pools = Pools(tmp_path_factory)
    yield pools
    pools.close()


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


@pytest.fixture
def network():
    from network import two_hosts

    with two_hosts() as made:
        yield made
