"""A slow store: an fsspec filesystem over a local folder that holds reads and writes to a rate."""

from __future__ import annotations

import os
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileOpener, LocalFileSystem

from engines.bench.harness.slow_disk import Link

_PROTOCOL = "zero-ckpt-throttled"


def throttled_url(folder: str) -> str:
    """For this process only. It takes the storage option `rate`, in bytes a second; 0 is no limit."""
    fsspec.register_implementation(_PROTOCOL, _Throttled, clobber=True)
    return f"{_PROTOCOL}://{folder}"


class _File(LocalFileOpener):  # type: ignore[misc]
    def read(self, *args: Any) -> bytes:
        data: bytes = super().read(*args)
        with self.fs.link_.carrying(len(data)):
            return data

    def write(self, data: bytes) -> int:
        with self.fs.link_.carrying(len(data)):
            return int(super().write(data))


class _Throttled(LocalFileSystem):  # type: ignore[misc]
    protocol = _PROTOCOL
    local_file = False

    def __init__(self, rate: int = 0, **options: Any) -> None:
        super().__init__(**options)
        self.link_ = Link(rate)

    @classmethod
    def _strip_protocol(cls, path: Any) -> str:
        return str(super()._strip_protocol(os.fspath(path).removeprefix(f"{_PROTOCOL}://")))

    def _open(self, path: str, mode: str = "rb", block_size: int | None = None, **options: Any) -> _File:
        return _File(self._strip_protocol(path), mode, fs=self, **options)
