"""Choosing the checkpoint to load, and falling back from damaged ones. Each function is collective."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from engines.catalog.entries import Entry, list_entries, look_at, unreadable
from engines.catalog.index import Index
from engines.catalog.lease import await_orphans
from engines.catalog.leftovers import await_writers
from engines.errors import CheckpointError, CheckpointNotFound, CorruptCheckpoint, warn
from engines.loading import fresh_start
from engines.loading.candidates import Candidate, find_candidates
from engines.loading.listing import list_at_rest, list_beside_writer, mention_divergence
from engines.loading.loader import LoadResult, StateLoader
from engines.loading.tier_copies import without_damage
from engines.reader.checkpoint import why_none_at
from engines.storage.location import Location
from engines.tiers.false_start import is_false_start

PARTLY_OVERWRITTEN = "The live state has been partly overwritten, so do not train on with it."
_LISTINGS = 10


def load_step(
    loader: StateLoader, locations: Sequence[Location], step: int | None, *, fall_back: bool
) -> LoadResult | None:
    """That step, or the newest. `None` only if nothing was ever saved, or the run had a false start."""
    team, directory = loader.team, locations[-1]
    listings, listed = 0, dict[Location, list[Entry]]()

    def list_saves(location: Location) -> list[Entry]:
        index = Index(location)
        try:
            outdated = await_orphans(location, index, team.timeout)
        except OSError as error:
            raise unreadable(location.path(), error) from error
        # Looking again means that a folder was not as listed, which may be the index's fault.
        look = list_entries if listings > 1 else lambda place: Index(place).entries()
        entries = list_at_rest(index) if location.remote and listings == 1 and not outdated else []
        listed[location] = entries or list_beside_writer(location, look, team.timeout)
        return listed[location]

    def choose() -> list[Candidate]:
        nonlocal listings
        listings += 1
        purpose = "resume()" if fall_back else f"load(step={step})"
        candidates = find_candidates(team, purpose, locations, list_saves)
        chosen = [candidate for candidate in candidates if step in (None, candidate.step)]
        if not chosen and step is not None:
            steps = ", ".join(str(candidate.step) for candidate in candidates[:20]) or "none"
            raise CheckpointNotFound(f"{directory.path()} has no step {step}. It has: {steps}.")
        if fall_back and _gives_up_false_start(loader, locations, chosen):
            return []
        return chosen if fall_back else chosen[:1]

    result = _load(loader, choose, directory, fall_back=fall_back)
    if result is None:
        with team.exchange("a load (no steps)"):
            fresh_start.check(directory)
        if team.rank == 0:
            fresh_start.mention_renamed(directory)
    elif fall_back and team.rank == 0:
        mention_divergence((entry for entries in listed.values() for entry in entries), result.step)
    return result


def _gives_up_false_start(loader: StateLoader, locations: Sequence[Location], found: list[Candidate]) -> bool:
    """An error would meet an elastic job at every restart, and there is nothing that anyone could repair."""
    if len(locations) == 1 or not found or not all(candidate.problem for candidate in found):
        return False
    saves = [candidate.id for candidate in found]
    if not is_false_start(loader.team, locations, saves):
        return False
    loader.damaged.update(filter(None, saves))
    warn(
        f"Starting afresh, since no save of this run was replicated or persisted, and the tiers have only "
        f"parts of them. The last was of step {found[0].step}. {found[0].problem}"
    )
    return True


def load_folder(loader: StateLoader, folder: Location) -> LoadResult:
    def look(folder: Location) -> list[Entry]:
        return list(filter(None, [settled(folder, loader.team.timeout)]))

    def choose() -> list[Candidate]:
        return find_candidates(loader.team, "load(path)", [folder], look)[:1]

    if result := _load(loader, choose, folder, fall_back=False):
        return result
    raise CheckpointNotFound(why_none_at(folder))


def settled(folder: Location, timeout: float) -> Entry | None:
    """What is committed in `folder`, once its live writers have ended. Not collective."""
    try:
        await_writers([folder], timeout)
    except OSError as error:
        raise unreadable(folder.path(), error) from error
    return look_at(folder)


def _load(
    loader: StateLoader, choose: Callable[[], list[Candidate]], where: Location, *, fall_back: bool
) -> LoadResult | None:
    try:
        for _ in range(_LISTINGS):
            chosen = choose()
            if not chosen and not loader.overwritten:
                return None
            if result := first_valid(loader, chosen, fall_back=fall_back):
                return result
        raise CheckpointNotFound(f"Checkpoints in {where.path()} are removed faster than they load.")
    except CheckpointError as error:
        if loader.overwritten:
            error.args = (f"{error} {PARTLY_OVERWRITTEN}",)
        raise


def first_valid(loader: StateLoader, candidates: list[Candidate], *, fall_back: bool) -> LoadResult | None:
    """`None` if a running job removed one of them meanwhile, so that the listing is out of date."""
    problems: list[CorruptCheckpoint] = []
    for candidate in candidates:
        try:
            if candidate.problem is not None:
                raise candidate.problem
            return _from_any_copies(loader, candidate)
        except (CorruptCheckpoint, CheckpointNotFound) as error:
            if candidate.problem is None and _vanished(loader, candidate):
                return None
            if not isinstance(error, CorruptCheckpoint):
                raise
            loader.damaged.update(filter(None, [candidate.id]))
            if not fall_back:
                raise
            problems.append(error)
            if candidate is not candidates[-1]:
                message = f"Skipping step {candidate.step} for an older checkpoint. {error}"
                warn(message)
    if not problems:
        return None
    found = "\n".join(f"  {problem}" for problem in problems[:10])
    unchanged = "" if loader.overwritten else "The live state is unchanged. "
    raise CorruptCheckpoint(
        f"There are checkpoints, but none is valid:\n{found}\n{unchanged}To start afresh, move them away.",
        problems[0].path,
    )


def _from_any_copies(loader: StateLoader, candidate: Candidate) -> LoadResult:
    try:
        return loader.load(candidate)
    except CorruptCheckpoint:
        if (other := without_damage(loader.team, candidate)) is None:
            raise
    return loader.load(other)


def _vanished(loader: StateLoader, candidate: Candidate) -> bool:
    with loader.team.exchange("a load (looking again)") as exchange:
        entries = [look_at(folder) for folder in candidate.folders]
        return exchange.agree(any(e is None or e.id != candidate.id for e in entries), any, bool)
