"""How the ranks agree in the foreground.

They go through the process group's key-value store, not through collectives. So an exchange cannot be
confused with the user's own collectives, works the same under gloo and nccl, and can time out and name the
ranks that did not come. Values travel as JSON.
"""

from __future__ import annotations

import contextlib
import json
import logging
import secrets
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.distributed as dist

from engines import errors
from engines.catalog.liveness import polls
from engines.errors import CheckpointError, ConfigError, CorruptCheckpoint, RankMismatch
from engines.format.checksums import digest
from engines.format.documents import dump

log = logging.getLogger("engines")
_LARGEST_VALUE = 4 << 20  # TCPStore refuses 8 MiB.
_LINGER_SECONDS = 5.0
_WARN_SECONDS = 60.0


class Team:
    """A team of one. Also the interface of larger ones."""

    rank, size = 0, 1

    def agree(
        self,
        purpose: str,
        timeout: float,
        work: Callable[[], Any],
        decide: Callable[[list[Any]], Any] | None = None,
    ) -> Any:
        """Run `work` on each rank and `decide` on rank 0, and give all ranks its answer.

        An error in either is raised on every rank, and so is a difference in `purpose`.
        """
        value = work()
        return decide([value]) if decide else None

    def deal(
        self,
        purpose: str,
        timeout: float,
        work: Callable[[], Any],
        decide: Callable[[list[Any]], Sequence[Any]],
    ) -> Any:
        """As `agree`, but `decide` gives each rank an answer of its own."""
        return decide([work()])[0]

    def distinct(self, purpose: str, timeout: float, value: Any) -> tuple[list[Any], list[int]]:
        """On rank 0: the different values, and which of them each rank has. Each travels only once."""
        return [value], [0]

    def linger(self) -> None:
        """Before rank 0 exits, and perhaps takes the store with it: let the others read the last answer."""


class StoreTeam(Team):
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.store = dist.PrefixStore("zero-ckpt", group.get_group_store())  # type: ignore[attr-defined]
        self._group = weakref.ref(group)
        self._token = secrets.token_hex(8)
        self._prefix = self._token if self.rank == 0 else None
        self._strangers = set(range(1, self.size))
        self._count = 0
        self._written: list[str] = []

    @property
    def group(self) -> dist.ProcessGroup | None:
        return self._group()

    def agree(
        self,
        purpose: str,
        timeout: float,
        work: Callable[[], Any],
        decide: Callable[[list[Any]], Any] | None = None,
    ) -> Any:
        return self._exchange(purpose, timeout, work, decide or (lambda values: None), dealt=False)

    def deal(
        self,
        purpose: str,
        timeout: float,
        work: Callable[[], Any],
        decide: Callable[[list[Any]], Sequence[Any]],
    ) -> Any:
        return self._exchange(purpose, timeout, work, decide, dealt=True)

    def distinct(self, purpose: str, timeout: float, value: Any) -> tuple[list[Any], list[int]]:
        values: list[Any] = []
        which: list[int] = []

        def choose(digests: list[str]) -> list[int]:
            order: dict[str, tuple[int, int]] = {}
            which.extend(order.setdefault(key, (len(order), rank))[0] for rank, key in enumerate(digests))
            return [rank for _, rank in order.values()]

        senders = self.agree(purpose, timeout, lambda: digest(dump(value)), choose)
        send = value if self.rank in senders else None
        self.agree(purpose, timeout, lambda: send, lambda sent: values.extend(sent[rank] for rank in senders))
        return values, which

    def linger(self) -> None:
        if self.rank == 0 and self._written:
            self._written = []
            keys = [f"{self._prefix}/{self._count}/{rank}" for rank in range(1, self.size)]
            with contextlib.suppress(RuntimeError):
                for waited in polls():
                    keys = [key for key in keys if self.store.check([key])]
                    if not keys or waited > _LINGER_SECONDS:
                        return

    def _exchange(
        self,
        purpose: str,
        timeout: float,
        work: Callable[[], Any],
        decide: Callable[[list[Any]], Any],
        dealt: bool,
    ) -> Any:
        own: Exception | None = None
        try:
            message = dump([purpose, None, work()])
        except Exception as error:
            own, message = error, dump([purpose, _describe(error, self.rank), None])
        with self._store_errors(purpose):
            self._join(purpose, timeout)
            stale, self._written = self._written, []
            while True:
                self._count += 1
                key = f"{self._prefix}/{self._count}"
                if self.rank == 0:
                    raw = self._lead(key, purpose, timeout, message, decide, dealt)
                else:
                    raw = self._follow(key, purpose, timeout, message)
                answered, failure, answer = json.loads(self._unpack(f"{key}/answer", raw))
                # The others gave up on a call that this rank never made. Go on to the one they make next.
                if not (failure and failure["late"] and answered != purpose):
                    break
                self.store.delete_key(f"{key}/{self.rank}")
            if dealt and not failure:
                answer = json.loads(
                    self._unpack(f"{key}/to{self.rank}", self.store.get(f"{key}/to{self.rank}"))
                )
            if self.rank:
                with contextlib.suppress(RuntimeError):  # This is what rank 0 waits for before it exits.
                    self.store.delete_key(f"{key}/{self.rank}")
            if not failure:
                with contextlib.suppress(RuntimeError):
                    for old in stale:
                        self.store.delete_key(old)
        if failure:
            raise own if own is not None and failure["rank"] == self.rank else _rebuild(failure)
        return answer

    def _join(self, purpose: str, timeout: float) -> None:
        """Learn this attempt's prefix. torchrun's store outlives a restart, so older keys may be in it."""
        if self._prefix is None:
            self.store.set(f"hello/{self.rank}", self._token)
            for waited in polls(longest=0.05):
                if self.store.check([f"welcome/{self._token}"]):
                    break
                if waited > timeout:
                    raise RankMismatch(_absent([0], purpose, timeout))
            self._prefix = self.store.get(f"welcome/{self._token}").decode()

    def _welcome(self, key: str) -> None:
        for rank in sorted(self._strangers):
            if self.store.check([f"{key}/{rank}"]):
                self._strangers.discard(rank)
            elif self.store.check([f"hello/{rank}"]):
                welcome = f"welcome/{self.store.get(f'hello/{rank}').decode()}"
                if not self.store.check([welcome]):
                    self.store.set(welcome, self._token)

    def _lead(
        self,
        key: str,
        purpose: str,
        timeout: float,
        own: bytes,
        decide: Callable[[list[Any]], Any],
        dealt: bool,
    ) -> bytes:
        keys = [f"{key}/{rank}" for rank in range(1, self.size)]
        self._written.append(f"{key}/answer")
        warned = False
        for waited in polls(0.00005, 0.05):
            if self.store.check(keys):
                break
            if self.store.check([f"{key}/answer"]):
                return self.store.get(f"{key}/answer")
            if waited > timeout:
                return self._give_up(key, purpose, timeout)
            if waited > _WARN_SECONDS and not warned and (absent := self._awaited(key)):
                warned = True
                log.warning(
                    "Still waiting for %s to join %s. Every rank must make this call; it fails after %g s.",
                    *(name_ranks(absent).lower(), purpose, timeout),
                )
            self._welcome(key)
        self._strangers.clear()
        sent = [own, *(self._unpack(k, raw) for k, raw in zip(keys, self.store.multi_get(keys), strict=True))]
        purposes, failures, values = zip(*map(json.loads, sent), strict=True)
        failure, answer = _first_failure(purposes, failures), None
        if failure is None:
            try:
                answer = decide(list(values))
                for rank, share in enumerate(answer if dealt else ()):
                    self._written.append(f"{key}/to{rank}")
                    self.store.set(f"{key}/to{rank}", self._pack(f"{key}/to{rank}", dump(share)))
            except Exception as error:
                failure = _describe(error, None)
        return self._answer(key, dump([purpose, failure, None if dealt or failure else answer]))

    def _follow(self, key: str, purpose: str, timeout: float, message: bytes) -> bytes:
        self.store.set(f"{key}/{self.rank}", self._pack(f"{key}/{self.rank}", message))
        for waited in polls(0.00005, 0.05):
            if self.store.check([f"{key}/answer"]):
                break
            # Rank 0 knows best who is absent, so it gets a moment to say so first.
            if waited > timeout + min(timeout, 1):
                return self._give_up(key, purpose, timeout)
        return self.store.get(f"{key}/answer")

    def _awaited(self, key: str) -> list[int]:
        return [rank for rank in range(1, self.size) if not self.store.check([f"{key}/{rank}"])]

    def _give_up(self, key: str, purpose: str, timeout: float) -> bytes:
        absent = self._awaited(key)
        error = RankMismatch(_absent([0, *absent] if self.rank else absent, purpose, timeout))
        return self._answer(key, dump([purpose, _describe(error, None) | {"late": True}, None]))

    def _answer(self, key: str, data: bytes) -> bytes:
        """The first answer stands, so that a rank that comes too late fails as the others did."""
        return self.store.compare_set(f"{key}/answer", "", self._pack(f"{key}/answer", data))

    def _pack(self, key: str, data: bytes) -> str:
        if len(data) <= _LARGEST_VALUE:
            return data.decode()
        parts = range(0, len(data), _LARGEST_VALUE)
        for index, at in enumerate(parts):
            self._written.append(f"{key}/part{index}")
            self.store.set(self._written[-1], data[at : at + _LARGEST_VALUE].decode())
        return f"#{len(parts)}"

    def _unpack(self, key: str, raw: bytes) -> bytes:
        if not raw.startswith(b"#"):
            return raw
        return b"".join(self.store.get(f"{key}/part{index}") for index in range(int(raw[1:])))

    @contextlib.contextmanager
    def _store_errors(self, purpose: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RankMismatch(
                f"The ranks' store went away during {purpose}, so rank 0 has probably exited. "
                "Every rank must make this call."
            ) from error


_teams: weakref.WeakKeyDictionary[dist.ProcessGroup, StoreTeam] = weakref.WeakKeyDictionary()


def team_of(group: dist.ProcessGroup | None = None) -> Team:
    """The ranks of `group`, by default all of them, or this process alone if there is no process group."""
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise ConfigError("process_group must be a torch.distributed group that this rank belongs to.")
    if group is None or group.size() == 1:
        return Team()
    if group not in _teams:
        _teams[group] = StoreTeam(group)
    return _teams[group]


def name_ranks(ranks: Sequence[int]) -> str:
    shown = ", ".join(map(str, ranks[:16])) + (f" and {len(ranks) - 16} more" if len(ranks) > 16 else "")
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"


def _absent(ranks: Sequence[int], purpose: str, timeout: float) -> str:
    return (
        f"{name_ranks(ranks)} did not join {purpose} within {timeout:g} s (checkpoint.timeout). Every rank "
        "must make this call. For a checkpoint of one rank's own, pass collective=False or use engines.save."
    )


def _first_failure(purposes: Sequence[str], failures: Sequence[Any]) -> Any:
    calls: dict[str, list[int]] = {}
    for rank, purpose in enumerate(purposes):
        calls.setdefault(purpose, []).append(rank)
    if len(calls) > 1:
        listed = "; ".join(
            f"{name_ranks(ranks)} called {purpose}" for purpose, ranks in list(calls.items())[:8]
        )
        return _describe(RankMismatch(f"The ranks disagree: {listed}. All must make the same call."), None)
    # Damage on one rank leads to a fall-back, which any other trouble on another must prevent.
    return min(filter(None, failures), key=lambda f: f["kind"] == CorruptCheckpoint.__name__, default=None)


def _describe(error: Exception, rank: int | None) -> dict[str, Any]:
    kind = next((cls for cls in type(error).__mro__ if cls.__module__ == errors.__name__), None)
    text = str(error) if kind else f"{type(error).__name__}: {error}"
    fields = {key: value for key, value in vars(error).items() if key in _FIELDS} if kind else {}
    return {
        "kind": (kind or CheckpointError).__name__,
        "text": text,
        "fields": fields,
        "rank": rank,
        "late": False,
    }


_FIELDS = ("path", "rank", "errno", "missing", "unexpected", "mismatched")


def _rebuild(failure: dict[str, Any]) -> CheckpointError:
    named = failure["rank"] is None or failure["fields"].get("rank") is not None
    error: CheckpointError = getattr(errors, failure["kind"])(
        failure["text"] if named else f"On rank {failure['rank']}: {failure['text']}"
    )
    vars(error).update(failure["fields"])
    return error
