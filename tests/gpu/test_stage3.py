"""Stage 3 under NCCL: the check of the order, copies of weights on the CPU, and one GPU for each rank."""

import os

import pytest
import torch
import torch.distributed as dist

from engines.testing.ranks import run_ranks
from tests.gpu.counts import counting
from tests.gpu.support import many_tensors, own_stream, run_on_gpus
from tests.zero_core.reference import (
    assert_close,
    build,
    case,
    compare,
    mse,
    plain,
    plugin,
    reference_steps,
    sgd,
    wrap,
    zero_steps,
)
from tests.zero_core.test_order import Routed, see_true_weights_after_a_wrong_turn, take_wrong_turns
from zero_core import ZeroError, ZeroPlugin


def _count():
    for options in ({"precision": "bf16"}, {"precision": "fp16", "cpu_offload": True, "max_norm": 1.0}):
        zero, model, optimizer = wrap(many_tensors, stage=3, **options)
        assert len(list(model.parameters())) == 148
        for step in range(3):
            with counting() as counts:
                optimizer.backward(model(torch.ones(4, 32, device=zero.device)).float().pow(2).mean())
                optimizer.step()
                optimizer.zero_grad()
            assert not step or counts.blocking_host_collectives == 3, (options, step, counts)


@pytest.mark.simulation
def test_a_step_blocks_in_three_host_collectives():
    run_on_gpus(_count, 2)


def _wrong_turns():
    take_wrong_turns()
    see_true_weights_after_a_wrong_turn()


def test_a_wrong_order_is_an_error_and_no_hang():
    run_on_gpus(_wrong_turns, 2)


def _looped(model, step, rank, micro):
    return mse(lambda x: model(x, route=(0, 1, 0)).cpu(), step, rank, micro)


def _loops():
    for reshard in (True, False):
        compare(Routed, sgd, loss=_looped, stage=3, wrap=["blocks.*"], reshard_after_forward=reshard)


def test_a_block_that_runs_twice_is_gathered_after_its_shards_are_written():
    run_on_gpus(_loops, 2)


def _streams():
    _, model, optimizer = wrap(Routed, sgd, stage=3, wrap=["blocks.*"])
    reference, reference_optimizer = plain(Routed, sgd)
    with torch.inference_mode():
        torch.testing.assert_close(_looped(model, 0, None, 0), _looped(reference, 0, None, 0))
    with own_stream():
        zero_steps(model, optimizer, range(2), _looped, lambda step: 2, no_sync=True)
    reference_steps(reference, reference_optimizer, range(2), _looped, lambda step: 2)
    assert_close(model, reference, 1e-4)


def test_a_first_evaluation_and_then_training_on_another_stream():
    run_on_gpus(_streams, 2)


def _edited(copy):
    copy.add_(torch.arange(7.0))
    copy[2] = 5
    return copy


def _cpu_copies():
    model, _ = plugin(stage=3).configure(build())
    weight, whole = model.module[0].weight, build()[0].weight
    reads = [
        lambda copy: torch.zeros(13, 7).lerp_(copy, 0.1),
        lambda copy: copy.norm(),
        lambda copy: torch.tensor(copy.tolist()),
        lambda copy: torch.from_numpy(copy.numpy()),
        # DTensor itself communicates for these.
        lambda copy: torch.zeros(7) + copy[3],
        lambda copy: torch.zeros(13, 7) + copy.softmax(0),
        lambda copy: torch.zeros(7) + copy.sum(0).tanh(),
        lambda copy: torch.zeros(13, 7) + _edited(copy),
    ]
    with torch.no_grad():
        for number, read in enumerate(reads):
            with case(number):
                torch.testing.assert_close(read(weight.cpu()), read(whole.clone()))
        torch.testing.assert_close(weight.cpu().full_tensor(), whole)
    torch.testing.assert_close(model.full_state_dict()["0.weight"], whole)


def test_a_copy_of_a_weight_on_the_cpu_can_be_used():
    run_on_gpus(_cpu_copies, 2)


def _open(visible):
    """In a group that the user made, with each rank on the first GPU that it is shown."""
    os.environ["CUDA_VISIBLE_DEVICES"] = visible[dist.get_rank()]
    os.environ.pop("LOCAL_RANK", None)
    torch.cuda.set_device(0)
    with ZeroPlugin(stage=2) as zero:
        return zero.device.type


def _placements():
    with pytest.raises(ZeroError, match=r"ranks 0 and 1 are on the same GPU.* 2 ranks on 1 of its GPUs"):
        _open(["0,1", "0"])
    assert _open(["0", "1"]) == "cuda"


@pytest.mark.simulation
def test_each_rank_needs_a_gpu_of_its_own():
    run_on_gpus(_placements, 2)


def test_gloo_ranks_may_share_a_gpu():
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    assert run_ranks(_open, 2, [first, first]) == ["cpu", "cpu"]
