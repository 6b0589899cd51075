"""Loads an iterable dataset.

Each worker reads a stream, and its position is a mark (the dataset's own state, if it has any) and a count
of samples to read again after it. torchdata pairs each batch with the position of the worker that made it.
No mark is taken once a stream has ended, so a resume on the last batch lets the dataset end its epoch just
as it did the first time.
"""

from __future__ import annotations

import copy
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import IterableDataset, get_worker_info
from torchdata.stateful_dataloader.stateful import Stateful

from engines.sharding_api import Spread
from zero_core.data.loader import Batching, Loader, torchdata_loader, warn
from zero_core.data.seeding import borrowed_generators, derive_seed, seed_generators
from zero_core.errors import ZeroError

if TYPE_CHECKING:
    from engines.sharding_api import LoadContext, SaveContext

# In place of the positions that the ranks of another world size had.
_LOST = "lost"


class _Batches(IterableDataset[Any]):
    def __init__(self, dataset: Any, batching: Batching) -> None:
        self.dataset = dataset
        self.batching = batching
        # Shared, so that persistent workers see each new epoch.
        self.epoch_and_seed = torch.zeros(2, dtype=torch.int64).share_memory_()

    def __iter__(self) -> _Stream:
        return _Stream(self)


class _Stream:
    def __init__(self, source: _Batches) -> None:
        self._dataset, self._batching = source.dataset, source.batching
        self._epoch, seed = source.epoch_and_seed.tolist()
        worker = get_worker_info()
        self._seed = derive_seed(seed, worker.id if worker else 0)
        self._samples: Any = None
        self._read = 0
        self._mark: dict[str, Any] = {"read": 0, "dataset": None, "iterator": None}

    def __iter__(self) -> _Stream:
        return self

    def __next__(self) -> Any:
        batching = self._batching
        with borrowed_generators():
            if self._samples is None:
                self._open()
            samples = list(self._take(batching.together))
            if len(samples) == batching.together:
                self._take_mark()
            if not (count := batching.usable(len(samples))):
                raise StopIteration
            seed_generators(self._seed, self._read, "collate", batching.rank)
            return batching.collate(samples[batching.share(count)])

    def _open(self) -> None:
        mark, target = copy.deepcopy(self._mark), self._read
        seed_generators(self._seed, "open")
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(self._epoch)
        if mark["dataset"] is not None:
            self._dataset.load_state_dict(mark["dataset"])
        self._samples = iter(self._dataset)
        if mark["iterator"] is not None:
            self._samples.load_state_dict(mark["iterator"])
        self._read = mark["read"]
        for _ in self._take(target - self._read):
            pass
        if self._read < target:
            raise ZeroError(
                f"The dataset ended after {self._read} samples, but {target} had been read of it when the "
                "loader was saved. Resume on the same data, or without the loader's state."
            )

    def _take(self, count: int) -> Iterator[Any]:
        for _ in range(count):
            seed_generators(self._seed, self._read)
            try:
                sample = next(self._samples)
            except StopIteration:
                # Some iterators start again if they are asked once more.
                self._samples = iter(())
                return
            self._read += 1
            yield sample

    def _take_mark(self) -> None:
        holders = {
            "dataset": self._dataset,
            "iterator": None if self._samples is self._dataset else self._samples,
        }
        states = {key: h.state_dict() if isinstance(h, Stateful) else None for key, h in holders.items()}
        if any(state is not None for state in states.values()):
            self._mark = {"read": self._read, **copy.deepcopy(states)}

    def state_dict(self) -> dict[str, Any]:
        # In a list, since torchdata flattens dicts and loses the empty ones.
        return {"read": self._read, "mark": [self._mark]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._read, (self._mark,) = state["read"], state["mark"]


class StreamLoader(Loader):
    _KIND = "iterable"

    def __init__(
        self, dataset: Any, batching: Batching, sharded: bool, seed: int, options: Mapping[str, Any]
    ) -> None:
        super().__init__(dataset, batching.batch_size, batching.ranks, seed)
        self._shard, self._shards = (batching.rank, batching.ranks) if sharded else (0, 1)
        self._source = _Batches(dataset, replace(batching, rank=0, ranks=1) if sharded else batching)
        self._inner = torchdata_loader(self._source, options)
        self._epoch = 0
        self._ended = False
        self._last: dict[str, Any] | None = None
        self._running: Any = None
        self._unread = copy.deepcopy(dataset.state_dict()) if isinstance(dataset, Stateful) else None
        self._touched = False

    @property
    def epoch(self) -> int:
        return self._epoch + self._ended

    def __len__(self) -> int:
        batching = self._source.batching
        whole, tail = divmod(len(self.dataset), batching.together)
        return whole + bool(batching.usable(tail))

    def _batches(self) -> Iterator[Any]:
        if self._last is not None:
            if self._running is None:
                self._inner.load_state_dict(copy.deepcopy(self._last))
                self._start()
            if (yield from self._rest()):
                return
            self._epoch, self._last = self._epoch + 1, None
        elif self._touched and self._unread is not None:
            # After a failure or a load, the dataset may have been left in the middle.
            self.dataset.load_state_dict(copy.deepcopy(self._unread))
        self._ended = False
        self._start()
        if not (yield from self._rest()):
            raise ZeroError(
                f"The dataset gave no batch in epoch {self._epoch}. It needs a sample for each rank (a whole "
                "batch with drop_last), and each iter() of it must start anew."
            )

    def _start(self) -> None:
        seed = derive_seed(self._seed, self._epoch, self._shard) >> 1
        self._source.epoch_and_seed.copy_(torch.tensor([self._epoch, seed]))
        # Seeds the workers, for datasets that shuffle by get_worker_info().seed.
        self._inner.generator.manual_seed(seed)
        self._touched = True
        self._running = iter(self._inner)

    def _rest(self) -> Generator[Any, None, int]:
        """Yield what is left of the epoch, and return how many batches that was."""
        count, end = 0, object()
        while True:
            try:
                batch = next(self._running, end)
            except BaseException:
                # The next iter() goes on from the last batch that was handed out.
                self._running = None
                raise
            if batch is end:
                self._ended, self._running = True, iter(())
                return count
            self._last, self._ended = self._inner.state_dict(), False
            count += 1
            yield batch

    def _position(self) -> dict[str, Any]:
        return {
            "epoch": self._epoch,
            "ended": self._ended,
            "shards": self._shards,
            "workers": self._inner.num_workers,
            "streams": copy.deepcopy(self._last),
        }

    def _move_to(self, state: Mapping[str, Any]) -> None:
        self._epoch, self._ended, self._running = state["epoch"], state["ended"], None
        self._inner.load_state_dict({})
        same = (state["shards"], state["workers"]) == (self._shards, self._inner.num_workers)
        if same and state["streams"] != _LOST:
            self._last = copy.deepcopy(state["streams"])
            return
        if not self._ended and state["streams"] is not None:
            warn(
                f"The iterable dataset was read as {state['shards']} shard(s) with num_workers="
                f"{state['workers']}, and now as {self._shards} with num_workers={self._inner.num_workers}. "
                f"Its position does not carry over, so epoch {self._epoch} starts again and repeats samples."
            )
        self._epoch, self._ended, self._last = self.epoch, False, None

    def checkpoint_state(self, context: SaveContext) -> Any:
        state = self.state_dict()
        # By shard and not by rank, since which ranks read a shard depends on the layout.
        return state if self._shards == 1 else state | {"streams": Spread({self._shard: state["streams"]})}

    def restore_state(self, saved: Any, context: LoadContext) -> None:
        if isinstance(saved, Mapping) and saved.get("shards", 1) != 1:
            saved = {**saved, "streams": saved["streams"].get(self._shard, _LOST)}
        super().restore_state(saved, context)
