"""Records the collectives that run on the host. They are real, and are only counted here."""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

_COLLECTIVES = [
    name
    for name in vars(dist.ProcessGroup)
    if name.lstrip("_").startswith(("all", "barrier", "broadcast", "gather", "reduce", "scatter"))
]


class Call(NamedTuple):
    name: str
    blocking: bool


def _on_host(group, arguments):
    tensor = arguments[0] if arguments else None
    while isinstance(tensor, list) and tensor:
        tensor = tensor[0]
    return tensor.is_cpu if isinstance(tensor, torch.Tensor) else dist.get_backend(group) == "gloo"


@contextlib.contextmanager
def recording():
    calls = []

    def recorded(name, original):
        def method(group, *args, **kwargs):
            if _on_host(group, args):
                options = [*args, *kwargs.values()]
                calls.append(Call(name, not any(getattr(each, "asyncOp", False) for each in options)))
            return original(group, *args, **kwargs)

        return method

    methods = {name: recorded(name, getattr(dist.ProcessGroup, name)) for name in _COLLECTIVES}
    with mock.patch.multiple(dist.ProcessGroup, **methods):
        yield calls
