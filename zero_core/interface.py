"""What a training script may ask of any plugin."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from torch import nn

if TYPE_CHECKING:
    from engines.sharding_api import Checkpointer


class Support(NamedTuple):
    """The kinds of device, and the precisions, that a plugin can train with."""

    devices: tuple[str, ...]
    precisions: tuple[str, ...]


class Plugin(ABC):
    """A way to spread training over ranks. A script written against this runs under any of them."""

    supports: ClassVar[Support]

    @abstractmethod
    def configure(
        self, model: nn.Module, optimizer: Any = None, scheduler: Any = None
    ) -> tuple[nn.Module, Any]:
        """Return the model and the optimizer to train with."""

    @abstractmethod
    def prepare_dataloader(self, dataset: Any, batch_size: int | None = None, **options: Any) -> Any:
        """Return a loader that gives each rank its share of `dataset`."""

    @abstractmethod
    def no_sync(self) -> AbstractContextManager[None]:
        """Inside, backward accumulates gradients on each rank without communication."""

    @abstractmethod
    def enable_lora(
        self, model: nn.Module, lora_config: Any = None, pretrained_dir: Any = None, quantization: Any = None
    ) -> nn.Module:
        """Return `model` with LoRA adapters, to be given to `configure`."""

    @property
    @abstractmethod
    def checkpointer(self) -> Checkpointer:
        """What saves and loads this job's state."""
