import ctypes
import os
import resource
import signal

import pytest


def faults():
    return ctypes.CDLL(None).stand_in_faults()


def segfaults(action):
    if (child := os.fork()) == 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        action()
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGSEGV


def raises(text, action):
    with pytest.raises(RuntimeError, match=text):
        action()
