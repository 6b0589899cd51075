"""Parameters whose new values are still being gathered.

Module hooks cannot guard them: a parent may read a child's weight without calling the child, and a loop may
keep its own list of parameters. So each takes on, until its bucket is whole, a class whose every use waits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from zero_core.torch_private import subclasses_disabled, tree_leaves

_METADATA = {"grad", "requires_grad", "shape", "dtype", "device", "ndim", "is_leaf", "is_meta", "layout"}


class Arrival:
    def __init__(self, wait: Callable[[], None], params: Sequence[nn.Parameter]) -> None:
        self._wait, self._params = wait, params
        for param in params:
            vars(param)["_arrival"] = self
            param.__class__ = _Arriving

    def wait(self) -> None:
        self._wait()
        params, self._params = self._params, ()
        for param in params:
            param.__class__ = nn.Parameter
            del vars(param)["_arrival"]


class _Arriving(nn.Parameter):
    _arrival: Arrival

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(getattr(func, "__self__", None), "__name__", None) in _METADATA:
            with subclasses_disabled():
                return func(*args, **(kwargs or {}))
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, _Arriving):
                vars(value)["_arrival"].wait()
        return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        self._arrival.wait()
        return nn.Parameter.__deepcopy__(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._arrival.wait()
        return nn.Parameter.__reduce_ex__(self, protocol)
