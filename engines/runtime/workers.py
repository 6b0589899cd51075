"""A thread pool that keeps working while the interpreter exits."""

from __future__ import annotations

import contextlib
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

T = TypeVar("T")
_Job = tuple[Future[Any], Callable[[], Any]]
_lane = threading.local()


def called_off() -> bool:
    """Whether this thread works for a `Workers.each` that has failed or was interrupted, and waits for it."""
    return bool(getattr(_lane, "errors", None))


class Workers(Executor):
    """Unlike `ThreadPoolExecutor`, takes work from exit handlers, and a stuck thread cannot block the exit.

    With `background`, the threads yield the CPU to training.
    """

    def __init__(self, count: int, name: str, *, background: bool = False) -> None:
        self.count = count
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(
                target=_work, args=(self._jobs, background), name=f"zero-ckpt-{name}", daemon=True
            )
            for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, lambda: fn(*args, **kwargs)))
        return future

    def each(self, function: Callable[[T, int], object], items: Iterable[T]) -> None:
        """Call `function(item, lane)` on the items in order, with one lane, from 0 up, for each thread.

        The first error stops the rest, and is raised once no call is running any more.
        """
        remaining, lock = iter(items), threading.Lock()
        errors: list[BaseException] = []

        def drain(lane: int) -> None:
            _lane.errors = errors
            try:
                while not errors:
                    with lock:
                        item = next(remaining, _END)
                    if isinstance(item, _End):
                        return
                    function(item, lane)
            except BaseException as error:
                errors.append(error)
            finally:
                del _lane.errors

        lanes = [self.submit(drain, lane) for lane in range(self.count)]
        try:
            for lane in lanes:
                lane.result()
        except BaseException as interrupt:
            errors.append(interrupt)
            for lane in lanes:
                lane.result()
        if errors:
            raise errors[0]

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        threads, self._threads = self._threads, []
        for _ in threads:
            self._jobs.put(None)
        for thread in threads:
            if wait and thread is not threading.current_thread():
                thread.join()


class _End:
    pass


_END = _End()


def _work(jobs: queue.SimpleQueue[_Job | None], background: bool) -> None:
    if background and sys.platform == "linux":  # Elsewhere a priority belongs to the whole process.
        with contextlib.suppress(OSError):
            os.nice(10)
    while (job := jobs.get()) is not None:
        _run(*job)
        del job  # An idle thread must not keep a finished save's tensors alive.


def _run(future: Future[Any], call: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
