"""What the loaders of both kinds of dataset share."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from zero_core.data.seeding import WorkerStart
from zero_core.errors import ZeroError, ZeroWarning

if TYPE_CHECKING:
    from engines.sharding_api import LoadContext, SaveContext


@dataclass(frozen=True)
class Batching:
    """How a run of samples becomes one batch on each rank."""

    rank: int
    ranks: int
    batch_size: int
    drop_last: bool
    collate: Callable[[Any], Any]

    @property
    def together(self) -> int:
        return self.batch_size * self.ranks

    def usable(self, available: int) -> int:
        """How many of `available` samples the next step takes over all ranks. 0 ends the epoch."""
        if available >= self.together:
            return self.together
        return 0 if self.drop_last else available - available % self.ranks

    def share(self, count: int) -> slice:
        each = count // self.ranks
        return slice(self.rank * each, (self.rank + 1) * each)


class Loader(ABC):
    """Each `iter()` finishes the current epoch or starts the next."""

    _KIND: str

    def __init__(self, dataset: Any, batch_size: int, world_size: int, seed: int) -> None:
        self.dataset = dataset
        self.batch_size = batch_size
        self.global_batch_size = batch_size * world_size
        self._seed = seed
        self._loads = 0
        self._newest: object = None

    @property
    @abstractmethod
    def epoch(self) -> int:
        """The epoch that the next batch belongs to, from 0."""

    @abstractmethod
    def __len__(self) -> int:
        """The batches in a whole epoch."""

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        self._newest = me = object()
        return self._follow(me)

    def _follow(self, me: object) -> Iterator[Any]:
        loads, batches, end = self._loads, self._batches(), object()
        while self._newest is me:
            if loads != self._loads:
                # A checkpoint was loaded inside the loop, so what was prefetched is from another place.
                loads, batches = self._loads, self._batches()
            if (batch := next(batches, end)) is end:
                return
            yield batch
        raise ZeroError(
            "The loader was iterated again while this loop over it was under way, which took batches from "
            "it. A loader has one position: prepare a second one for the other loop."
        )

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out, however many have been prefetched."""
        shared = {"kind": self._KIND, "seed": self._seed, "global_batch_size": self.global_batch_size}
        return shared | self._position()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or state.get("kind") != self._KIND:
            raise ZeroError(self._foreign())
        if state["global_batch_size"] != self.global_batch_size:
            warn(
                f"The global batch was {state['global_batch_size']} and is now {self.global_batch_size}, so "
                "training will differ from an uninterrupted run. Pass global_batch_size= to "
                "prepare_dataloader to hold it steady across world sizes."
            )
        if state["seed"] != self._seed:
            warn(
                f"The loader was saved with seed {state['seed']}, and goes on with it in place of "
                f"{self._seed}, so that no sample is repeated or skipped."
            )
        self._seed = state["seed"]
        self._loads += 1
        self._move_to(state)

    def checkpoint_state(self, context: SaveContext) -> Any:
        return self.state_dict()

    def restore_state(self, saved: Any, context: LoadContext) -> None:
        if not isinstance(saved, Mapping) or saved.get("kind") != self._KIND:
            context.mismatch(self._foreign())
            return
        state = context.fetch(saved)
        context.after(lambda: self.load_state_dict(state))

    def _foreign(self) -> str:
        return f"The saved state is not from a prepare_dataloader loader of this kind ({self._KIND})."

    @abstractmethod
    def _batches(self) -> Iterator[Any]:
        """The rest of the epoch, or the whole next one if nothing is left of it."""

    @abstractmethod
    def _position(self) -> dict[str, Any]: ...

    @abstractmethod
    def _move_to(self, state: Mapping[str, Any]) -> None: ...


def warn(message: str) -> None:
    warnings.warn(message, ZeroWarning, stacklevel=3)


def torchdata_loader(batches: Any, options: Mapping[str, Any], **more: Any) -> Any:
    """A loader of `batches`, a dataset whose items are whole collated batches."""
    with warnings.catch_warnings():
        # torchdata 0.11 calls a function that torch has deprecated.
        warnings.filterwarnings("ignore", message=".*set_vital")
        return StatefulDataLoader(
            batches,
            batch_size=None,
            collate_fn=_unchanged,
            # Without a generator of its own, each iter() would draw from the trainer's.
            generator=torch.Generator(),
            **{**options, "worker_init_fn": WorkerStart(options.get("worker_init_fn")), **more},
        )


def _unchanged(batch: Any) -> Any:
    return batch
