"""A real command in the background, with all the processes that it starts."""

import subprocess
import sys
import time
from contextlib import suppress

import psutil

from support.jobs import as_flags, child_environment


class Command:
    """On leaving, it kills those of its own processes that are still there."""

    def __init__(self, arguments, log, **environment):
        self._log, self._seen = log, set()
        with log.open("w") as file:
            self.process = psutil.Popen(
                list(map(str, arguments)),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env=child_environment(OMP_NUM_THREADS="1", **environment),
            )

    @classmethod
    def train(cls, method, options, log, **environment):
        return cls(
            [sys.executable, "-m", "snugfit", "train", method, *as_flags(options)],
            log,
            **environment,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._look()
        for process in (self.process, *self._seen):
            with suppress(psutil.NoSuchProcess):  # psutil also checks that the id was not reused
                process.kill()
        self.process.wait()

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
        self.wait_until(lambda: condition() or self.process.poll() is not None)
        assert condition(), f"it ended early:\n{self.output}"

    def finish(self, seconds=240):
        """Its exit status, once no process of its own is left."""
        self.wait_until(lambda: self.process.poll() is not None and not self._left(), seconds)
        return self.process.returncode

    def _look(self):
        with suppress(psutil.NoSuchProcess):
            self._seen.update(self.process.children(recursive=True))

    def _left(self):
        for process in self._seen:
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    return True
        return False
