"""Training under ZeRO on the device gives unwrapped PyTorch's results."""

from tests.gpu.support import run_on_gpus, up_to
from tests.zero_core.reference import STAGES, Stack, compare, mse, sgd


def _on_cuda():
    def loss(model, step, rank, micro):
        return mse(lambda x: model(x).cpu(), step, rank)

    for stage in STAGES:
        for options in ({}, {"cpu_offload": True}, {"overlap_allgather": True}):
            model = compare(Stack, sgd, loss=loss, stage=stage, max_norm=0.5, tolerance=1e-4, **options)[0]
            assert next(model.parameters()).is_cuda
        for options in ({"precision": "bf16", "cpu_offload": True}, {"fp8_communication": True}):
            compare(Stack, sgd, loss=loss, stage=stage, tolerance=0.03, **options)


def test_on_cuda():
    run_on_gpus(_on_cuda, up_to(2))
