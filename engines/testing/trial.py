"""What the conformance checks work with: an engine under test, states, and ways to judge the results."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from engines.checkpointer.front import Checkpointer
from engines.errors import SaveFailed
from engines.format import names
from engines.reader.checkpoint import load
from engines.testing.storage import Faults

_HOLD_SECONDS = 0.5


@dataclass(frozen=True)
class Trial:
    writer: Mapping[str, Any]
    folder: Path
    timeout: float

    @property
    def directory(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def faults(self) -> Faults:
        return Faults(self.folder / "faults")

    def checkpointer(self, **keys: Any) -> Checkpointer:
        return Checkpointer(self.directory, writer=dict(self.writer), timeout=self.timeout, **keys)

    def stored(self, step: int) -> Any:
        """A checkpoint as it is in the directory, read without the engine."""
        folder = self.directory / names.step_folder(step)
        require((folder / names.MANIFEST).exists(), f"step {step} is not committed in the directory")
        return load(folder)

    def hold_briefly(self) -> threading.Event:
        """Timed from the first write that blocks, so a slow start cannot use it up. The event cancels."""
        faults, cancelled = self.faults, threading.Event()

        def mend_later() -> None:
            while not faults.has_held() and not cancelled.is_set():
                cancelled.wait(0.002)
            if not cancelled.wait(_HOLD_SECONDS):
                faults.mend()

        faults.hold()
        # A daemon, or an exit would wait for it, and so give the engine time.
        threading.Thread(target=mend_later, daemon=True).start()
        return cancelled

    @contextlib.contextmanager
    def writes_held(self) -> Iterator[None]:
        """Until the block ends, or for a moment if the engine blocks it, as one with bounded memory may."""
        cancelled = self.hold_briefly()
        try:
            yield
        finally:
            cancelled.set()
            self.faults.mend()


def weights(seed: int, size: int = 300_001) -> dict[str, Any]:
    """A state in which no two blocks are alike, so that a misplaced one shows."""
    generator = torch.Generator().manual_seed(seed)
    return {
        "large": torch.rand(size, generator=generator),
        "small": torch.rand(7, 13, generator=generator),
        "plain": {"seed": seed, "history": [seed]},
    }


def assorted() -> dict[str, Any]:
    """Sizes on both sides of every alignment, and tensors that are no plain block of memory."""
    generator = torch.Generator().manual_seed(0)
    base = torch.rand(37, 41, generator=generator) * 100
    dtypes = (torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.bool, torch.complex64)
    sizes = (0, 1, 511, 4096, 4097, (1 << 20) + 3, (9 << 20) + 1)
    return {
        "dtypes": {str(dtype): base.to(dtype) for dtype in dtypes},
        "sizes": {n: torch.randint(256, (n,), dtype=torch.uint8, generator=generator) for n in sizes},
        "views": [base.t(), base[3:9, ::2], base[0].expand(3, 41), base[1, 1]],
        "tied": (base, base),
        "many": [torch.full((3,), float(n)) for n in range(200)],
        "plain": {"text": "né", "none": None, 3: (1.5, True)},
    }


def require(condition: object, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


def require_equal(found: Any, expected: Any, what: str) -> None:
    if isinstance(expected, torch.Tensor):
        same = isinstance(found, torch.Tensor) and found.dtype == expected.dtype
        require(same and torch.equal(found, expected), f"{what} is not what was saved")
    elif isinstance(expected, Mapping):
        require(set(found) == set(expected), f"{what} has other keys than were saved")
        for key in expected:
            require_equal(found[key], expected[key], f"{what}/{key}")
    elif isinstance(expected, list | tuple):
        require_equal(dict(enumerate(found)), dict(enumerate(expected)), what)
    else:
        require(found == expected, f"{what} is {found!r}, but {expected!r} was saved")


def failure_of(checkpointer: Checkpointer, step: int, state: Mapping[str, Any]) -> SaveFailed:
    try:
        checkpointer.save(step, state).wait()
    except SaveFailed as error:
        return error
    raise AssertionError("a save whose writes failed was reported as committed")
