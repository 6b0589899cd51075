"""A process that runs probes one at a time, and is replaced when one of them fails."""

from __future__ import annotations

import contextlib
import faulthandler
import glob
import json
import logging
import os
import signal
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Generic, TypeVar

from engines.errors import CheckpointWarning

T = TypeVar("T")

# Not multiprocessing, which would import the caller's script again.
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from engines.cli.doctor.worker import serve; serve(int(sys.argv[2]))"
)
_DYING_SECONDS = 1.0
_OUTPUT_KEPT = 64 << 10


class ProbeFailed(Exception):
    def __init__(self, cause: str, log: str = "") -> None:
        super().__init__(cause, log)
        self.cause, self.log = cause, log


class ProbeHung(ProbeFailed):
    """The probe was still running when its time was up."""


@dataclass(frozen=True)
class Answer(Generic[T]):
    value: T
    warnings: list[str]
    """What the library warned of meanwhile."""


class Worker:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        self._output = b""
        path = json.dumps([entry for entry in sys.path if isinstance(entry, str)])
        with theirs:
            # In a session of its own, so that Ctrl-C reaches only the process that clears up.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, path, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        assert self._process.stdout is not None
        self._pipe = self._process.stdout

    def run(self, probe: Callable[[], T], seconds: float) -> Answer[T]:
        """After a `ProbeFailed` the process is not to be trusted: a CUDA error, for one, is there to stay."""
        deadline, self._output = time.monotonic() + seconds, b""
        with contextlib.suppress(EOFError, ConnectionError):
            self._connection.send(probe)
            # Its end is polled for, since a child of its own may keep the connection open.
            while self._process.poll() is None and time.monotonic() < deadline:
                if self._connection in wait([self._connection, self._pipe.fileno()], 0.1):
                    answer: Answer[T] | ProbeFailed = self._connection.recv()
                    if isinstance(answer, ProbeFailed):
                        raise answer
                    return answer
                self._read_output(0)
        if time.monotonic() >= deadline:
            self._process.send_signal(signal.SIGUSR2)
            self._wait_for_exit()
            self.end()
            raise ProbeHung(f"It did not finish in {seconds:.1f} s.", self._output.decode(errors="replace"))
        self._wait_for_exit()
        self.end()
        code = self._process.poll() or 0
        how = (
            f"died of signal {-code} ({signal.strsignal(-code)})"
            if code < 0
            else f"exited with status {code}"
        )
        raise ProbeFailed(f"Its process {how}.", self._output.decode(errors="replace"))

    def end(self) -> None:
        """Kill the process and all that it started, so that none goes on writing to the scratch folder."""
        if self._pipe.closed:
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        # An engine's writer leaves the group, and is made to outlive its trainer. It still has our pipe.
        ours = f"pipe:[{os.fstat(self._pipe.fileno()).st_ino}]"
        for link in glob.glob("/proc/[0-9]*/fd/2"):
            with contextlib.suppress(OSError):
                if os.readlink(link) == ours:
                    os.kill(int(link.split("/")[2]), signal.SIGKILL)
        deadline = time.monotonic() + _DYING_SECONDS
        while self._read_output(0.1) and time.monotonic() < deadline:
            pass
        self._wait_for_exit()
        self._pipe.close()
        self._connection.close()

    def _wait_for_exit(self) -> None:
        # Not for ever: a process that waits for a dead mount cannot be killed.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_DYING_SECONDS)

    def _read_output(self, seconds: float) -> bool:
        """False once no process has the pipe open."""
        if not wait([self._pipe.fileno()], seconds):
            return True
        more = os.read(self._pipe.fileno(), _OUTPUT_KEPT)
        self._output = (self._output + more)[-_OUTPUT_KEPT:]
        return bool(more)


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def serve(descriptor: int) -> None:
    faulthandler.enable()
    # The signal prints where each thread is, even if one holds the GIL, and then ends the process.
    signal.signal(signal.SIGUSR2, signal.SIG_DFL)
    faulthandler.register(signal.SIGUSR2, chain=True)
    with contextlib.suppress(EOFError, ConnectionError), Connection(descriptor) as connection:
        while True:
            connection.send(_answer(connection.recv()))


def _answer(probe: Callable[[], T]) -> Answer[T] | ProbeFailed:
    log, logged = logging.getLogger("engines"), _Warnings()
    log.addHandler(logged)
    try:
        with warnings.catch_warnings(record=True) as warned:
            value = probe()
    except Exception as error:
        return ProbeFailed(f"{type(error).__name__}: {error}", traceback.format_exc())
    finally:
        log.removeHandler(logged)
    ours = [str(warning.message) for warning in warned if issubclass(warning.category, CheckpointWarning)]
    return Answer(value, list(dict.fromkeys(logged.messages + ours)))
