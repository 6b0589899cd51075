"""The conformance check for what an engine holds on to."""

from __future__ import annotations

import contextlib
import gc
import threading
import time
from collections.abc import Callable

from engines.errors import CheckpointError
from engines.testing.trial import Trial, failure_of, require, weights

_ELEMENTS = 2_000_000
_SAVES = 12
_SETTLE_SECONDS = 1.0
_THREADS, _PROCESSES, _FILES, _MEMORY = "threads", "child processes", "open files", "bytes of memory"


def leaks(trial: Trial) -> None:
    state = weights(1, _ELEMENTS)
    _usage()
    gc.collect()
    gc.disable()  # Training loops often do, and cycles then last for ever.
    before = _usage()
    with trial.checkpointer(keep_last=2) as checkpointer:
        for step in range(10, 14):
            checkpointer.save(step, state).wait()
        warm = _usage()
        trial.faults.fail("step-00000002")
        failure_of(checkpointer, 2, state)
        trial.faults.mend()
        for step in range(20, 20 + _SAVES):
            checkpointer.save(step, state).wait()
        # Half of what a copy of the state for each save would take. Allocators and pools need some slack.
        slack = {_MEMORY: _SAVES * _ELEMENTS * 2, _THREADS: 2, _FILES: 2, _PROCESSES: 0}
        _require_at_most({kind: warm[kind] + slack[kind] for kind in slack}, f"over {_SAVES} saves", warm)
    del before[_MEMORY]
    _require_at_most(before, "by close()", before)


def _require_at_most(limits: dict[str, int], when: str, base: dict[str, int]) -> None:
    deadline = time.monotonic() + _SETTLE_SECONDS
    while True:
        usage = _usage()
        over = [f"{usage[kind] - base[kind]:,} {kind}" for kind in limits if usage[kind] > limits[kind]]
        if not over or time.monotonic() > deadline:
            break
        time.sleep(0.02)
    require(not over, f"leaked {when}: {', '.join(over)}")


def _usage() -> dict[str, int]:
    try:
        import psutil
    except ImportError as error:
        raise CheckpointError(
            "The check for leaks needs psutil: pip install 'zero-ckpt[testing]'."
        ) from error

    own = psutil.Process()
    children = own.children(recursive=True)

    def total(measure: Callable[[psutil.Process], int]) -> int:
        amount = 0
        for process in (own, *children):
            with contextlib.suppress(psutil.NoSuchProcess):
                amount += measure(process)
        return amount

    return {
        _THREADS: threading.active_count(),
        _PROCESSES: len(children),
        _FILES: total(lambda process: process.num_fds()),
        _MEMORY: total(lambda process: process.memory_info().rss),
    }
