"""The tier and the directory that a job uses, and its hold on them from its first save to its end."""

from __future__ import annotations

from dataclasses import replace

from engines.catalog.retention import Retention
from engines.config import CheckpointConfig
from engines.ranks.team import Team
from engines.saving.choice import EngineChoice
from engines.saving.destination import Destination, Place
from engines.storage.location import Location
from engines.storage.resolve import resolve
from engines.tiers.manager import TierManager


class Places:
    """Without a `directory`, each save or load names a folder of its own."""

    def __init__(
        self, config: CheckpointConfig, directory: Location | None, choice: EngineChoice, tiers: TierManager
    ) -> None:
        self._config, self._directory, self._choice, self._tiers = config, directory, choice, tiers
        self.taken: Destination | None = None
        self.damaged: set[str] = set()
        """Saves that loads have found damaged, and that the destination has not been told of yet."""
        self.has_loaded = self._has_saved = False

    def _with_retention(self, folder: Location | None = None) -> list[Place]:
        if self._directory is None:
            return [Place(folder, Retention())] if folder else []
        config, best = self._config, self._config.keep_best
        rules = (best.metric, best.mode == "max", best.count, best.pending) if best else ()
        retention = Retention(config.keep_last, config.keep_every, *rules)
        places = [Place(self._directory, replace(retention, never_loaded=not self.has_loaded))]
        if tier := self._choice.engine.tier():
            retention = Retention(tier.keep_last, never_loaded=not self.has_loaded)
            places.insert(0, Place(resolve(tier.path).within(config.timeout), retention))
        return places

    def locations(self, folder: Location | None = None) -> list[Location]:
        """Where saves go and loads look, fastest first."""
        return [place.location for place in self._with_retention(folder)]

    def take(self, team: Team, folder: Location | None = None) -> Destination:
        """Collective."""
        taken = Destination(team, self._with_retention(folder), leased=folder is None)
        try:
            if folder is None and (tier := self._choice.engine.tier()):
                self._tiers.attach(team, taken.groups[0], tier.replicas)
        except BaseException:
            taken.close(prune=False)
            raise
        self.taken = taken
        return taken

    def pass_on_damage(self) -> None:
        if self.taken is not None:
            self.taken.note_damage(self.damaged)
            self.damaged = set()

    def committed(self, save: str) -> None:
        self._has_saved = True
        if (taken := self.taken) is not None:
            taken.damaged.discard(save)

    def release(self) -> None:
        taken, self.taken = self.taken, None
        if taken is not None:
            self._tiers.detach()
            taken.close(prune=self._has_saved, spare=self._tiers.needed)
