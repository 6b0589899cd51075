"""The tests that every compressor must pass."""

from __future__ import annotations

import contextlib
import random
import resource
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ClassVar

import torch

from engines.checkpointer.folders import save
from engines.compression.compressor import Compressor
from engines.compression.registry import check_setting
from engines.format.checksums import MAX_CHUNK
from engines.reader.checkpoint import load, open_checkpoint
from engines.testing.ranks import RankError, run_ranks
from engines.testing.trial import assorted, require, require_equal, weights

_BOMB = 64 << 20
_IN_A_WRITER = """
import sys
sys.path[:] = sys.argv[2:]
from engines.compression.registry import check_setting
check_setting(sys.argv[1]).make().compress(memoryview(bytes(1000)))
sys.exit("it imports torch" if "torch" in sys.modules else 0)
"""


class CompressorConformance:
    """Subclass this under a name that pytest collects, and set `compressor`."""

    compressor: ClassVar[str]
    """As `checkpoint.compression`: an installed compressor's name."""

    def test_round_trips(self) -> None:
        """Another instance decodes what one has coded, in any order, and the input stays as it was."""
        encoder, decoder, coded = _make(self.compressor), _make(self.compressor), []
        for data in _samples():
            given = bytearray(data)
            result = encoder.compress(memoryview(given))
            require(isinstance(result, bytes), f"compress() returned a {type(result).__name__}, not bytes")
            require(given == data, "compress() changed its input")
            coded.append((data, result))
        for data, result in reversed(coded):
            decoded = decoder.decompress(memoryview(result), len(data))
            require(decoded == data, f"{len(data):,} bytes did not come back as they were")

    def test_checkpoints(self, tmp_path: Path) -> None:
        """A state that several threads compress comes back as it was, and has become smaller."""
        state = assorted() | weights(1, 1_000_003) | {"sparse": torch.zeros(1 << 19)}
        save(state, tmp_path, writer={"type": "fast", "io_buffer_size": 1}, compression=self.compressor)
        require_equal(load(tmp_path), state, "the compressed state")
        with open_checkpoint(tmp_path) as checkpoint:
            summary = checkpoint.summary
        require((summary.stored_bytes or 0) < summary.tensor_bytes - (1 << 20), "not even zeros shrank")

    def test_garbled_data(self) -> None:
        """Forged data neither ends nor hangs the process, and does not spoil the next call."""
        self._apart(_garbled)

    def test_bombs(self) -> None:
        """Data that stands for more than the stated size is not expanded."""
        self._apart(_bomb, _make(self.compressor).compress(memoryview(bytes(_BOMB))))

    def test_no_torch(self) -> None:
        """It works in the `decoupled` engine's writer process, which must not import torch."""
        command = [sys.executable, "-c", _IN_A_WRITER, self.compressor, *sys.path]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        require(result.returncode == 0, f"in a new process the compressor fails: {result.stderr}")

    def _apart(self, check: Callable[..., None], *args: object) -> None:
        try:
            run_ranks(check, 1, self.compressor, *args)
        except RankError as error:
            raise AssertionError(f'The compressor "{self.compressor}" fails:\n{error}') from None


def _make(name: str) -> Compressor:
    installed = check_setting(name)
    if installed is None or installed.name != name:
        raise AssertionError(f'"{name}" is not the name of a compressor')
    return installed.make()


def _samples() -> Iterator[bytes]:
    rng = random.Random(0)
    for size in (1, 2, 63, 4097, 65536, MAX_CHUNK):
        noise = rng.randbytes(size)
        yield from (noise, bytes(size), noise.translate(bytes(range(8)) * 32), (noise[:7] * size)[:size])


def _garbled(name: str) -> None:
    compressor, rng = _make(name), random.Random(0)
    data = bytes(rng.choices(range(8), k=5000))
    coded = compressor.compress(memoryview(data))
    for _ in range(500):
        forged, at = bytearray(coded), rng.randrange(rng.choice([min(16, len(coded)), len(coded)]))
        forged[at : at + rng.choice([1, 4, len(coded)])] = rng.randbytes(rng.choice([1, 4]))
        with contextlib.suppress(Exception):
            compressor.decompress(memoryview(forged), len(data))
    require(compressor.decompress(memoryview(coded), len(data)) == data, "an error spoiled the next call")


def _bomb(name: str, coded: bytes) -> None:
    compressor, decoded = _make(name), b""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with contextlib.suppress(Exception):
        decoded = compressor.decompress(memoryview(coded), 1000)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    grown *= 1 if sys.platform == "darwin" else 1024
    require(len(decoded) <= 1000 and grown < _BOMB // 2, "decompress() made more than the stated size")
