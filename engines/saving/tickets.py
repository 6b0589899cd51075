"""Numbering a save, and describing it for its writers."""

from __future__ import annotations

import contextlib
import functools
import getpass
import importlib.metadata
import socket
import time
from dataclasses import replace

import torch

from engines.commit.spec import SaveSpec
from engines.format import names
from engines.format.manifest import Summary
from engines.ranks.team import Team
from engines.saving.destination import Destination
from engines.saving.planner import SavePlan
from engines.saving.request import SaveRequest
from engines.staging.devices import SideStreams


def specs_for(
    request: SaveRequest,
    plan: SavePlan,
    destination: Destination,
    team: Team,
    engine: str,
    *,
    with_body: bool,
) -> list[SaveSpec]:
    """Collective. What is to be written at each of the destination's places.

    Without the body, `complete_ticket` must follow.
    """
    node_local, step = destination.node_local, request.step
    body = node_local.manifest_body(plan.manifest_body) if with_body else b""
    sequence = destination.next_sequence(request.follows)
    summary = Summary(
        id=names.save_id(sequence, destination.job),
        step=step,
        created=time.time(),
        engine=engine,
        world_size=team.size,
        tensor_bytes=plan.tensor_bytes,
        metrics=dict(request.metrics or {}),
        writer=writer_details(),
        partial=request.partial,
        nan_tensors=request.nan_tensors,
        inf_tensors=request.inf_tensors,
        requires=tuple(sorted(plan.capture.requires)),
    )
    shared_name = "" if step is None else names.step_folder(step)
    local_name = "" if step is None else node_local.folder_for(step, sequence)
    return [
        SaveSpec(
            id=summary.id,
            rank=team.rank,
            site=group,
            folder_name=shared_name if group.shared_by_all else local_name,
            files=[layout.spec for layout in plan.layouts],
            per_rank=plan.per_rank,
            summary=summary if group.shared_by_all else node_local.part_of(summary, group),
            body=body if group.coordinator == team.rank else b"",
            timeout=team.timeout,
            unsound=frozenset(destination.damaged.copy()),
        )
        for group in destination.groups
    ]


def complete_ticket(spec: SaveSpec, plan: SavePlan, streams: SideStreams) -> None:
    """On the save's thread, while the fences hold: add what only the manifest needs."""
    if plan.count_not_finite is not None:
        nan, infinite = plan.count_not_finite(streams)
        spec.summary = replace(spec.summary, nan_tensors=nan, inf_tensors=infinite)
    if spec.coordinates:
        spec.body = plan.manifest_body()


@functools.cache
def writer_details() -> dict[str, str]:
    found = {"host": socket.gethostname(), "torch": str(torch.__version__)}
    with contextlib.suppress(OSError, KeyError):
        found["user"] = getpass.getuser()
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        found["zero-ckpt"] = importlib.metadata.version("zero-ckpt")
    return found
