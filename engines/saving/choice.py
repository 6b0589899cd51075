"""Starting the configured engine, or its fallback."""

from __future__ import annotations

from engines.config import CheckpointConfig, WriterConfig
from engines.engine import Engine
from engines.errors import ConfigError, EngineNotFound, warn
from engines.ranks.team import Team
from engines.registry import engine_options, load_engine


class EngineChoice:
    def __init__(self, config: CheckpointConfig) -> None:
        self._config, self._writer = config, config.writer
        self._reason: str | None = None
        self._agreed = config.fallback is None
        if config.fallback is not None:
            load_engine(config.fallback, key="checkpoint.fallback")
        try:
            self.engine = self._start()
        except EngineNotFound as error:
            if config.fallback is None:
                raise
            self._fall_back(str(error))

    @property
    def name(self) -> str:
        return self._writer.type

    @property
    def is_agreed(self) -> bool:
        """Until then, another rank may have another engine."""
        return self._agreed

    def agree(self, team: Team) -> None:
        """Collective. If any rank had to fall back, all do."""
        if self._agreed:
            return

        def first(reasons: list[str]) -> str:
            return next(
                (f"On rank {r}: {why}" if reasons[1:] else why for r, why in enumerate(reasons) if why), ""
            )

        reason = team.agree("the choice of an engine", self._reason or "", first, str)
        self._agreed = True
        if reason and self._reason is None:
            self.engine.close()
            self._fall_back(reason)

    def restart(self) -> None:
        """In place of an engine that has a stuck thread in it."""
        self.engine = self._start()

    def _fall_back(self, reason: str) -> None:
        self._reason, self._writer = reason, WriterConfig.model_validate(self._config.fallback)
        self.engine = self._start()
        warn(f'{reason}\nUsing checkpoint.fallback, "{self.name}".')

    def _start(self) -> Engine:
        cls = load_engine(self.name)
        options = engine_options(cls, self._writer)
        try:
            return cls(options, self._config)
        except (ConfigError, EngineNotFound):
            raise
        except Exception as error:
            raise EngineNotFound(
                f'The engine "{self.name}" cannot start: {type(error).__name__}: {error}. Fix that, choose '
                "another engine, or set checkpoint.fallback."
            ) from error
