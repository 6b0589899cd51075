"""The tests that every engine must pass."""

from __future__ import annotations

import importlib.util
import unittest
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from engines.errors import CheckpointWarning
from engines.testing import checks, leaks
from engines.testing.ranks import RankError, run_ranks
from engines.testing.trial import Trial, require, require_equal, weights


class EngineConformance:
    """Subclass this under a name that pytest collects, and set `writer`."""

    writer: ClassVar[str | Mapping[str, Any]]
    """As `checkpoint.writer`: an installed engine's name, or a mapping with `type` and options."""
    timeout: ClassVar[float] = 60
    """Seconds after which a test counts as hung."""

    def options(self, folder: Path) -> Mapping[str, Any]:
        """Further options, for those that name a place. `folder` is the test's own."""
        return {}

    def test_round_trips(self, tmp_path: Path) -> None:
        """Odd sizes, all kinds of tensor, and states that grow and shrink come back as they were."""
        self._run(checks.round_trips, tmp_path)

    def test_single_folder(self, tmp_path: Path) -> None:
        """`engines.save` works, where there is no directory of checkpoints."""
        self._run(checks.single_folder, tmp_path)

    def test_snapshot_isolation(self, tmp_path: Path) -> None:
        """Neither changes after `save()` nor the next save reach a checkpoint whose writes are held up."""
        self._run(checks.isolation, tmp_path)

    def test_deferred_snapshots(self, tmp_path: Path) -> None:
        """Training straight after a lazy save does not reach it."""
        self._run(checks.deferred_snapshots, tmp_path)

    def test_retention(self, tmp_path: Path) -> None:
        """Incremental saves that follow each other closely commit in order, and old ones go."""
        self._run(checks.retention, tmp_path)

    def test_compression(self, tmp_path: Path) -> None:
        """Compressed saves, also incremental ones, come back as they were. It needs `zero-ckpt[zstd]`."""
        if importlib.util.find_spec("zstandard") is None:
            raise unittest.SkipTest("zstandard is not installed")
        self._run(checks.compression, tmp_path)

    def test_several_ranks(self, tmp_path: Path) -> None:
        """Three ranks save uneven shards between collectives, and past the end of their process group."""
        self._run(checks.several_ranks, tmp_path, ranks=3)

    def test_failure(self, tmp_path: Path) -> None:
        """A full disk is reported as such and leaves nothing behind, and the next save works."""
        self._run(checks.failures, tmp_path)

    def test_failure_on_one_rank(self, tmp_path: Path) -> None:
        """The same holds on every rank when only one has the full disk."""
        self._run(checks.failures, tmp_path, ranks=2)

    def test_exit_without_waiting(self, tmp_path: Path) -> None:
        """A process that simply ends leaves its last save in the directory."""
        trial = self._run(checks.exit_without_waiting, tmp_path)
        require_equal(trial.stored(2), weights(2), "the save before the exit")

    def test_kill_after_commit(self, tmp_path: Path) -> None:
        """What `wait()` has confirmed survives SIGKILL."""
        self._run(checks.die_after_commit, tmp_path, killed=True)
        self._run(checks.restart, tmp_path, (2,))

    def test_kill_while_writing(self, tmp_path: Path) -> None:
        """SIGKILL in mid-write leaves a whole checkpoint, and the next job clears the rest away."""
        self._run(checks.die_while_writing, tmp_path, killed=True)
        self._run(checks.restart, tmp_path, (1, 2))

    def test_leaks(self, tmp_path: Path) -> None:
        """Memory, files, threads and processes do not pile up, and `close()` gives the last three back."""
        self._run(leaks.leaks, tmp_path)

    def _run(
        self, check: Callable[..., None], folder: Path, *args: Any, ranks: int = 1, killed: bool = False
    ) -> Trial:
        writer = {"type": self.writer} if isinstance(self.writer, str) else self.writer
        trial = Trial({**writer, **self.options(folder)}, folder, self.timeout)
        try:
            returned = run_ranks(_in_rank, ranks, check, trial, args, timeout=self.timeout, killed=killed)
        except RankError as error:
            raise AssertionError(f'The engine "{writer["type"]}" fails {check.__name__}:\n{error}') from None
        finally:
            trial.faults.mend()  # A writer process may have outlived its trainer.
        require(not (killed and any(returned)), "the save ended without writing to a sink")
        return trial


def _in_rank(check: Callable[..., None], trial: Trial, args: tuple[Any, ...]) -> bool:
    # Such a warning means that damage was found and passed over.
    warnings.simplefilter("error", CheckpointWarning)
    with trial.faults.installed():
        check(trial, *args)
    return True
