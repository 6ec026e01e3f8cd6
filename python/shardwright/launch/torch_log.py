"""Torch's own log, in which its store prints a backtrace for each connection that it loses."""

import os


def quiet_torch() -> None:
    """For the ranks, and for this process unless it has torch: the level is read as that loads."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
