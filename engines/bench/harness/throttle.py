"""A slow store: an fsspec filesystem over a local folder that holds reads and writes to a rate."""

from __future__ import annotations

import os
import threading
import time
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileOpener, LocalFileSystem

_PROTOCOL = "zero-ckpt-throttled"
# A sleep overshoots. The link may make up for this much, or it would be slower than it claims.
_CREDIT_SECONDS = 0.01


def throttled_url(folder: str) -> str:
    """For this process only. It takes the storage option `rate`, in bytes a second; 0 is no limit."""
    fsspec.register_implementation(_PROTOCOL, _Throttled, clobber=True)
    return f"{_PROTOCOL}://{folder}"


class _Link:
    def __init__(self, rate: int) -> None:
        self._rate, self._free_at, self._lock = rate, 0.0, threading.Lock()

    def carry(self, count: int) -> None:
        if self._rate:
            with self._lock:
                now = time.monotonic()
                self._free_at = max(self._free_at, now - _CREDIT_SECONDS) + count / self._rate
                pause = self._free_at - now
            time.sleep(max(0.0, pause))


class _File(LocalFileOpener):  # type: ignore[misc]
    def read(self, *args: Any) -> bytes:
        data: bytes = super().read(*args)
        self.fs.link_.carry(len(data))
        return data

    def write(self, data: bytes) -> int:
        self.fs.link_.carry(len(data))
        return int(super().write(data))


class _Throttled(LocalFileSystem):  # type: ignore[misc]
    protocol = _PROTOCOL
    local_file = False

    def __init__(self, rate: int = 0, **options: Any) -> None:
        super().__init__(**options)
        self.link_ = _Link(rate)

    @classmethod
    def _strip_protocol(cls, path: Any) -> str:
        return str(super()._strip_protocol(os.fspath(path).removeprefix(f"{_PROTOCOL}://")))

    def _open(self, path: str, mode: str = "rb", block_size: int | None = None, **options: Any) -> _File:
        return _File(self._strip_protocol(path), mode, fs=self, **options)
