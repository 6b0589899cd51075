"""Makes an export appear whole.

Files are written to a hidden folder on the same filesystem and synced. A new export is then one rename. In an
existing folder, whose other files must stay, the files are moved in one by one: the old index goes first and
the new one comes last, so that no reader ever finds a mix of two exports.
"""

from __future__ import annotations

import errno
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from engines.catalog.liveness import Identity
from engines.convert.containers.shards import is_index
from engines.errors import ConfigError, StorageError

_SCRATCH = ".zero-ckpt-export-"


def scratch_beside(out: Path) -> Path:
    """An unused name on the filesystem of `out`, which may be a mount point."""
    return (out if out.is_dir() else out.parent) / f"{_SCRATCH}{uuid.uuid4().hex[:12]}"


@contextmanager
def claimed(scratch: Path) -> Iterator[None]:
    """Make a scratch folder, and remove it afterwards, along with those that killed exports left."""
    new_parents = [folder for folder in scratch.parents if not folder.exists()]
    scratch.mkdir(parents=True)
    try:
        (scratch / "owner").write_text(json.dumps(Identity.own()))
        for owner in scratch.parent.glob(f"{_SCRATCH}*/owner"):
            with suppress(OSError, ValueError, TypeError):
                if Identity(*json.loads(owner.read_text())).alive() is False:
                    shutil.rmtree(owner.parent)
        yield
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        with suppress(OSError):  # They are empty only after a failure.
            for folder in new_parents:
                folder.rmdir()


def check_kind(out: Path, *, folder: bool) -> None:
    if out.exists() and out.is_dir() != folder:
        kinds = ("a file", "a folder") if folder else ("a folder", "one file")
        raise ConfigError(f"{out} is {kinds[0]}, and this export is {kinds[1]}. Choose another path.")


@contextmanager
def publishing(out: Path, owned: str | None) -> Iterator[Path]:
    """Yield a path to write in the place of `out`.

    `owned` matches the relative paths that an export of this kind may have. None means a single file.
    """
    check_kind(out, folder=owned is not None)
    scratch = scratch_beside(out)
    try:
        with claimed(scratch):
            staged = scratch / "new"
            if owned is not None:
                staged.mkdir()
            yield staged
            for path in [*staged.rglob("*"), staged]:
                _sync(path)
            if not _renamed(staged, out):
                _merge(staged, out, owned or "")
            _sync(out.parent)
    except OSError as error:
        raise StorageError(f"The export to {out} failed: {error}.") from error


def _renamed(staged: Path, out: Path) -> bool:
    if out.is_dir():
        return False
    try:
        staged.rename(out)
    except OSError as error:
        # Someone has just made the folder, to save a tokenizer, say.
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def _merge(staged: Path, out: Path, owned: str) -> None:
    new = [path.relative_to(staged) for path in staged.rglob("*") if path.is_file()]
    folders = {name.parent for name in new}
    old = [path.relative_to(out) for pattern in ("*", "*/*") for path in out.glob(pattern) if path.is_file()]
    stale = [
        name for name in old if re.fullmatch(owned, name.as_posix()) or (name in new and _is_entry(name))
    ]
    # One file of weights replaces another in a single step.
    if len(stale) > 1 or not set(stale) <= set(new):
        for name in sorted(stale, key=_is_entry, reverse=True):
            if _is_entry(name) or name not in new:
                (out / name).unlink()
    for name in sorted(new, key=_is_entry):
        (out / name).parent.mkdir(exist_ok=True)
        (staged / name).replace(out / name)
    for folder in folders:
        _sync(out / folder)


def _is_entry(name: Path) -> bool:
    """Whether a reader starts from this file: an index, or weights that are not a numbered shard."""
    if is_index(name) or name.name == ".metadata":
        return True
    return name.suffix in (".safetensors", ".bin") and not re.search(r"-\d{5}|_group", name.name)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network filesystems cannot sync a folder.
        if not (error.errno in (errno.EINVAL, errno.ENOTSUP) and path.is_dir()):
            raise
    finally:
        os.close(descriptor)
