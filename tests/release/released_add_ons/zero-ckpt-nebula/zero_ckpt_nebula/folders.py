"""Where a checkpoint directory's tier lies on this node."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import re
import stat
import tempfile
import time
from pathlib import Path

from engines.sdk import CheckpointConfig

_RAM_DISK = "/dev/shm"
_UNUSED_SECONDS = 60
# A secret key may hold a slash. A name with no password may be an Azure container's, and so stays.
_CREDENTIALS = re.compile(r"^[^/@:]*:(?!\d+/).*@|\?[^/]*=.*")


def tier_folder(local_path: str | None, config: CheckpointConfig) -> Path:
    """Each directory has a folder of its own, so that no job resumes from another's tier."""
    if local_path is None:
        root = _private_root()
    else:
        root = Path(local_path).expanduser().absolute()
        root.mkdir(parents=True, exist_ok=True)
    if not os.access(root, os.W_OK | os.X_OK):
        raise PermissionError(errno.EACCES, "The local tier cannot be written", str(root))
    identity = _identity(config)
    label = re.sub(r"[^\w-]+", "_", re.split("[/@]", identity)[-1], flags=re.ASCII)[:40]
    return root / f"{label}-{hashlib.sha256(os.fsencode(identity)).hexdigest()[:16]}"


def _identity(config: CheckpointConfig) -> str:
    """The same for every spelling of one directory. Credentials may change, so they are left out."""
    directory = str(config.directory).removeprefix("file://")
    if "://" not in directory:
        return os.path.realpath(os.path.expanduser(directory))
    scheme, _, rest = directory.partition("://")
    scheme, options = scheme.lower().replace("s3a", "s3"), config.storage_options
    client = options.get("client_kwargs") or {}
    endpoint = options.get("endpoint_url") or client.get("endpoint_url") or options.get("account_name")
    endpoint = endpoint or os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")
    return f"{endpoint} {scheme}://{_CREDENTIALS.sub('', rest).rstrip('/')}"


def _private_root() -> Path:
    parent = _RAM_DISK if os.path.isdir(_RAM_DISK) else tempfile.gettempdir()
    root = Path(parent, f"zero-ckpt-nebula-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    found = root.lstat()
    # Anyone may create names here, and whoever controls the folder chooses the weights that a job resumes.
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
        raise PermissionError(errno.EPERM, "Not a private folder; remove it or set local_path", str(root))
    for folder in root.iterdir():
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > _UNUSED_SECONDS:
                folder.rmdir()  # Succeeds only for a tier that was emptied at its job's end.
    return root
