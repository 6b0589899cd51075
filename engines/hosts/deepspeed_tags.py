"""Making a DeepSpeed tag, which is many files from many ranks, appear whole or not at all.

1. The ranks save their files, each as a checkpoint folder, into a hidden staging folder.
2. Once all those saves are in flight, rank 0 lists them in the staging folder's plan.
3. When all have committed, they are moved to the tag's folder, and `latest` is written.

Step 3 needs only the files, and may be repeated. So the next job finishes it for one that was killed.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, field_validator

from engines.errors import SaveFailed
from engines.format import documents
from engines.loading.recovery import settled
from engines.storage.resolve import resolve

_PREFIX = ".zero-ckpt-saving-"
_PLAN = "plan.json"
HALF_MOVED = f"{_PREFIX}*/moving"
"""Matches while a tag may hold files of two saves."""


class _Plan(BaseModel):
    latest: str | None
    files: list[str]
    """Relative to the save directory. In the staging folder each goes by its base name."""

    @field_validator("files")
    @classmethod
    def _stay_inside(cls, files: list[str]) -> list[str]:
        if any(
            os.path.isabs(file) or ".." in Path(file).parts or len(Path(file).parts) < 2 for file in files
        ):
            raise ValueError("a file must lie in a tag's folder")
        return files


def new_staging(directory: str, name: str) -> Path:
    return Path(os.path.abspath(directory), _PREFIX + name)


def write_plan(staging: Path, files: list[str], latest: str | None) -> None:
    folder = resolve(staging)
    folder.make()
    folder.write(_PLAN, json.dumps({"latest": latest, "files": files}).encode(), durable=True)
    folder.sync()


def publish(staging: Path, timeout: float) -> None:
    """Step 3, after waiting for the writers. `SaveFailed` if one of them did not commit."""
    with contextlib.ExitStack() as stack:
        try:
            data = stack.enter_context(_locked(staging / _PLAN))
        except FileNotFoundError:  # A job that reads the directory has done it.
            return
        plan = documents.parse(data, TypeAdapter(_Plan), str(staging / _PLAN))
        directory, moving = staging.parent, staging / "moving"
        if not moving.exists():
            for file in plan.files:
                entry = settled(resolve(staging / Path(file).name), timeout)
                if entry is None or entry.summary is None:
                    raise SaveFailed(
                        f"{directory / file} was not saved: its rank failed or died, or does not share "
                        f"{directory} with rank 0. Earlier checkpoints and `latest` are unchanged."
                    )
            resolve(moving).make()
        for file in plan.files:
            source, target = staging / Path(file).name, directory / file
            if source.exists():
                if not target.parent.resolve().is_relative_to(directory.resolve()):
                    raise SaveFailed(f"{target.parent} is a link that leads out of {directory}.")
                resolve(target.parent).make()
                if os.path.lexists(target):
                    target.rename(moving / target.name)
                source.rename(target)
        for folder in {(directory / file).parent for file in plan.files}:
            resolve(folder).sync()
        if plan.latest is not None:
            resolve(directory).write("latest", plan.latest.encode(), durable=True)
            resolve(directory).sync()
        (staging / _PLAN).unlink()
        resolve(staging).sync()
    shutil.rmtree(staging, ignore_errors=True)


def recover(directory: str, timeout: float, *, clear: bool) -> None:
    """Publish what a killed job had saved. With `clear`, also remove what can never be finished."""
    for staging in sorted(Path(os.path.abspath(directory)).glob(f"{_PREFIX}*")):
        if staging.is_symlink():
            continue
        with contextlib.suppress(SaveFailed):
            publish(staging, timeout)
        if clear and staging.exists():
            # Writers that outlived their job would bring the folder back.
            for name in resolve(staging).names():
                settled(resolve(staging / name), timeout)
            shutil.rmtree(staging, ignore_errors=True)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[bytes]:
    """An evaluation job that loads from the directory may try to publish at the same time as the trainer."""
    with open(path, "r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                raise
        try:
            # By name, so that a plan which the lock's last holder has removed is not carried out again.
            yield file.read(min(os.stat(path).st_size, documents.MAX_BYTES + 1))
        finally:
            # Closing is not enough, since a data loader's forked workers may share the descriptor.
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)
