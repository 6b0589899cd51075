"""dill keeps modules alive, so the exit empties them before the objects that use them are finalized."""

import subprocess
import sys

import pytest

from tests.engines.faults.launching import REPOSITORY

SCRIPT = """
import sys
import dill, torch, engines
from zero_core import ZeroPlugin

folder, kept = sys.argv[1], []
model = torch.nn.Linear(4, 4)
state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
for writer in ("torch", "fast", "pinned", "decoupled"):
    kept.append(engines.Checkpointer(f"{folder}/{writer}", writer=writer))
    kept[-1].save(1, state)
    kept[-1].resume(state)
kept.append(engines.open_checkpoint(f"{folder}/fast/step-00000001"))
kept[-1].verify()
try:
    engines.save({"odd": object()}, f"{folder}/refused")
except engines.SaveFailed as error:
    kept.append(error)
for stage in (2, 3):
    checkpoint = {"directory": f"{folder}/{stage}"}
    kept.append(zero := ZeroPlugin(stage=stage, cpu_offload=True, checkpoint=checkpoint))
    model, optimizer = zero.configure(net := torch.nn.Linear(4, 4), torch.optim.AdamW(net.parameters()))
    kept.append(batches := iter(zero.prepare_dataloader(torch.ones(8, 4), batch_size=2)))
    model(next(batches)).sum().backward()
    optimizer.step()
    zero.save(1)
"""


@pytest.mark.slow
def test_a_script_that_closes_nothing_ends_without_a_word(tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
