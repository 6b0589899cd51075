"""Sequence numbers for saves that only a tier has.

A job on other nodes cannot see those saves. If it used their numbers again, a later job back on the first
nodes would take them for the newest. So a job with a tier reserves a range in the directory, and each job
numbers its saves from above every reservation.
"""

from __future__ import annotations

import re

from engines.storage.location import Location

_PREFIX = ".zero-ckpt-reserved-"
_NAME = re.compile(re.escape(_PREFIX) + r"([0-9]{1,17})")
_SPAN = 100_000_000


def reserved(directory: Location) -> int:
    """The highest number that an earlier job may have used, or 0."""
    return max(_found(directory), default=0)


def reserve(directory: Location, used: int) -> None:
    """For the directory's owner: reserve the numbers that follow `used`."""
    earlier, last = _found(directory), (used // _SPAN + 1) * _SPAN
    directory.write(f"{_PREFIX}{last}", b"", durable=True)
    directory.sync()
    directory.delete(*(f"{_PREFIX}{number}" for number in earlier if number < last))


def release(directory: Location, sequence: int) -> None:
    """Give up the range that holds `sequence`, once the job's last save is in the directory itself."""
    directory.delete(f"{_PREFIX}{(sequence // _SPAN + 1) * _SPAN}")


def _found(directory: Location) -> list[int]:
    return [int(match[1]) for name in directory.names() if (match := _NAME.fullmatch(name))]
