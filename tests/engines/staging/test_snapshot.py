import pytest
import torch

import engines
from engines.builtin.fast import FastEngine


def test_an_engine_that_reads_nothing_cannot_commit(tmp_path, monkeypatch):
    def write(self, snapshot, ticket):
        with ticket.begin() as transaction:
            for file in snapshot.files:
                transaction.create(file.spec, direct=False).write(0, memoryview(bytearray(file.size)))
            return transaction.commit()

    with engines.Checkpointer(tmp_path, keep_last=1) as ckpt:
        ckpt.save(1, {"w": torch.ones(3)})
        monkeypatch.setattr(FastEngine, "write", write)
        with pytest.raises(engines.SaveFailed, match="without having read"):
            ckpt.save(2, {"w": torch.ones(3)})
        assert ckpt.steps() == [1]
