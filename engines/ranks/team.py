"""The ranks that make a call together, and the exchanges by which they agree.

In an *exchange* every rank sends a report, and rank 0 answers. Reports and answers are named tuples or
single values. They travel as JSON, and come back as their own types.

    with team.exchange("save(step=3)") as exchange:
        capture = Capture(state)    # An error here, on any rank, is raised on all.
        decision = exchange.agree(Report(changed=...), decide, Decision)
"""

from __future__ import annotations

import functools
import json
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from types import NoneType
from typing import NamedTuple, Self, TypeVar, cast

import torch.distributed as dist
from pydantic import TypeAdapter

from engines.errors import ConfigError
from engines.format.documents import dump
from engines.ranks.errors import SentError
from engines.ranks.status import SaveStatus
from engines.ranks.transport import Decide, Envelope, StoreTransport, Transport
from engines.runtime.waiting import polls

T = TypeVar("T")
Report = TypeVar("Report", bound="NamedTuple | str | int | None")

_LINGER_SECONDS = 5.0
_transports: weakref.WeakKeyDictionary[dist.ProcessGroup, StoreTransport] = weakref.WeakKeyDictionary()


class Team:
    """Without a `transport` it is this process alone. An exchange waits `timeout` seconds for a rank."""

    def __init__(self, timeout: float, transport: Transport | None = None) -> None:
        self.timeout, self.transport = timeout, transport
        self.rank, self.size = (0, 1) if transport is None else (transport.rank, transport.size)
        self.failures = 0
        """Counts the exchanges that have raised."""
        self.waited = 0.0
        """Seconds that this rank has spent in exchanges."""
        self._statuses: deque[SaveStatus] = deque(maxlen=16)

    def exchange(self, purpose: str, *, slow: bool = False) -> Exchange:
        """Ranks that give different purposes get an error. With `slow` a rank may first wait a timeout."""
        return Exchange(self, purpose, self.timeout * (2 if slow else 1))

    def agree(self, purpose: str, report: Report, decide: Callable[[list[Report]], T], answer: type[T]) -> T:
        """An exchange with no work before it that could fail."""
        with self.exchange(purpose) as exchange:
            return exchange.agree(report, decide, answer)

    def gather(self, purpose: str, report: Report) -> list[Report]:
        with self.exchange(purpose) as exchange:
            return exchange.gather(report)

    def on_rank_zero(self, purpose: str, work: Callable[[], T], answer: type[T]) -> T:
        """Every rank gets the result of `work`, or its error."""
        with self.exchange(purpose, slow=True) as exchange:
            return exchange.agree(None, lambda _: work(), answer)

    def status_of(self, name: str, *, coordinator: int = 0, members: int | None = None) -> SaveStatus:
        """A new board. By default its folder group is the whole team."""
        store = self.transport.background_store if self.transport else None
        status = SaveStatus(store, self.size, name, coordinator=coordinator, members=members)
        self._statuses.append(status)
        return status

    def linger(self) -> None:
        """Before rank 0 exits, and perhaps takes the store with it: let the others read what it has said."""
        if self.transport is None:
            return
        self.transport.linger()
        if self.rank == 0:
            for waited in polls(0.001):
                if waited > _LINGER_SECONDS or not any(status.in_use() for status in tuple(self._statuses)):
                    break
            self._statuses.clear()


class Exchange:
    """Held once: by one of its methods, or else at the end of its `with` block, with nothing to report.

    A block may have others of the same purpose inside it. A rank's error meets whichever the rest are at.
    """

    def __init__(self, team: Team, purpose: str, timeout: float) -> None:
        self._team, self._purpose, self._timeout = team, purpose, timeout
        self._held, self._failures = False, team.failures

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        transport = self._team.transport
        if transport is None or self._held or self._team.failures != self._failures:
            return
        if error is None:
            self.gather(None)
        elif isinstance(error, Exception):
            sent = Envelope(self._purpose, error=SentError.of(error, transport.rank))
            first = self._send(transport, sent, list).error
            if first is not None and first.rank != transport.rank:
                raise first.rebuild()

    def deal(self, report: Report, decide: Callable[[list[Report]], Sequence[T]], answer: type[T]) -> T:
        """On rank 0, `decide` gives an answer for each rank. Equal reports reach it as one object."""
        transport = self._team.transport
        if transport is None:
            return decide([report])[0]

        def decide_encoded(messages: list[bytes]) -> list[bytes]:
            reports = {message: _decode(message, type(report)) for message in set(messages)}
            answers, which = distinct(decide([reports[message] for message in messages]))
            encoded = [dump(each) for each in answers]
            return [encoded[index] for index in which]

        received = self._send(transport, Envelope(self._purpose, dump(report)), decide_encoded)
        if received.error is not None:
            raise received.error.rebuild()
        return _decode(received.message, answer)

    def agree(self, report: Report, decide: Callable[[list[Report]], T], answer: type[T]) -> T:
        """As `deal`, with one answer for all."""
        return self.deal(report, lambda reports: [decide(reports)] * len(reports), answer)

    def gather(self, report: Report) -> list[Report]:
        """Every rank's report on rank 0, and an empty list on the others."""
        gathered: list[Report] = []
        self.agree(report, gathered.extend, NoneType)
        return gathered

    def _send(self, transport: Transport, sent: Envelope, decide: Decide) -> Envelope:
        self._held, failed, began = True, True, time.monotonic()
        try:
            received = transport.exchange(sent, decide, self._timeout)
            failed = received.error is not None
            return received
        finally:
            self._team.failures += failed
            self._team.waited += time.monotonic() - began


def team_of(timeout: float, group: dist.ProcessGroup | None = None) -> Team:
    """The ranks of `group`, by default all of them, or this process alone if there is no process group."""
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise ConfigError("process_group must be a torch.distributed group that this rank belongs to.")
    if group is None or group.size() == 1:
        return Team(timeout)
    if group not in _transports:
        _transports[group] = StoreTransport(group)
    return Team(timeout, _transports[group])


def team_finder(timeout: float, *, collective: bool, group: dist.ProcessGroup | None) -> Callable[[], Team]:
    """For a front door's arguments. The process group may be started between now and the call."""
    if group is not None and not collective:
        raise ConfigError("process_group has no meaning with collective=False. Leave one of them out.")
    return lambda: team_of(timeout, group) if collective else Team(timeout)


def distinct(values: Sequence[T]) -> tuple[list[T], list[int]]:
    """The different objects among `values`, and for each value its index among those."""
    objects = {id(value): value for value in values}
    indices = {key: index for index, key in enumerate(objects)}
    return list(objects.values()), [indices[id(value)] for value in values]


_adapter = functools.cache(TypeAdapter)


def _decode(message: bytes, kind: type[T]) -> T:
    adapter: TypeAdapter[T] = _adapter(cast(Hashable, kind))
    # Not pydantic's own parser, which refuses the surrogates that stand for a path's undecodable bytes.
    return adapter.validate_python(json.loads(message))
