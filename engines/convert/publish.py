"""Makes an export appear whole.

Files are written to a hidden folder on the same filesystem and synced. A new export is then one rename. In an
existing folder, whose other files must stay, the files are moved in one by one: the old index goes first and
the new one comes last, so that no reader ever finds a mix of two exports. An export to a URL is
written to a temporary folder, and uploaded in that same order.
"""

from __future__ import annotations

import errno
import functools
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from engines.catalog.liveness import Identity
from engines.convert.containers.shards import is_index
from engines.errors import ConfigError, StorageError
from engines.storage.location import Location

_SCRATCH = ".zero-ckpt-export-"
_UPLOAD_BLOCK = 16 << 20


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
    for name in _to_remove(old, new, owned):
        (out / name).unlink()
    for name in sorted(new, key=_is_entry):
        (out / name).parent.mkdir(exist_ok=True)
        (staged / name).replace(out / name)
    for folder in folders:
        _sync(out / folder)


@contextmanager
def uploading(folder: Location, name: str, owned: str | None) -> Iterator[Path]:
    """As `publishing`, into a folder at a URL. `name` is that of an export which is a single file."""
    try:
        with tempfile.TemporaryDirectory(prefix=_SCRATCH) as scratch:
            yield Path(scratch, name) if owned is None else Path(scratch)
            new = [path.relative_to(scratch) for path in Path(scratch).rglob("*") if path.is_file()]
            parents = {file.parent for file in new}
            old = [parent / file for parent in parents for file in _below(folder, parent).names()]
            for file in _to_remove(old, new, owned or ""):
                _below(folder, file.parent).delete(file.name)
            for file in sorted(new, key=_is_entry):
                _upload(Path(scratch, file), _below(folder, file.parent))
    except OSError as error:
        raise StorageError(f"The export to {folder.path()} failed: {error}.") from error


def _below(folder: Location, relative: Path) -> Location:
    return functools.reduce(lambda parent, name: parent.child(name), relative.parts, folder)


def _upload(path: Path, folder: Location) -> None:
    size = path.stat().st_size
    folder.make()
    writer = folder.create(path.name, size)
    try:
        with open(path, "rb") as file:
            while block := file.read(max(_UPLOAD_BLOCK, writer.alignment)):
                writer.write(file.tell() - len(block), memoryview(block))
        writer.finish(size)
    except BaseException:
        writer.discard()
        raise


def _to_remove(old: list[Path], new: list[Path], owned: str) -> list[Path]:
    """What must go before the new files come, in order."""
    stale = [
        name for name in old if re.fullmatch(owned, name.as_posix()) or (name in new and _is_entry(name))
    ]
    # One file of weights replaces another in a single step.
    if len(stale) <= 1 and set(stale) <= set(new):
        return []
    return [name for name in sorted(stale, key=_is_entry, reverse=True) if _is_entry(name) or name not in new]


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
