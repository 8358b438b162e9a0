"""A real command in the background, with all the processes that it starts."""

import os
import sys
import tempfile
import time
from contextlib import suppress

import psutil

from snugfit.cli.main import main

from support.groups import forking
from support.jobs import as_flags, child_environment


def _start(arguments, log, environment):
    os.environ.update(environment)
    tempfile.tempdir = None  # so that TMPDIR is read again
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    if arguments[0] == "snugfit":  # this fork has done its imports already
        sys.exit(main(arguments[1:]))
    os.execvp(arguments[0], arguments)


class Command:
    """On leaving, it kills those of its own processes that are still there."""

    def __init__(self, arguments, log, **environment):
        self._log, self._seen = log, set()
        log.write_text("")
        environment = child_environment(OMP_NUM_THREADS="1", **environment)
        self._fork = forking().Process(
            target=_start, args=(list(map(str, arguments)), log, environment)
        )
        self._fork.start()
        self.process = psutil.Process(self._fork.pid)

    @classmethod
    def train(cls, method, options, log, **environment):
        return cls(["snugfit", "train", method, *as_flags(options)], log, **environment)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._look()
        for process in (self.process, *self._seen):
            with suppress(psutil.NoSuchProcess):  # psutil also checks that the id was not reused
                process.kill()
        self._fork.join()

    @property
    def output(self):
        return self._log.read_text()

    def rank(self, number):
        (found,) = (p for p in self.process.children() if p.cmdline()[-2] == str(number))
        return found

    def wait_until(self, condition, seconds=240):
        give_up = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < give_up, f"gave up waiting:\n{self.output}"
            self._look()
            time.sleep(0.05)
        self._look()

    def wait_for(self, condition):
        self.wait_until(lambda: condition() or not self._fork.is_alive())
        assert condition(), f"it ended early:\n{self.output}"

    def finish(self, seconds=240):
        """Its exit status, once no process of its own is left."""
        self.wait_until(lambda: not self._fork.is_alive() and not self._left(), seconds)
        return self._fork.exitcode

    def _look(self):
        with suppress(psutil.NoSuchProcess):
            self._seen.update(self.process.children(recursive=True))

    def _left(self):
        for process in self._seen:
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    return True
        return False
