"""Ranks and writers forked from this process, which has everything imported: a job costs milliseconds."""

import json
import os
import signal
import subprocess
import sys
import time
import traceback
import types

import torch.distributed as dist

from engines.builtin.decoupled import engine, writer

HUNG_SECONDS = 120


class Hung(Exception):
    pass


class Log:
    """Lines that survive SIGKILL, from all ranks, in order."""

    def __init__(self, path):
        self.path = path
        path.write_text("")

    def add(self, *entry):
        with open(self.path, "a") as file:
            file.write(json.dumps(entry) + "\n")

    def all(self, kind):
        lines = self.path.read_text().split("\n")[:-1]
        return [entry[1:] for entry in map(json.loads, lines) if entry[0] == kind]


def _fork_writer(command, **keys):
    def serve():
        descriptor = int(command[-2])
        os.closerange(3, descriptor)
        os.closerange(descriptor + 1, 4096)
        writer.main(descriptor, int(command[-1]))
        os._exit(0)

    # A real writer ignores SIGPIPE from its interpreter's start-up, which this one never goes through.
    return subprocess.Popen(command, preexec_fn=serve, restore_signals=False, **keys)


def run(function, world, log, grace=None, hung_seconds=HUNG_SECONDS):
    """Call `function` on each rank. As torchrun does, kill the rest `grace` seconds after one has died."""
    store, running = log.path.with_name("store"), set()
    store.unlink(missing_ok=True)
    sys.stdout.flush()
    for rank in range(world):
        if (pid := os.fork()) == 0:
            try:
                os.environ.update(RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
                engine.subprocess = types.SimpleNamespace(**vars(subprocess) | {"Popen": _fork_writer})
                if world > 1:
                    dist.init_process_group(
                        "gloo", store=dist.FileStore(str(store), -1), rank=rank, world_size=world
                    )
                function(rank)
            except BaseException:
                log.add("error", traceback.format_exc())
            finally:
                os._exit(0)
        running.add(pid)
    started, died = time.monotonic(), None
    while running:
        time.sleep(0.002 if time.monotonic() - started < 1 else 0.02)
        running -= {pid for pid in running if os.waitpid(pid, os.WNOHANG)[0]}
        now = time.monotonic()
        died = died or (now if len(running) < world else None)
        if (hung := now - started > hung_seconds) or (died and grace is not None and now - died > grace):
            for pid in running:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            if hung:
                raise Hung(f"{len(running)} ranks were still running")
            break
    for (error,) in log.all("error"):
        raise AssertionError(error)
