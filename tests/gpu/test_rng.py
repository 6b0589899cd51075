import pytest
import torch

import engines
from engines.testing.ranks import run_ranks

pytestmark = pytest.mark.gpu(devices=4)


def contexts():
    return [index for index in range(4) if torch._C._cuda_hasPrimaryContext(index)]


def draws(devices):
    return [torch.rand(2, device=f"cuda:{index}").tolist() for index in devices]


def job(directory, current, devices, saves):
    if current is not None:
        torch.cuda.set_device(current)
    for count, index in enumerate(devices, 1):
        draws([index] * (count if saves else 5))
    before = contexts()
    with engines.Checkpointer(directory) as checkpointer:
        state = {"rng": engines.RngState()}
        if saves:
            checkpointer.save(1, state)
        elif len(devices) == 1 and current is not None:
            with pytest.warns(engines.CheckpointWarning, match="generator of cuda:1"):
                checkpointer.resume(state)
        else:
            checkpointer.resume(state)
    assert contexts() == before
    return draws(devices)


def test_the_generators_of_all_gpus_in_use_follow_the_current_one(tmp_path):
    (expected,) = run_ranks(job, 1, tmp_path, 0, [0, 1], True)
    assert expected[0] != expected[1]
    assert run_ranks(job, 1, tmp_path, 2, [2, 3], False) == [expected]
    assert run_ranks(job, 1, tmp_path, 3, [3], False) == [expected[:1]]


def test_a_job_that_never_sets_its_device(tmp_path):
    expected = run_ranks(job, 1, tmp_path, None, [1], True)
    assert run_ranks(job, 1, tmp_path, None, [2], False) == expected


def test_a_checkpoint_with_the_current_generator_alone_loads(tmp_path, monkeypatch):
    state = {"rng": engines.RngState()}
    draws([0])
    with engines.Checkpointer(tmp_path) as checkpointer:
        with monkeypatch.context() as patch:
            patch.setattr("engines.state.rng._gpus_in_use", list)
            checkpointer.save(1, state)
        expected = draws([0])
        checkpointer.load(state)
    assert draws([0]) == expected
