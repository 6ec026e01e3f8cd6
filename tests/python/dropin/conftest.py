import pytest
from rank_pool import Pools


@pytest.fixture(scope="session")
def pools(tmp_path_factory):
    pools = Pools(tmp_path_factory)
    yield pools
    pools.close()
