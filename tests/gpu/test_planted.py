"""With a wait taken out of the product's own paths, the simulation notices. So passing means something."""

from unittest import mock

import pytest
import torch

import engines
from tests.gpu.races import watching
from tests.gpu.support import INSTALLED, own_stream, run_on_gpus, writer
from tests.gpu.test_zero import loss
from tests.zero_core.reference import Stack, sgd, wrap, zero_steps

pytestmark = pytest.mark.simulation


def streams_never_wait():
    return mock.patch.multiple(torch.cuda.Stream, wait_event=mock.DEFAULT, wait_stream=mock.DEFAULT)


def assert_reported(races, *words):
    assert any(all(word in race for word in words) for race in races), races


@pytest.mark.parametrize("name", INSTALLED)
def test_a_save_that_does_not_wait_for_the_callers_stream(tmp_path, name):
    with own_stream(), engines.Checkpointer(tmp_path / "run", writer=writer(name, tmp_path)) as checkpointer:
        # Integers, since the samples that are taken of floats would be the first to race.
        checkpointer.save(1, state := {"w": torch.zeros(1000, dtype=torch.int32, device="cuda")}).wait()
        state["w"] += 1
        with watching() as races, streams_never_wait():
            checkpointer.save(2, state).wait()
    assert_reported(races, "D2H", "reads", "what aten::add")


def test_a_load_that_does_not_wait_for_the_callers_stream(tmp_path):
    with own_stream(), engines.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state := {"w": torch.zeros(1000, device="cuda")})
        state["w"] += 1
        with watching() as races, streams_never_wait():
            checkpointer.load(state)
    assert_reported(races, "H2D", "writes", "what aten::add")


def test_a_save_that_does_not_wait_for_its_copies_stores_wrong_values(tmp_path):
    ones = torch.ones(1000, device="cuda")
    with engines.Checkpointer(tmp_path, writer="pinned") as checkpointer:
        checkpointer.save(1, {"w": ones * 0}).wait()
        with mock.patch.object(torch.cuda.Event, "synchronize"):
            path = checkpointer.save(2, {"w": ones}).path
            checkpointer.wait()
    assert not engines.load(path)["w"].any()


def _steps_without_waits(settings):
    reported = []
    for options in settings:
        _, model, optimizer = wrap(Stack, sgd, **options)
        with watching() as races, streams_never_wait():
            zero_steps(model, optimizer, range(2), loss)
        torch.cuda.synchronize()
        reported.append(races)
    return reported


def test_training_that_does_not_wait_for_its_collectives():
    settings = [{"stage": 2}, {"stage": 1, "overlap_allgather": True}, {"stage": 3}]
    overlapped, gathered, fully_sharded = run_on_gpus(_steps_without_waits, 2, settings)[0]
    assert_reported(overlapped, "nccl reduce_scatter")
    assert_reported(gathered, "nccl all_gather")
    assert_reported(fully_sharded, "nccl all_gather")
