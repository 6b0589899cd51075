"""Numbering saves, and writing out the tickets for their writers."""

from __future__ import annotations

import contextlib
import functools
import getpass
import importlib.metadata
import itertools
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from engines.catalog.ticket import Commit, Ticket
from engines.format import names
from engines.format.manifest import Summary
from engines.format.table import FileSpec
from engines.saving.destination import Claim


@dataclass(frozen=True)
class Order:
    """What is being saved, wherever it goes."""

    step: int | None
    engine: str
    metrics: dict[str, float | None]
    partial: bool
    tensor_bytes: int
    files: Sequence[FileSpec]
    per_rank: bytes
    body: bytes


def issue(
    claim: Claim, order: Order, rank: int, world_size: int, timeout: float, base: Commit | None
) -> Ticket:
    """The ticket for the first location, which leads to those for the others."""
    sequence, repeated = claim.next_sequence, order.step in claim.steps
    claim.next_sequence += 1
    save = names.save_id(sequence, claim.job)
    summary = Summary(
        save,
        order.step,
        time.time(),
        order.engine,
        world_size,
        order.tensor_bytes,
        order.metrics,
        _writer(),
        order.partial,
    )
    if order.step is not None and not all(site.whole for site in claim.sites):
        claim.steps.add(order.step)
    tickets = [
        Ticket(
            save,
            rank,
            site,
            ""
            if order.step is None
            else names.step_folder(order.step, sequence if repeated and not site.whole else None),
            order.files,
            order.per_rank,
            summary if site.whole else replace(summary, ranks=sorted([rank, *site.peers])),
            order.body if site.coordinator == rank else b"",
            timeout,
            claim.doubted(),
        )
        for site in claim.sites
    ]
    for ticket, onward in itertools.pairwise(tickets):
        ticket.onward = onward
    tickets[0].base = base
    return tickets[0]


@functools.cache
def _writer() -> dict[str, str]:
    found = {"host": socket.gethostname(), "torch": str(torch.__version__)}
    with contextlib.suppress(OSError, KeyError):
        found["user"] = getpass.getuser()
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        found["zero-ckpt"] = importlib.metadata.version("zero-ckpt")
    return found
