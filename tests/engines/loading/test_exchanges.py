import numpy as np
import pytest
import torch
import torch.distributed as dist

import engines
from engines.ranks.transport import StoreTransport
from engines.testing import run_ranks


def state(value):
    return {
        "w": torch.full((64,), float(value)),
        "array": np.full(3, value),
        "own": engines.PerRank(value * (dist.get_rank() + 1)),
        "rng": engines.RngState(),
    }


def _count(directory, share_reads):
    with engines.Checkpointer(directory, share_reads=share_reads) as ckpt:
        ckpt.save(1, state(1))
        purposes, exchange = [], StoreTransport.exchange
        StoreTransport.exchange = lambda self, sent, *rest: (
            purposes.append(sent.purpose),
            exchange(self, sent, *rest),
        )[1]
        ckpt.save(2, state(2))
        saving = len(purposes)
        assert ckpt.resume(live := state(0)) == 2
    assert live["w"].tolist() == [2] * 64 and live["array"].tolist() == [2] * 3
    assert live["own"].value == 2 * (dist.get_rank() + 1)
    return saving, len(purposes) - saving


@pytest.mark.parametrize("share_reads", ["never", "always"])
def test_a_steady_save_takes_one_exchange_and_a_resume_six(tmp_path, share_reads):
    assert run_ranks(_count, 3, tmp_path, share_reads) == [(1, 6)] * 3
