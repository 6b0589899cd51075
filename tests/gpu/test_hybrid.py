"""Tensor and pipeline parallelism under NCCL give unwrapped PyTorch's results, and resume exactly."""

import pytest

pytest.importorskip("transformers")

import torch

from tests.gpu.support import case, own_stream, run_on_gpus
from tests.zero_core.hybrid.llama import adamw, llama, train, train_plain, wrap
from tests.zero_core.reference import assert_close, assert_equal

# What the sizes leave of the world is sharding.
LAYOUTS = {
    "two ranks": (2, [{"stage": 1, "tp_size": 2}, {"stage": 1, "pp_size": 2, "cpu_offload": True}]),
    "tensor and shards": (4, [{"stage": 2, "tp_size": 2, "cpu_offload": True}, {"stage": 3, "tp_size": 2}]),
    "pipeline and data": (
        4,
        [
            {"stage": 2, "pp_size": 2, "overlap_allgather": True},
            {"stage": 0, "extra_dp_size": 2, "pp_size": 2},
        ],
    ),
    "replicas, and both axes": (
        4,
        [{"stage": 3, "extra_dp_size": 2}, {"stage": 1, "tp_size": 2, "pp_size": 2}],
    ),
}
PRECISIONS = [{"precision": "bf16"}, {"precision": "fp16", "initial_scale": 256.0}]


def _matches_plain_pytorch(layout):
    reference = llama()
    norms = train_plain(reference, adamw(reference), range(2))
    zero, model, optimizer = wrap(**layout)
    with zero:
        assert zero.device.type == "cuda"
        torch.testing.assert_close(train(zero, optimizer, range(2)), norms, rtol=1e-3, atol=0)
        assert_close(model, reference, 2e-4)


def _resumes_exactly(layout, folder):
    def run(seed):
        def noisy(rank):
            return llama(seed + rank, attention_dropout=0.2, attn_implementation="eager")

        zero, model, optimizer = wrap(noisy, **layout, checkpoint={"directory": folder, "writer": "pinned"})
        with zero:
            if not zero.resume():
                train(zero, optimizer, [0])
                zero.save(1)
            train(zero, optimizer, [2])
            return model.full_state_dict(), optimizer.state_dict()["state"]

    assert_equal(run(0), run(9))


def _layouts(layouts, folder):
    for number, layout in enumerate(layouts):
        with case(layout):
            _matches_plain_pytorch(layout)
        with case(layout, precision := PRECISIONS[number % 2]), own_stream():
            _resumes_exactly(layout | precision, folder / str(number))


@pytest.mark.parametrize(("ranks", "layouts"), LAYOUTS.values(), ids=LAYOUTS)
def test_layouts_match_plain_pytorch_and_resume_exactly(tmp_path, ranks, layouts):
    run_on_gpus(_layouts, ranks, layouts, tmp_path)
