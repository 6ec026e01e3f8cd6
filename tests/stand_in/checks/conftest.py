"""The stand-in's own checks. test_stand_in.py runs them, with `--keep-going`."""

import pytest
from mistakes import faults


@pytest.fixture(autouse=True)
def expected_faults(request):
    """None, unless the check is marked with their number. `faults(None)` counts for itself."""
    marker, before = request.node.get_closest_marker("faults"), faults()
    yield
    expected = marker.args[0] if marker else 0
    assert expected is None or faults() - before == expected
