"""Train on two ranks, kill the job, resume on three, and compare with a run that nobody interrupted.

It runs on GPUs if there is one for each rank, and on the CPU otherwise.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import engines

STEPS, KILL_AT, TOLERANCE = 24, 12, 1e-4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--ranks",
    nargs=2,
    type=int,
    choices=[1, 2, 3, 4, 6, 8],  # These divide the job's batch.
    default=[2, 3],
    metavar=("BEFORE", "AFTER"),
    help="the ranks before and after the kill; if they are equal, the two runs must agree bit for bit",
)
first, second = parser.parse_args().ranks
on_gpus = torch.cuda.device_count() >= max(first, second)


def train(directory: Path, ranks: int, kill_at: int | None = None) -> dict[int, float]:
    """Run the job under torchrun, and return its loss at each step."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    job = [str(Path(__file__).with_name("demo_job.py")), str(directory), str(STEPS)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | ({} if on_gpus else {"CUDA_VISIBLE_DEVICES": ""})
    losses, pids = {}, []
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            [*launcher, "--nproc-per-node", str(ranks), *job],
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            env=environment,
        ) as process,
    ):
        for line in process.stdout:
            match line.split():
                case ["pid", pid]:
                    pids.append(int(pid))
                case ["loss", step, loss]:
                    losses[int(step)] = float(loss)
            if kill_at in losses:
                for pid in (process.pid, *pids):
                    os.kill(pid, signal.SIGKILL)
                return losses
        if process.wait():
            errors.seek(0)
            sys.exit(f"The job failed:\n{errors.read()}")
    return losses


def final_state(directory: Path) -> object:
    state = engines.load(directory / f"step-{STEPS:08d}")
    return state["model"], state["optimizer"]["state"]


def named(count: int) -> str:
    return f"{count} {'GPU' if on_gpus else 'CPU'} rank{'s' if count > 1 else ''}"


with tempfile.TemporaryDirectory(prefix="zero-ckpt-demo-") as folder:
    print(f"1. Training {STEPS} steps on {named(first)}, uninterrupted.", flush=True)
    whole = train(Path(folder, "whole"), first)
    print(f"2. Training again, with a checkpoint at every step, and SIGKILL at step {KILL_AT}.", flush=True)
    before = train(Path(folder, "killed"), first, KILL_AT)
    print(f"3. Resuming on {named(second)}, with the same global batch.\n", flush=True)
    after = train(Path(folder, "killed"), second)
    ends = [final_state(Path(folder, name)) for name in ("whole", "killed")]

print("step  uninterrupted  killed and resumed")
interrupted = before | after
for step, loss in interrupted.items():
    print(f"{step:4d}  {whole[step]:13.6f}  {loss:18.6f}  {named(second if step in after else first)}")
gap = max(abs(loss - whole[step]) for step, loss in interrupted.items())
# Another number of ranks adds the gradients in another order.
if interrupted.keys() != whole.keys() or min(after) == 1 or gap > (0 if first == second else TOLERANCE):
    sys.exit(f"The runs do not agree: the largest difference is {gap:.1e}.")
print(f"\nResumed after step {min(after) - 1}. The losses agree: the largest difference is {gap:.1e}.")
if first == second:
    torch.testing.assert_close(*ends, atol=0, rtol=0)
    print("The final weights and optimizer state are equal, bit for bit.")
print()
