"""How a save begins: each rank captures its state, and all of them agree in one exchange."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, cast

from engines.config import CheckpointConfig
from engines.engine import Engine
from engines.frozen_weights import FrozenWeights
from engines.ranks.team import Team
from engines.saving.destination import Destination
from engines.saving.domains import domain_of
from engines.saving.planner import Findings, Planner, Report
from engines.saving.request import SaveRequest
from engines.state.capture import Capture
from engines.state.interrupted_steps import refuse_if_interrupted
from engines.state.recurring import Memo
from engines.tiers.manager import TierManager


class Opening(NamedTuple):
    """The one exchange of a steady save. Each rank sends one, and gets back the sum of them all."""

    needs_destination: bool
    report: Report | None
    findings: Findings | None
    """The answer to the reports."""
    metrics: dict[str, float | None]
    """Rank 0's are used, or nodes with disks of their own would each keep another best checkpoint."""
    follows: int
    stopping: bool
    requires: list[str]
    """Features of the format. Any rank's need is the checkpoint's."""
    replicated: list[str]
    """The saves that the tiers must keep for their replicas. Rank 0 knows."""
    engine: Any
    """What `Engine.propose` returned, and in the answer `Engine.decide`."""


class Opener:
    """It keeps what one save leaves to the next, so that a steady save need not plan again."""

    def __init__(
        self,
        config: CheckpointConfig,
        team: Team,
        tiers: TierManager,
        frozen: FrozenWeights | None,
        *,
        asynchronous: bool,
    ) -> None:
        self._team, self._tiers, self._frozen = team, tiers, frozen
        self._mode = config.snapshot if asynchronous else "eager"
        self._memo = Memo()
        self.planner = Planner(
            team,
            domain=domain_of(config.data_parallel, team.rank),
            incremental=config.incremental,
            defers=self._mode != "eager",
        )

    def open(
        self,
        request: SaveRequest,
        engine: Engine,
        taken: Destination | None,
        *,
        saving: bool,
        first: Callable[[], None] | None,
    ) -> tuple[Capture, list[Any], Opening]:
        """Collective. Gives the capture, the frozen weights that are left out, and what was agreed.

        If `first` raises on any rank, all of them fail.
        """
        team, planner = self._team, self.planner
        purpose = f"save(step={request.step})" if saving else "prepare()"

        def add_up(openings: list[Opening]) -> Opening:
            return Opening(
                needs_destination=any(opening.needs_destination for opening in openings),
                report=None,
                findings=planner.judge([opening.report for opening in openings if opening.report]),
                metrics=openings[0].metrics,
                follows=openings[0].follows,
                stopping=any(opening.stopping for opening in openings),
                requires=sorted({feature for opening in openings for feature in opening.requires}),
                replicated=self._tiers.needed_now(),
                engine=engine.decide([opening.engine for opening in openings]) if saving else None,
            )

        with team.exchange(purpose) as exchange:
            if first is not None:
                first()
            request.check()
            if saving:
                refuse_if_interrupted(request.state)
            capture = Capture(request.state, snapshot=self._mode, rank=team.rank, memo=self._memo)
            omitted = self._frozen.omit(capture, team, purpose) if self._frozen is not None else []
            own = Opening(
                needs_destination=not (taken and taken.held and not request.folder),
                report=planner.look(capture),
                findings=None,
                metrics={} if team.rank else dict(request.metrics or {}),
                follows=request.follows,
                stopping=request.stopping,
                requires=sorted(capture.requires),
                replicated=[],
                engine=engine.propose() if saving else None,
            )
            agreed = exchange.agree(own, add_up, Opening)
        request.metrics, request.follows, request.stopping = agreed.metrics, agreed.follows, agreed.stopping
        found = cast(Findings, agreed.findings)
        request.nan_tensors, request.inf_tensors = found.nan_tensors, found.inf_tensors
        capture.requires.update(agreed.requires)
        self._tiers.needed = agreed.replicated
        return capture, omitted, agreed
