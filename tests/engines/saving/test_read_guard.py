"""An engine that commits from another process is held to having read the snapshot, too."""

import pickle
import subprocess
import sys

import pytest
import torch

import engines
from engines.sdk import Abandoned, Failure

WRITER = """
import pickle, sys
from engines.sdk import Failure
ticket = pickle.load(sys.stdin.buffer)
print(flush=True)
copies = pickle.load(sys.stdin.buffer)
try:
    with ticket.begin() as transaction:
        for spec, copy in zip(ticket.files, copies):
            transaction.create(spec).write(0, copy)
        outcome = transaction.commit()
except Exception as error:
    outcome = Failure.of(error, 0, "")
pickle.dump(outcome, sys.stdout.buffer)
"""


def write_elsewhere(snapshot, ticket, reads):
    with subprocess.Popen(
        [sys.executable, "-c", WRITER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as writer:
        writer.stdin.write(pickle.dumps(ticket))
        writer.stdin.flush()
        writer.stdout.readline()
        copies = [bytearray(file.size) for file in snapshot.files]
        for file, copy in zip(snapshot.files, copies, strict=True):
            file.read_into(0, memoryview(copy)[: None if reads else file.size // 2])
        writer.stdin.write(pickle.dumps(copies))
        writer.stdin.flush()
        outcome = pickle.load(writer.stdout)
    if isinstance(outcome, Failure):
        raise Abandoned(outcome)
    return outcome


def test_another_process_commits_only_what_was_read_whole(tmp_path):
    with engines.Checkpointer(tmp_path, keep_last=1) as ckpt:
        engine = ckpt._saver.choice.engine
        engine.write = lambda snapshot, ticket: write_elsewhere(snapshot, ticket, reads=True)
        ckpt.save(1, {"w": torch.ones(4096)})
        engine.write = lambda snapshot, ticket: write_elsewhere(snapshot, ticket, reads=False)
        with pytest.raises(engines.SaveFailed, match="without having read the whole snapshot"):
            ckpt.save(2, {"w": torch.full((4096,), 2.0)})
        assert ckpt.resume(state := {"w": torch.zeros(4096)}) == 1
    assert torch.equal(state["w"], torch.ones(4096))
