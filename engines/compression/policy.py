"""How one rank stores the files of one save."""

from __future__ import annotations

import threading

from engines.compression import auto, registry
from engines.compression.codec import Workspace
from engines.compression.writing import SMALLEST_FRAME, FrameWriter, Tally
from engines.format.table import FileRecord, FileSpec
from engines.storage.location import FileWriter, Location


class Policy:
    """Carries out a value of `checkpoint.compression`. It does no work before `settle`."""

    def __init__(self, setting: str, workspace: Workspace) -> None:
        self._setting, self._workspace = setting, workspace
        self._allowed: registry.Installed | None = None
        self._trial: auto.Trial | None = None
        self._lock, self._settled = threading.Lock(), False
        self._tally = Tally()
        self.compresses = False

    def settle(self, folder: Location, probe: str, size: int) -> None:
        """Before each file. `size` is that of all files, and `probe` a name that `auto` may write to."""
        with self._lock:
            if self._settled:
                return
            self._allowed = registry.check_setting(self._setting)
            if self._setting != registry.AUTO:
                self.compresses = self._allowed is not None
            elif self._allowed is not None and size >= auto.SMALLEST_SAVE:
                self._trial = auto.Trial(folder, probe, size, self._allowed, self._workspace)
                self.compresses, self._tally = self._trial.compresses, self._trial.tally
            self._settled = True

    def accepts(self, earlier: FileRecord) -> bool:
        """Whether an unchanged file may stay in the form that it has."""
        if earlier.frames is None:
            return self._setting in (registry.NONE, registry.AUTO)
        return self._allowed is not None and self._allowed.name == earlier.frames.compressor

    def alignment(self, chunk: int) -> int:
        """What a file with chunks of that size asks of its blocks, beside what the storage does."""
        return max(chunk, SMALLEST_FRAME) if self.compresses else chunk

    def wrap(self, writer: FileWriter, spec: FileSpec, *, chunk: int, planned: bool) -> FileWriter:
        """What takes a file's plain bytes, given what stores them."""
        if self._trial is not None:
            writer = self._trial.watch(writer, spec)
        if self._allowed is None or not self.compresses:
            return writer
        return FrameWriter(
            writer,
            spec,
            self._allowed,
            frame_size=self.alignment(chunk),
            planned=planned,
            workspace=self._workspace,
            tally=self._tally,
        )

    def conclude(self) -> None:
        """Once all files are durable."""
        if self._trial is not None:
            self._trial.conclude()
