import pytest
import torch

from engines.bench.harness.states import Workload, gpt2_weights, gpt2_with_adam
from engines.testing import run_ranks

pytest.importorskip("zstandard")


def shares_after_many_rounds():
    from tests.engines.bench.real_values import compressed_shares

    shares = []
    for shapes, dtype in ((gpt2_with_adam, torch.float32), (gpt2_weights, torch.bfloat16)):
        work = Workload(shapes(20_000_000), "cpu", dtype)
        for _ in range(7):
            work.advance()
        assert work.nbytes == pytest.approx(20e6, rel=0.05)
        assert all(tensor.isfinite().all() for tensor in work.saved.shares.values())
        shares += compressed_shares(work.saved.shares.values())
    return shares


def test_the_state_compresses_as_the_real_one_does():
    # What real_values.py printed for the real state, which has 6 blocks where this one has 12.
    real = [0.843, 0.927, 0.674, 0.785]
    assert run_ranks(shares_after_many_rounds, 1)[0] == pytest.approx(real, abs=0.015)
