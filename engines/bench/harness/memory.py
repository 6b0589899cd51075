"""Peak memory of a process and its descendants, sampled from outside so that the GIL cannot hide a peak.

Anonymous memory is summed. Shared memory counts once, as the most that one of them maps. The page cache
and mapped files do not count.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import gc
import os
import re
import select
import subprocess
import sys
import time
from collections.abc import Iterator

_SAMPLE_SECONDS, _CENSUS_SECONDS, _EXEC_SECONDS = 0.001, 0.02, 0.25
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Meter:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def restart(self) -> int:
        """Give back what is free, forget the peak, and return the bytes in use."""
        gc.collect()
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
        return self._ask("restart")

    def peak(self) -> int:
        return self._ask("peak")

    def _ask(self, question: str) -> int:
        print(question, file=self._process.stdin, flush=True)
        return int(self._process.stdout.readline() if self._process.stdout else "")


def available() -> bool:
    """Some sandboxes' kernels do not tell anonymous memory from the page cache."""
    return _field(_read(os.getpid(), "status"), "RssAnon") > 0


@contextlib.contextmanager
def metered() -> Iterator[Meter]:
    # As a script, with -P, so that it imports neither this package nor this folder's files.
    command = [sys.executable, "-P", __file__]
    pipe = subprocess.PIPE
    _set_mmap_threshold(128 << 10)
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True) as process:
        try:
            yield Meter(process)
        finally:
            process.kill()
            _set_mmap_threshold(32 << 20)


def _set_mmap_threshold(size: int) -> None:
    """glibc keeps freed blocks below this size, which would make a peak depend on what ran before."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, size)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2 * size)


def _field(text: str, name: str) -> int:
    found = re.search(rf"^{name}:\s+(\d+) kB", text, re.MULTILINE)
    return int(found[1]) * 1024 if found else 0


def _read(pid: int, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _usage(root: int, children: dict[int, float]) -> int:
    private = shared = 0
    for pid, seen in {root: 0.0, **children}.items():
        if pid != root and _read(pid, "cmdline") == _read(root, "cmdline"):
            # A fork shows its parent's memory as its own. Most are about to run another program.
            if time.monotonic() - seen > _EXEC_SECONDS:
                private += _field(_read(pid, "smaps_rollup"), "Private_Dirty")
            continue
        status = _read(pid, "status")
        private += _field(status, "RssAnon")
        shared = max(shared, _field(status, "RssShmem"))
    return private + shared


def _descendants(root: int) -> set[int]:
    children = collections.defaultdict(list)
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        # After the program's name, which may hold anything, come its state and its parent.
        if fields := _read(pid, "stat").rpartition(")")[2].split():
            children[int(fields[1])].append(pid)
    family = [root]
    for pid in family:
        family += children.pop(pid, [])
    return set(family[1:])


def _watch_parent() -> None:
    root = os.getppid()
    children: dict[int, float] = {}
    peak, counted = 0, 0.0
    while True:
        asked = select.select([sys.stdin], [], [], _SAMPLE_SECONDS)[0]
        question = sys.stdin.readline().strip() if asked else None
        if question == "":
            return
        if asked or time.monotonic() - counted > _CENSUS_SECONDS:
            counted = time.monotonic()
            pids = _descendants(root) - {os.getpid()}
            children = {pid: children.get(pid, counted) for pid in pids}
        peak = max(0 if question == "restart" else peak, _usage(root, children))
        if asked:
            print(peak, flush=True)


if __name__ == "__main__":
    _watch_parent()
