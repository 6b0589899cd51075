"""The interface between the core and a compressor."""

from __future__ import annotations

from abc import ABC, abstractmethod


class Compressor(ABC):
    """A lossless coder of bytes, registered under the entry-point group `zero_ckpt.compressors`.

    The core sorts the bytes of numbers by significance, and gives a compressor one such run at a time, of
    at most 1 MiB. It makes an instance for each thread, with no arguments, also in a writer process that
    has no torch. Both methods should release the GIL, and neither may keep `data`.

    Checkpoints record only the registered name, so every later version must decode what this one writes.
    """

    @abstractmethod
    def compress(self, data: memoryview) -> bytes:
        """Code `data`, which is never empty. If the result is no shorter, the core stores `data` itself."""

    @abstractmethod
    def decompress(self, data: memoryview, size: int) -> bytes:
        """The `size` bytes that `data` was coded from.

        `data` may be forged. If it stands for more than `size` bytes, raise or stop early: never make them.
        """
