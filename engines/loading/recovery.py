"""Choosing the checkpoint to load, and falling back from damaged ones."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from engines.catalog.entries import look_at
from engines.errors import CheckpointError, CheckpointNotFound, CheckpointWarning, CorruptCheckpoint
from engines.loading.candidates import Candidate, find_candidates
from engines.loading.loader import Loader, LoadResult
from engines.storage.location import Location

_LISTINGS = 10
_OVERWRITTEN = "The live state has been partly overwritten, so do not train on with it."


def recover(
    loader: Loader, locations: Sequence[Location], step: int | None, damaged: set[str], *, fall_back: bool
) -> LoadResult | None:
    """Collective. `None` only if nothing was ever saved. Damaged saves are added to `damaged`."""
    purpose = "resume()" if fall_back else f"load(step={step})"
    try:
        for _ in range(_LISTINGS):
            candidates = find_candidates(loader.team, locations, purpose, loader.config.timeout)
            chosen = [candidate for candidate in candidates if step in (None, candidate.step)]
            if not chosen and step is not None:
                steps = ", ".join(str(candidate.step) for candidate in candidates[:20]) or "none"
                raise CheckpointNotFound(f"{locations[-1].path()} has no step {step}. It has: {steps}.")
            if not chosen and not loader.overwritten:
                return None
            if result := _first_sound(loader, chosen if fall_back else chosen[:1], damaged, fall_back):
                return result
        raise CheckpointNotFound(f"Checkpoints in {locations[-1].path()} are removed faster than they load.")
    except CheckpointError as error:
        if loader.overwritten and "partly overwritten" not in str(error):
            error.args = (f"{error} {_OVERWRITTEN}",)
        raise


def _first_sound(
    loader: Loader, candidates: list[Candidate], damaged: set[str], fall_back: bool
) -> LoadResult | None:
    """`None` if a running job removed one of them meanwhile, so that the listing is out of date."""
    problems: list[CorruptCheckpoint] = []
    for candidate in candidates:
        try:
            if candidate.problem is not None:
                raise candidate.problem
            return loader.load(candidate)
        except (CorruptCheckpoint, CheckpointNotFound) as error:
            if candidate.problem is None and _vanished(loader, candidate):
                return None
            if not isinstance(error, CorruptCheckpoint):
                raise
            damaged.update(filter(None, [candidate.id]))
            if not fall_back:
                raise
            problems.append(error)
            if candidate is not candidates[-1]:
                message = f"Skipping step {candidate.step} for an older checkpoint. {error}"
                warnings.warn(message, CheckpointWarning, stacklevel=5)
    if not problems:
        return None
    found = "\n".join(f"  {problem}" for problem in problems[:10])
    changed = _OVERWRITTEN if loader.overwritten else "The live state is unchanged."
    raise CorruptCheckpoint(
        f"There are checkpoints, but none is sound:\n{found}\n{changed} To start afresh, move them away.",
        problems[0].path,
    )


def _vanished(loader: Loader, candidate: Candidate) -> bool:
    def look() -> bool:
        return any(
            (entry := look_at(folder)) is None or entry.id != candidate.id for folder in candidate.folders
        )

    return bool(loader.team.agree("a load (looking again)", loader.config.timeout, look, any))
