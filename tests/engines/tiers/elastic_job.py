"""A training job for torchrun. With three ranks it stops at one step until a node has been cut off."""

import json
import os
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import engines

SIZE, CUT_AT, STEPS = 300_001, 5, 8


def update(weights, step):
    weights.mul_(1.01).add_(step)


def main(folder):
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    while world < 3 and not (folder / "cut").exists():
        time.sleep(1)  # The third host is late, and torchrun will start all again when it comes.
    start, stop = SIZE * rank // world, SIZE * (rank + 1) // world
    weights = torch.arange(float(SIZE))[start:stop].clone()
    state = {"weights": engines.Sharded((SIZE,), weights.dtype, [engines.Piece(weights, start=start)])}
    # The default tier, in each host's own /dev/shm.
    writer = {"type": "nebula", "replicas": 1, "persistent_time_interval": "1h"}
    with engines.Checkpointer(folder / "run", writer=writer, timeout=120) as ckpt:
        resumed = ckpt.resume(state)
        (folder / f"resumed-{socket.gethostname()}-of-{world}").write_text(json.dumps(resumed))
        for step in range(resumed + 1, STEPS + 1):
            cut = (folder / "cut").exists() and world == 3
            try:
                dist.all_reduce(torch.ones(1), async_op=True).wait(timedelta(seconds=2 if cut else 300))
            except RuntimeError:
                os._exit(1)  # As NCCL's watchdog ends a process whose collective has timed out.
            update(weights, step)
            handle = ckpt.save(step, state)
            if step == 1:
                assert handle.wait_persisted()
            if step == CUT_AT and handle.wait_replicated():
                (folder / f"replicated-{rank}").touch()
                while not (folder / "cut").exists():
                    time.sleep(0.02)
        assert handle.wait_replicated()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
