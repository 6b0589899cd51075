"""Train on two ranks, kill the job, resume on three, and compare with a run that nobody interrupted."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

STEPS, KILL_AT, TOLERANCE = 24, 12, 1e-4


def train(directory: Path, ranks: int, kill_at: int | None = None) -> dict[int, float]:
    """Run the job under torchrun, and return its loss at each step."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    job = [str(Path(__file__).with_name("demo_job.py")), str(directory), str(STEPS)]
    # On the CPU, so that three ranks fit on any machine.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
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


with tempfile.TemporaryDirectory(prefix="zero-ckpt-demo-") as folder:
    print(f"1. Training {STEPS} steps on 2 ranks, uninterrupted.", flush=True)
    whole = train(Path(folder, "whole"), 2)
    print(f"2. Training again, with a checkpoint at every step, and SIGKILL at step {KILL_AT}.", flush=True)
    before = train(Path(folder, "killed"), 2, KILL_AT)
    print("3. Resuming on 3 ranks, with the same global batch.\n", flush=True)
    after = train(Path(folder, "killed"), 3)

print("step  uninterrupted  killed and resumed")
interrupted = before | after
for step, loss in interrupted.items():
    print(f"{step:4d}  {whole[step]:13.6f}  {loss:18.6f}  {3 if step in after else 2} ranks")
gap = max(abs(loss - whole[step]) for step, loss in interrupted.items())
if interrupted.keys() != whole.keys() or min(after) == 1 or gap > TOLERANCE:
    sys.exit(f"The runs do not agree: the largest difference is {gap:.1e}.")
print(f"\nResumed after step {min(after) - 1}. The losses agree: the largest difference is {gap:.1e}.\n")
