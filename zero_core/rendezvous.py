"""A store for starting the process group that holds nothing from before a restart.

torchrun's agent keeps its store when it restarts the workers, so they would read the addresses of dead
peers. Nothing in their environment names the attempt on all nodes alike. Rank 0 therefore makes up a name,
and tells it to each rank under a ticket number that has never been drawn before.
"""

from __future__ import annotations

import time
import uuid

from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from zero_core.errors import ZeroError


def fresh_store() -> tuple[Store, int, int]:
    """The store, this rank and the world size, from torchrun's environment. Collective."""
    shared, rank, world = next(rendezvous("env://"))
    store = PrefixStore("zero-ckpt", shared)
    if rank:
        attempt = store.get(f"ticket-{store.add('tickets', 1)}").decode()
        store.add(f"{attempt}-told", 1)
    else:
        attempt = _announce(store, world - 1, shared.timeout.total_seconds())
    return PrefixStore(attempt, store), rank, world


def _announce(store: Store, others: int, patience: float) -> str:
    attempt, deadline = uuid.uuid4().hex, time.monotonic() + patience
    answered = max(store.add("tickets", 0) - others, 0)
    while (told := store.add(f"{attempt}-told", 0)) < others:
        if time.monotonic() > deadline:
            raise ZeroError(
                f"only {told + 1} of {others + 1} ranks had started after {patience:g} s. "
                "Look in the logs of the other nodes."
            )
        drawn = store.add("tickets", 0)
        for ticket in range(answered + 1, drawn + 1):
            store.set(f"ticket-{ticket}", attempt)
        answered = drawn
        time.sleep(0.01)
    return attempt
