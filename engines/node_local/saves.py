"""What saves must do differently where each node commits by itself."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from engines.catalog import retention
from engines.commit.spec import FolderGroup
from engines.errors import StorageError
from engines.format import names
from engines.format.manifest import Summary
from engines.ranks.team import Team


class NodeLocalSaves:
    """`groups` are those of a job's folder groups that lack some of its ranks. Usually there are none."""

    def __init__(self, team: Team, groups: Sequence[FolderGroup], steps: Collection[int]) -> None:
        self._team, self._groups, self._steps = team, groups, set(steps)
        self._coordinated = [group for group in groups if group.coordinator == team.rank]

    def manifest_body(self, build: Callable[[], bytes]) -> bytes:
        """Collective. Rank 0 alone can build it, and every node's coordinator needs it."""
        if not self._groups:
            return build() if self._team.rank == 0 else b""

        def hand_out(wanted: list[bool]) -> list[str]:
            text = build().decode()
            return [text if wants else "" for wants in wanted]

        with self._team.exchange("a save (the manifest)") as exchange:
            return exchange.deal(bool(self._coordinated), hand_out, str).encode()

    def part_of(self, summary: Summary, group: FolderGroup) -> Summary:
        return replace(summary, ranks=sorted([self._team.rank, *group.peers]))

    def folder_for(self, step: int, sequence: int) -> str:
        """No one rename can replace a step on all nodes, so one that is saved again gets another folder."""
        repeated = step in self._steps
        if self._groups:
            self._steps.add(step)
        return names.step_folder(step, sequence if repeated else None)

    def prune(self, damaged: Collection[str], spare: Collection[str]) -> None:
        """Each save prunes for the one before it, which leaves the last one's to the end of the job."""
        for group in self._coordinated:
            with contextlib.suppress(OSError, StorageError):
                list(retention.prune(group.directory, group.retention, damaged, spare, group.job))
