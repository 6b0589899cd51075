"""Jobs for torchrun: `-m tests.engines.faults.under_torchrun NAME HOME`. Each rank reports in a file."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import engines
from tests.engines.faults.disk import Disk
from tests.engines.faults.states import blank, make, rank, version_of, writer_of


def report(home, name, value):
    (new := home / f"new-{rank()}").write_text(json.dumps(value))
    new.rename(home / f"{name}-{rank()}")


def killed_and_restarted(home):
    """The writers are held until the restarted job is already inside `resume`."""
    first = not (home / f"writer-{rank()}").exists()
    with Disk(home) as disk, engines.Checkpointer(disk.root, writer="decoupled" if first else "fast") as ckpt:
        if first:
            ckpt.save(1, make(1)).wait()
            disk.hold()
            ckpt.save(2, make(2)).wait_staged()
            report(home, "writer", writer_of(ckpt))
            dist.barrier()
            os.killpg(0, signal.SIGKILL)
        signal.signal(signal.SIGALRM, lambda *_: disk.mend())
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        step = ckpt.resume(state := blank())
        ckpt.save(3, make(3))
        report(home, "resumed", [step, version_of(state)])


def preempted(home):
    """torchrun signals each rank's whole process group, and with it the data loader's workers."""
    with engines.Checkpointer(home / "run", writer="decoupled", save_on_signal=True) as ckpt:
        loader = torch.utils.data.DataLoader(range(1 << 30), num_workers=1, multiprocessing_context="fork")
        for step, batch in enumerate(loader, 1):
            dist.all_reduce(batch)
            if step == 3:
                report(home, "training", True)
            time.sleep(0.01)
            saving = ckpt.maybe_save(step, make(step))
            if ckpt.should_stop:
                saving.wait_staged(timeout=0)
                time.sleep(0.2)  # Had a worker died, torch would raise by now.
                break
    report(home, "stopped", step)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    globals()[sys.argv[1]](Path(sys.argv[2]))
    dist.destroy_process_group()
