"""Loads a map-style dataset.

An epoch's order depends only on the seed and the epoch, and a step takes the next run of it. The position
is therefore two numbers, which mean the same at any world size and with any number of workers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Subset

from zero_core.data.loader import Batching, Loader, torchdata_loader, warn
from zero_core.data.seeding import borrowed_generators, derive_seed, seed_generators
from zero_core.errors import ZeroError


class _Request(NamedTuple):
    seed: int
    epoch: int
    indices: list[int]


@dataclass
class _Requests:
    """The sampler. It runs ahead of the loop by what is prefetched, so it is not what gets saved."""

    batching: Batching
    shuffle: bool
    start: tuple[int, int, int, int] = (0, 0, 0, 0)

    def __iter__(self) -> Iterator[_Request]:
        seed, epoch, position, length = self.start
        order: Any = range(length)
        if self.shuffle:
            # numpy promises that RandomState's numbers never change, so an upgrade keeps the order.
            order = np.random.RandomState(derive_seed(seed, epoch) >> 32).permutation(length)
        while count := self.batching.usable(length - position):
            mine = order[position : position + count][self.batching.share(count)]
            yield _Request(seed, epoch, [int(index) for index in mine])
            position += count


@dataclass
class _Batches:
    dataset: Any
    collate: Callable[[Any], Any]

    def __getitem__(self, request: _Request) -> Any:
        seed, epoch, indices = request
        with borrowed_generators():
            try:
                if _fetches_batches(self.dataset):
                    seed_generators(seed, epoch, indices[0])
                    return self.collate(self.dataset.__getitems__(indices))
                samples = []
                for index in indices:
                    seed_generators(seed, epoch, index)
                    samples.append(self.dataset[index])
                return self.collate(samples)
            except StopIteration as error:
                # It would end this rank's epoch early, and the other ranks would wait for ever.
                raise ZeroError(
                    f"The dataset raised StopIteration on one of the samples {indices}"
                ) from error


def _fetches_batches(dataset: Any) -> bool:
    if isinstance(dataset, Subset) and type(dataset).__getitems__ is Subset.__getitems__:
        return type(dataset) is Subset and _fetches_batches(dataset.dataset)
    return callable(getattr(dataset, "__getitems__", None))


class IndexedLoader(Loader):
    _KIND = "map-style"

    def __init__(
        self, dataset: Any, batching: Batching, shuffle: bool, seed: int, options: Mapping[str, Any]
    ) -> None:
        super().__init__(dataset, batching.batch_size, batching.ranks, seed)
        self._batching = batching
        self._requests = _Requests(batching, shuffle)
        self._inner = torchdata_loader(
            _Batches(dataset, batching.collate), options, sampler=self._requests, snapshot_every_n_steps=None
        )
        self._start_epoch(0)
        self._refuse_too_few()

    @property
    def epoch(self) -> int:
        return self._epoch + self._spent()

    def __len__(self) -> int:
        whole, tail = divmod(len(self.dataset), self._batching.together)
        return whole + bool(self._batching.usable(tail))

    def _start_epoch(self, epoch: int) -> None:
        self._epoch, self._taken, self._length = epoch, 0, len(self.dataset)

    def _spent(self) -> bool:
        return self._taken > 0 and not self._batching.usable(self._length - self._taken)

    def _refuse_too_few(self) -> None:
        if not self._batching.usable(self._length):
            batching = self._batching
            need = (
                f"a global batch of {batching.together} with drop_last" if batching.drop_last else "each rank"
            )
            raise ZeroError(
                f"The dataset has {self._length} samples, too few for {need} on {batching.ranks} rank(s): "
                "an epoch would have no batch."
            )

    def _batches(self) -> Iterator[Any]:
        if self._spent() or not self._taken:
            self._start_epoch(self.epoch)
            self._refuse_too_few()
        self._requests.start = (self._seed, self._epoch, self._taken, self._length)
        self._release_workers()  # Those of a loop that was left early.
        for batch in self._inner:
            self._taken += self._batching.usable(self._length - self._taken)
            yield batch
        self._start_epoch(self._epoch + 1)
        self._release_workers()

    def _release_workers(self) -> None:
        """torchdata holds on to their pipes until the next epoch, or until the interpreter is torn down."""
        if not self._inner.persistent_workers:
            self._inner.load_state_dict({})

    def _position(self) -> dict[str, Any]:
        return {
            "epoch": self._epoch,
            "position": self._taken,
            "length": self._length,
            "shuffle": self._requests.shuffle,
        }

    def _move_to(self, state: Mapping[str, Any]) -> None:
        self._start_epoch(state["epoch"])
        shuffle = self._requests.shuffle
        if (state["length"], state["shuffle"]) == (self._length, shuffle) or not state["position"]:
            self._taken = state["position"]
            return
        if shuffle or state["shuffle"] or state["position"] > self._length:
            self._start_epoch(state["epoch"] + 1)
            outcome = "Its order is another, so a new epoch starts."
        else:
            self._taken = state["position"]
            outcome = f"It goes on at index {self._taken}."
        warn(
            f"The loader was saved within an epoch of {state['length']} samples with "
            f"shuffle={state['shuffle']}, and now has {self._length} with shuffle={shuffle}. {outcome}"
        )
