"""The command in the background, for tests that do something to it while it runs."""

import multiprocessing
import os
import socket
import sys
import tempfile
import time
from contextlib import suppress

import psutil

from shardwright import cli
from training import DEVICE, command

PATIENCE = 120


def wait_until(condition, explain=lambda: "", seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.01)
    return result


def free_endpoint():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def steps_logged(out):
    metrics = out / "metrics.jsonl"
    return metrics.read_text().count("\n") if metrics.exists() else 0


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Training:
    """`shardwright train` in a fork of this process. No rank may outlive it."""

    def __init__(self, env=None, enter=lambda: None, **flags):
        self._out = flags["out"]
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self._seen = set()
        arguments = command("train", **dict(device=DEVICE, dtype="fp32") | flags)[2:]

        def as_the_command():
            os.dup2(self._log.fileno(), 1)
            os.dup2(self._log.fileno(), 2)
            sys.argv, sys.stdout, sys.stderr = arguments, sys.__stdout__, sys.__stderr__
            os.environ.update(env or {})
            enter()
            cli.main()

        self._fork = multiprocessing.get_context("fork").Process(target=as_the_command)
        self._fork.start()
        self.process = psutil.Process(self._fork.pid)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.ranks()
        self._fork.kill()
        self._fork.join()
        self._log.close()
        wait_until(lambda: not any(map(is_alive, self._seen)), lambda: self._seen, seconds=10)

    def printed(self):
        return os.pread(self._log.fileno(), 1 << 26, 0).decode(errors="replace")

    def ranks(self):
        with suppress(psutil.NoSuchProcess):
            children = self.process.children()
            self._seen.update(children)
            return children
        return []

    def rank(self, number):
        """Once it has been started."""

        def find():
            with suppress(psutil.Error):
                return [rank for rank in self.ranks() if rank.environ().get("RANK") == str(number)]

        return self.wait_until(find)[0]

    def wait_until(self, condition):
        def holds():
            was_running = self._fork.is_alive()
            result = condition()
            assert result or was_running, self.printed()
            return result

        return wait_until(holds, self.printed)

    def wait_for_step(self, step):
        self.wait_until(lambda: steps_logged(self._out) >= step)

    def wait(self, status=0):
        """Returns all that the command printed."""

        def has_ended():
            self.ranks()
            self._fork.join(0.1)
            return not self._fork.is_alive()

        wait_until(has_ended, self.printed)
        printed = self.printed()
        assert self._fork.exitcode == status, printed
        assert "Traceback" not in printed, printed
        assert status < 0 or not any(map(is_alive, self._seen))
        return printed


def only_error(printed):
    """The one error that was printed, which must come last."""
    assert sum(line.startswith("error: ") for line in printed.splitlines()) == 1, printed
    last = printed.splitlines()[-1]
    assert last.startswith("error: "), printed
    return last.removeprefix("error: ")
