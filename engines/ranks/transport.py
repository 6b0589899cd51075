"""The transport under a team: every rank's bytes to rank 0, and its answers back.

They go through the process group's key-value store, not through collectives. So an exchange cannot be
confused with the user's own collectives, works the same under gloo and NCCL, and can time out and name the
ranks that did not come. A long value is stored under its digest, so it travels once however many send it.
"""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import secrets
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from engines.errors import CorruptCheckpoint, RankMismatch
from engines.format.checksums import digest
from engines.format.documents import dump
from engines.ranks.errors import SentError, name_ranks
from engines.runtime.waiting import polls

log = logging.getLogger("engines")
_SHORT_VALUE = 1 << 10
_LARGEST_VALUE = 4 << 20  # TCPStore refuses 8 MiB.
_LINGER_SECONDS = 5.0
_WARN_SECONDS = 60.0

Decide = Callable[[list[bytes]], list[bytes]]


class Envelope(NamedTuple):
    """What a rank sends, or is answered: a message or an error, and the call that it belongs to."""

    purpose: str
    message: bytes = b""
    error: SentError | None = None

    def encode(self) -> bytes:
        return dump([self.purpose, self.error]) + b"\n" + self.message

    @classmethod
    def decode(cls, data: bytes) -> Envelope:
        head, _, message = data.partition(b"\n")
        purpose, error = json.loads(head)
        return cls(purpose, message, error and SentError(*error))


class Transport(ABC):
    rank: int
    size: int
    store: Store | None = None
    attempt: str | None = None
    """After the first exchange, a name that the ranks share and that no earlier start of the job had."""

    @abstractmethod
    def exchange(self, sent: Envelope, decide: Decide, timeout: float) -> Envelope:
        """On rank 0, `decide` turns the ranks' messages into an answer for each. An error goes to all."""

    @property
    def group(self) -> dist.ProcessGroup | None:
        return None

    @property
    def store_host(self) -> str | None:
        """Where the store is served, unless it is a file or lives in this process."""
        store = self.store
        while isinstance(store, PrefixStore):
            store = store.underlying_store
        return store.host if isinstance(store, TCPStore) else None

    @functools.cached_property
    def background_store(self) -> Store | None:
        """The store for saves in flight. Ask just after an exchange: connecting waits for a missing server.

        A TCP client makes one call at a time. The training thread may be blocked in one, as in `new_group`,
        waiting for a rank that waits for a save.
        """
        if self.store is not None and self.store_host is not None:
            with contextlib.suppress(RuntimeError):
                return self.store.clone()  # type: ignore[attr-defined, no-any-return]
        return self.store

    def linger(self) -> None:  # noqa: B027
        """Before rank 0 exits, and perhaps takes the store with it: let the others read the last answer."""


class StoreTransport(Transport):
    store: Store

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.store = PrefixStore("zero-ckpt", group.get_group_store())
        self._group = weakref.ref(group)
        self._token = secrets.token_hex(8)
        self._prefix = self._token if self.rank == 0 else None
        self._strangers = set(range(1, self.size))
        self._count = 0
        self._written: list[str] = []

    @property
    def group(self) -> dist.ProcessGroup | None:
        return self._group()

    def linger(self) -> None:
        if self.rank == 0 and self._written:
            self._written = []
            keys = [self._key(rank) for rank in range(1, self.size)]
            with contextlib.suppress(RuntimeError):
                for waited in polls():
                    keys = [key for key in keys if self.store.check([key])]
                    if not keys or waited > _LINGER_SECONDS:
                        return

    def exchange(self, sent: Envelope, decide: Decide, timeout: float) -> Envelope:
        try:
            self._join(sent.purpose, timeout)
            stale, self._written = self._written, []
            answer = self._next(sent, decide, timeout)
            self.attempt = self._prefix
            # The others gave up on a call that this rank never made. Go on to the one they make next.
            while answer.error and answer.error.timed_out and answer.purpose != sent.purpose:
                answer = self._next(sent, decide, timeout)
        except RuntimeError as error:
            raise RankMismatch(
                f"The ranks' store went away during {sent.purpose}, so rank 0 has probably exited. "
                "Every rank must make this call."
            ) from error
        if answer.error is None:
            with contextlib.suppress(RuntimeError):
                for key in stale:
                    self.store.delete_key(key)
        return answer

    def _key(self, name: str | int) -> str:
        return f"{self._prefix}/{self._count}/{name}"

    def _join(self, purpose: str, timeout: float) -> None:
        """Learn this attempt's prefix. torchrun's store outlives a restart, so older keys may be in it."""
        if self._prefix is None:
            self.store.set(f"hello/{self.rank}", self._token)
            for waited in polls(longest=0.05):
                if self.store.check([f"welcome/{self._token}"]):
                    break
                if waited > timeout:
                    raise _absent([0], purpose, timeout)
            self._prefix = self.store.get(f"welcome/{self._token}").decode()

    def _welcome(self) -> None:
        for rank in sorted(self._strangers):
            if self.store.check([self._key(rank)]):
                self._strangers.discard(rank)
            elif self.store.check([f"hello/{rank}"]):
                welcome = f"welcome/{self.store.get(f'hello/{rank}').decode()}"
                if not self.store.check([welcome]):
                    self.store.set(welcome, self._token)

    def _next(self, sent: Envelope, decide: Decide, timeout: float) -> Envelope:
        self._count += 1
        raw = self._follow(sent, timeout) if self.rank else self._lead(sent, decide, timeout)
        (answer,) = self._open([raw])
        if not answer.message and not answer.error:  # Each rank has an answer of its own.
            (answer,) = self._open([self.store.get(self._key(f"to{self.rank}"))])
        if self.rank:
            with contextlib.suppress(RuntimeError):  # This is what rank 0 waits for before it exits.
                self.store.delete_key(self._key(self.rank))
        return answer

    def _lead(self, sent: Envelope, decide: Decide, timeout: float) -> bytes:
        keys, purpose, warned = [self._key(rank) for rank in range(1, self.size)], sent.purpose, False
        self._written.append(self._key("answer"))
        for waited in polls(0.00005, 0.05):
            if self.store.check(keys):
                break
            if self.store.check([self._key("answer")]):
                return self.store.get(self._key("answer"))
            if waited > timeout:
                return self._give_up(purpose, timeout)
            if waited > _WARN_SECONDS and not warned and (absent := self._awaited()):
                warned = True
                log.warning(
                    "Still waiting for %s to join %s. Every rank must make this call; it fails after %g s.",
                    *(name_ranks(absent), purpose, timeout),
                )
            self._welcome()
        self._strangers.clear()
        received = [sent, *self._open(self.store.multi_get(keys))]
        if error := _first_error(received):
            return self._answer(Envelope(purpose, error=error))
        try:
            answers = decide([envelope.message for envelope in received])
        except Exception as cause:
            return self._answer(Envelope(purpose, error=SentError.of(cause)))
        if len(set(answers)) == 1:
            return self._answer(Envelope(purpose, answers[0]))
        sealed = {answer: self._seal(Envelope(purpose, answer)) for answer in set(answers)}
        addresses = [self._key(f"to{rank}") for rank in range(self.size)]
        self._written += addresses
        self.store.multi_set(addresses, [sealed[answer] for answer in answers])  # type: ignore[attr-defined]
        return self._answer(Envelope(purpose))

    def _follow(self, sent: Envelope, timeout: float) -> bytes:
        self.store.set(self._key(self.rank), self._seal(sent))
        for waited in polls(0.00005, 0.05):
            if self.store.check([self._key("answer")]):
                break
            # Rank 0 knows best who is absent, so it gets a moment to say so first.
            if waited > timeout + min(timeout, 1):
                return self._give_up(sent.purpose, timeout)
        return self.store.get(self._key("answer"))

    def _awaited(self) -> list[int]:
        return [rank for rank in range(1, self.size) if not self.store.check([self._key(rank)])]

    def _give_up(self, purpose: str, timeout: float) -> bytes:
        absent = self._awaited()
        error = SentError.of(_absent([0, *absent] if self.rank else absent, purpose, timeout))
        return self._answer(Envelope(purpose, error=error._replace(timed_out=True)))

    def _answer(self, answer: Envelope) -> bytes:
        """The first answer stands, so that a rank that comes too late fails as the others did."""
        return self.store.compare_set(self._key("answer"), "", self._seal(answer))

    def _seal(self, envelope: Envelope) -> str:
        """The value to store: the envelope if it is short, and otherwise `#` and the keys of its parts."""
        data = envelope.encode()
        if len(data) <= _SHORT_VALUE:
            return data.decode()
        key = self._key(digest(data))
        parts = {f"{key}/{at}": at for at in range(0, len(data), _LARGEST_VALUE)}
        if self.store.add(key, 1) == 1:
            self._written += [key, *parts]
            for part, at in parts.items():
                self.store.set(part, data[at : at + _LARGEST_VALUE].decode())
        return "#" + " ".join(parts)

    def _open(self, values: Sequence[bytes]) -> list[Envelope]:
        parts = {value: value[1:].decode().split() for value in values if value.startswith(b"#")}
        keys = [key for own in parts.values() for key in own]
        stored = dict(zip(keys, self.store.multi_get(keys), strict=True)) if keys else {}
        joined = {value: b"".join(stored[key] for key in own) for value, own in parts.items()}
        opened = {value: Envelope.decode(joined.get(value, value)) for value in set(values)}
        return [opened[value] for value in values]


def _absent(ranks: Sequence[int], purpose: str, timeout: float) -> RankMismatch:
    return RankMismatch(
        f"{name_ranks(ranks)} did not join {purpose} within {timeout:g} s (checkpoint.timeout). Every rank "
        "must make this call. For a checkpoint of one rank's own, pass collective=False or use engines.save."
    )


def _first_error(received: Sequence[Envelope]) -> SentError | None:
    calls: dict[str, list[int]] = {}
    for rank, envelope in enumerate(received):
        calls.setdefault(envelope.purpose, []).append(rank)
    if len(calls) > 1:
        listed = "; ".join(f"{name_ranks(ranks)} called {call}" for call, ranks in list(calls.items())[:8])
        return SentError.of(RankMismatch(f"The ranks disagree: {listed}. All must make the same call."))
    errors = [envelope.error for envelope in received if envelope.error]
    # Damage on one rank leads to a fall-back, which any other trouble on another must prevent.
    return min(errors, key=lambda error: error.is_a(CorruptCheckpoint), default=None)
