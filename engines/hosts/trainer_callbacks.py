"""The Trainer's callbacks that take a save to be over when it returns, or that start one by themselves."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from engines.catalog.leftovers import await_writers
from engines.config import CheckpointConfig
from engines.hosts.writer_pool import wait_for
from engines.ranks.team import team_of
from engines.runtime.waiting import polls
from engines.saving.handle import SaveHandle
from engines.storage.resolve import resolve

_SIGNAL_EVENTS = ("on_step_begin", "on_pre_optimizer_step", "on_step_end", "on_epoch_end")


class SaveEvents:
    """Takes over a `CallbackHandler`'s `on_save`, so that no callback finds half a checkpoint.

    transformers' own integrations only upload the folder, so theirs is put off until the commit, and training
    goes on. Any other callback may need the model or the control as they are now. It is called at once, and
    waits for the commit only if it looks for the folder, by reading `args.output_dir`.
    """

    def __init__(self, handler: Any, config: CheckpointConfig) -> None:
        self._handler, self._config = handler, config
        self._handle: SaveHandle | None = None
        self._put_off: Callable[[], object] | None = None
        handler.on_save = self._on_save

    def started(self, handle: SaveHandle) -> None:
        self._handle = handle

    def forget(self) -> None:
        self._handle = self._put_off = None

    def deliver(self, *, wait: bool) -> None:
        """Call the integrations if the save has committed. The writer raises a failure, on all ranks."""
        handle, put_off = self._handle, self._put_off
        if handle is None or put_off is None or not (wait or handle.done()):
            return
        next(waited for waited in polls() if handle.done())
        self._put_off = None
        if handle.persisted():
            self._await_whole(handle)
            put_off()

    def _on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        handle, callbacks = self._handle, self._handler.callbacks
        if handle is None:
            return self._call(callbacks, args, state, control, kwargs)
        if uploaders := list(filter(_is_integration, callbacks)):
            then = copy.copy(state)
            then.log_history = list(state.log_history)
            self._put_off = functools.partial(self._call, uploaders, args, then, copy.copy(control), kwargs)
        watched = _watching_output_dir(args, functools.cache(lambda: self._await_whole(handle)))
        others = [callback for callback in callbacks if not _is_integration(callback)]
        control = self._call(others, watched, state, control, kwargs)
        self.deliver(wait=False)
        return control

    def _call(self, callbacks: list[Any], args: Any, state: Any, control: Any, kwargs: dict[str, Any]) -> Any:
        handler = copy.copy(self._handler)
        handler.callbacks = callbacks
        return type(handler).on_save(handler, args, state, control, **kwargs)

    def _await_whole(self, handle: SaveHandle) -> None:
        wait_for(handle, self._config)
        # The other ranks' writers take their markers away last, and an upload must not stumble over those.
        await_writers([resolve(handle.path)], self._config.timeout)


def _is_integration(callback: object) -> bool:
    method = getattr(callback, "on_save", None)
    return getattr(method, "__module__", "").startswith("transformers.integrations.")


def _watching_output_dir(args: Any, before_reading: Callable[[], None]) -> Any:
    """The same arguments, in the same `__dict__`, so that a callback may also change them."""

    def read(_: object) -> Any:
        before_reading()
        return args.output_dir

    members = {
        "output_dir": property(read, lambda _, value: setattr(args, "output_dir", value)),
        "__reduce_ex__": lambda *_: (copy.copy, (args,)),  # A copy or a pickle is of the real class.
    }
    view: Any = object.__new__(type(type(args).__name__, (type(args),), members))
    view.__dict__ = vars(args)
    return view


class SignalWatch:
    """Under `enable_jit_checkpoint` each rank would save at its own next hook after its own timer.

    Ranks would then save different steps, or only some would save. So the hooks are switched off, and the
    ranks agree after each step. The Trainer's own signal handler and timer stay.
    """

    def __init__(self, handler: Any, timeout: float) -> None:
        self._timeout = timeout
        found = [each for each in handler.callbacks if type(each).__name__ == "JITCheckpointCallback"]
        self._callback = found[0] if found else None
        for callback in found:
            vars(callback).update(dict.fromkeys(_SIGNAL_EVENTS, _do_nothing))

    def asks_for_save(self) -> bool:
        """Collective. True on all ranks once any rank's timer has run out."""
        if self._callback is None:
            return False
        manager = self._callback.jit_manager
        asked = team_of(self._timeout).agree("the end of a step", manager.is_checkpoint_requested, any, bool)
        if asked:
            manager.is_checkpoint_requested = False
        return asked


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
