"""FUSE mounts that cache and stall. Two of them on one backing folder are two clients of one file server.

They need a C compiler, libfuse3 with its headers, and the right to use /dev/fuse.
"""

import contextlib
import functools
import hashlib
import os
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from tests.engines.faults.disk import until

_SOURCE = Path(__file__).with_name("slowfs.c")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "zero-ckpt")


@functools.cache
def _program():
    path = CACHE / f"slowfs-{hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:16]}"
    if not path.exists():
        flags = subprocess.run(["pkg-config", "--cflags", "--libs", "fuse3"], capture_output=True, text=True)
        if flags.returncode:
            raise RuntimeError("These tests need libfuse3. On Debian: apt-get install fuse3 libfuse3-dev")
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        subprocess.run(["cc", "-O1", _SOURCE, "-o", partial, *flags.stdout.split()], check=True)
        partial.rename(path)
    return path


@dataclass(frozen=True)
class Mount:
    """It can be pickled, so a rank may disturb its own mount."""

    path: Path
    switches: Path

    @contextlib.contextmanager
    def disturbed(self, how="stall"):
        """In the block all calls wait ("stall"), writes wait ("stall-writes"), or calls fail ("stale").

        "stutter" is a second "stall", for another caller.
        """
        (self.switches / how).touch()
        try:
            yield
        finally:
            (self.switches / how).unlink(missing_ok=True)

    def hiccup(self, seconds, how="stall"):
        with self.disturbed(how):
            time.sleep(seconds)

    def mend(self):
        for switch in self.switches.iterdir():
            switch.unlink(missing_ok=True)


@contextlib.contextmanager
def mounted(backing, at, *, names=0, attributes=0, misses=0, latency=0, sync=0, rename_error=0, link_error=0):
    """Show the folder `backing` at `at`.

    `names`, `attributes` and `misses` are the seconds for which the kernel caches each. Every call takes
    `latency` seconds, and the sync of a safetensors file `sync` more. With `rename_error` or `link_error`,
    the mount lacks that call, and answers with this errno.
    """
    mount = Mount(Path(at), Path(f"{at}.switches"))
    for folder in (Path(backing), mount.path, mount.switches):
        folder.mkdir(parents=True, exist_ok=True)
    settings = {
        "BACKING": backing,
        "SWITCHES": mount.switches,
        "NAMES": names,
        "ATTRIBUTES": attributes,
        "MISSES": misses,
        "LATENCY": latency,
        "SYNC": sync,
        "RENAME_ERROR": rename_error,
        "LINK_ERROR": link_error,
    }
    environment = os.environ | {name: str(value) for name, value in settings.items()}
    # With auto_unmount, the mount goes with its daemon however that ends.
    with open(log := Path(f"{at}.log"), "w") as file:
        daemon = subprocess.Popen([_program(), "-f", "-o", "auto_unmount", at], env=environment, stderr=file)
    try:
        until(lambda: os.path.ismount(at) or daemon.poll() is not None)
        if daemon.poll() is not None:
            raise RuntimeError(f"These tests need the right to use /dev/fuse: {log.read_text()}")
        yield mount
    finally:
        mount.mend()
        subprocess.run(["fusermount3", "-uzq", at], check=False)
        daemon.kill()
        daemon.wait()
