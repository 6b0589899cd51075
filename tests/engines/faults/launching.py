"""Real interpreters, for what a forked rank cannot show."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[3]


@contextlib.contextmanager
def torchrun(job, home, *options):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *options]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["-m", "tests.engines.faults.under_torchrun", job, str(home)]
    # With the agent's store, gloo finds the keys of the attempt before a restart.
    env = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    agent = subprocess.Popen(command, cwd=REPOSITORY, env=env)
    try:
        yield agent
    finally:
        agent.terminate()
        agent.wait(60)


def reports(home, name):
    return [json.loads(file.read_text()) for file in sorted(home.glob(f"{name}-?"))]
