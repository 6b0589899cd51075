"""Stands in for `torch.distributed.checkpoint`: `from engines.hosts import dcp`.

Saving and loading are ours, and every other name is torch's own. The two modules that hold those functions
have torch's names, so that `dcp.state_dict_saver.save` is ours too. No other module here may take one.
"""

from __future__ import annotations

import importlib
from typing import Any

import torch.distributed.checkpoint as _torch

from engines.hosts.dcp import readers as _readers
from engines.hosts.dcp.state_dict_loader import load, load_state_dict
from engines.hosts.dcp.state_dict_saver import async_save, save, save_state_dict
from engines.hosts.dcp.writers import close, configure

__all__ = ["async_save", "close", "configure", "load", "load_state_dict", "save", "save_state_dict"]
__all__ += [name for name, value in vars(_torch).items() if callable(value) and name not in __all__]

_readers.teach_torch()


def __getattr__(name: str) -> Any:
    if name in vars(_torch) or name.startswith("__"):
        return getattr(_torch, name)
    try:
        return importlib.import_module(f"{_torch.__name__}.{name}")
    except ModuleNotFoundError:
        raise AttributeError(f"Neither {__name__} nor {_torch.__name__} has {name!r}.") from None


def __dir__() -> list[str]:
    return sorted({*__all__, *dir(_torch)})
