"""Calls functions in another process, which may have another environment's libraries.

That side needs only the standard library and NumPy.
"""

import importlib
import os
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

ROOT = Path(__file__).parents[1]
PATIENCE_SECONDS = 900


class WorkerError(Exception):
    pass


def peer_python(environment):
    return ROOT / "build/peers" / environment / "bin/python"


class Worker:
    """Leaving it ends the process."""

    def __init__(self, python=sys.executable, **environment):
        if not Path(python).exists():
            raise WorkerError("Its environment is not installed. Run `make bench-peers`.")
        self._pipe, theirs = Pipe()
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        with theirs:
            self.process = subprocess.Popen(
                [python, "-m", __name__, str(theirs.fileno())],
                cwd=ROOT,
                env=os.environ
                | {"TF_CPP_MIN_LOG_LEVEL": "3", "CUDA_VISIBLE_DEVICES": ""}
                | environment,
                pass_fds=[theirs.fileno()],
                stdout=self._log,
                stderr=self._log,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self._pipe, self._log, self.process:
            self.process.kill()

    def call(self, function, *arguments):
        """`function` is "module:name", under `benchmarks`."""
        try:
            self._pipe.send((function, arguments))
            if not self._pipe.poll(PATIENCE_SECONDS):
                self.process.kill()
            failure, result = self._pipe.recv()
        except (EOFError, OSError):
            status = self.process.wait()
            self._log.seek(0)
            raise WorkerError(
                f"Its process ended with status {status}. {self._log.read()[-300:]!r}"
            ) from None
        if failure:
            raise WorkerError(failure)
        return result


def _serve(pipe):
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            os._exit(0)  # Even if a server's threads are running.
        module, _, name = function.partition(":")
        try:
            pipe.send(
                (None, getattr(importlib.import_module(f"benchmarks.{module}"), name)(*arguments))
            )
        except Exception as error:
            lines = "".join(traceback.format_exception_only(error)).strip().splitlines()
            pipe.send((" ".join(" ".join(lines[:1] + lines[1:][-3:]).split())[:400], None))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
