"""A few of the soak's trials of replicas."""

import importlib
import random

import pytest
import torch.distributed as dist

from engines.testing import run_ranks
from tests.soak.storages import LocalDisk


def trials(kind, seeds, home):
    """In a process of its own, since the trials fork their ranks from it."""
    dist.destroy_process_group()
    return importlib.import_module(f"tests.soak.{kind}").trials(seeds, LocalDisk(home), random.Random(0))


@pytest.mark.parametrize(("first", "nodes"), [(0, 3), pytest.param(10, 4, marks=pytest.mark.slow)])
def test_a_kill_and_a_lost_tier_lose_no_replicated_step(tmp_path, first, nodes):
    assert run_ranks(trials, 1, "lost_nodes", [first, first + 1], tmp_path) == [[(f"{nodes} nodes",)] * 2]


def test_flipped_bits_in_replicas_give_no_wrong_load(tmp_path):
    (flipped,) = run_ranks(trials, 1, "flips", range(6), tmp_path)
    assert len(flipped) == 6
