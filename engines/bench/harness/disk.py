"""Durable writes, cold reads and a clean slate, alike for every contender."""

from __future__ import annotations

import os
import shutil

import torch.distributed as dist


def fsync(*paths: str) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def evict(folder: str) -> None:
    """Drop a folder's files from the page cache."""
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                descriptor = os.open(os.path.join(parent, name), os.O_RDONLY)
            except FileNotFoundError:  # A heartbeat that was being replaced.
                continue
            try:
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            finally:
                os.close(descriptor)


def remove(folder: str) -> None:
    """With an fsync, so that the next contender does not pay for freeing the blocks."""
    if dist.get_rank() == 0 and os.path.isdir(folder):
        shutil.rmtree(folder)
        fsync(os.path.dirname(folder))
