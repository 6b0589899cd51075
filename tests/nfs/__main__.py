"""Runs pytest on this folder in a User Mode Linux guest. Arguments go to pytest.

It needs Debian on x86-64, with apt's package lists, and no root. The guest's kernel and NFS tools are
unpacked into a cache, and nothing is installed.
"""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from tests.rigs.mount import CACHE

HERE = Path(__file__).parent.absolute()
_PACKAGES = """user-mode-linux nfs-kernel-server nfs-common rpcbind kmod libkmod2 libwrap0 libnfsidmap1
libevent-core-2.1-7 libdevmapper1.02.1 libkeyutils1 libtirpc3 libnsl2"""
_HUNG_SECONDS = 1200


def _tools():
    tools = CACHE / "nfs-guest"
    if not tools.exists():
        if not shutil.which("apt-get"):
            sys.exit("The NFS tests take their kernel and server from Debian's packages, and need apt-get.")
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as work:
            subprocess.run(["apt-get", "download", "-qq", *_PACKAGES.split()], cwd=work, check=True)
            root = Path(work, "root")
            for package in Path(work).glob("*.deb"):
                subprocess.run(["dpkg", "-x", package, root], check=True)
            (root / "kernel/lib").mkdir(parents=True)
            (root / "kernel/lib/modules").symlink_to("../../usr/lib/uml/modules")
            (root / "sbin/modprobe").unlink(missing_ok=True)  # It leads to the host's own /bin.
            (root / "sbin/modprobe").symlink_to("../bin/kmod")
            root.rename(tools)
    return tools


def main():
    tools = _tools()
    pytest = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", "-p", "pytest_timeout"]
    pytest += ["--color=no", "-m", "nfs", str(HERE), *sys.argv[1:]]
    with tempfile.TemporaryDirectory() as work:
        job = Path(work, "job")
        settings = "OMP_NUM_THREADS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONDONTWRITEBYTECODE=1"
        job.write_text(f"cd {shlex.quote(str(HERE.parents[1]))} && {settings} {shlex.join(pytest)}\n")
        command = [tools / "usr/bin/linux.uml", "mem=2000M", "root=/dev/root", "rootfstype=hostfs", "ro"]
        command += ["rootflags=/", f"uml_dir={work}", f"init={HERE / 'init'}", "con=null", "con0=null,fd:1"]
        command += ["quiet", f"TOOLS={tools}", f"JOB={job}"]
        # A session of its own, since the guest signals its whole process group as it powers off.
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        guest = subprocess.Popen(command, start_new_session=True, text=True, errors="replace", **streams)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        limit = threading.Timer(_HUNG_SECONDS, os.killpg, (guest.pid, signal.SIGKILL))
        limit.start()
        passed = False
        try:
            for line in guest.stdout:
                print(line, end="", flush=True)
                passed |= line.strip() == "guest status 0"
        except KeyboardInterrupt:
            os.killpg(guest.pid, signal.SIGKILL)
        finally:
            limit.cancel()
            guest.wait()
    return not passed


if __name__ == "__main__":
    sys.exit(main())
