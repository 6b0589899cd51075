"""On the device, ZeRO trains as unwrapped PyTorch does, and resumes as if it had not been interrupted."""

import pytest
from torch import nn

from engines.testing.ranks import run_ranks
from tests.gpu.support import INSTALLED, case, keep_busy, own_stream, run_on_gpus, up_to, writer
from tests.zero_core.reference import STAGES, Stack, assert_equal, compare, mse, sgd, wrap, zero_steps

FP16 = {"precision": "fp16", "initial_scale": 256.0, "growth_interval": 3}
EXACT = [
    {},
    {"cpu_offload": True},
    {"overlap_allgather": True},
    {"overlap_communication": False},
    {"cpu_offload": True, "overlap_allgather": True, "micros": lambda step: 2},
    {"micros": lambda step: 2, "no_sync": True},
]
ROUNDED = [
    {"precision": "bf16"},
    {"precision": "bf16", "cpu_offload": True},
    {"precision": "bf16", "master_weights": False},
    {**FP16, "overlap_allgather": True},
    {**FP16, "cpu_offload": True},
    {"communication_dtype": "bf16"},
    {"fp8_communication": True},
]


def loss(model, step, rank, micro):
    return mse(lambda x: model(x).cpu(), step, rank, micro)


def _training():
    for stage in STAGES:
        for options in EXACT:
            with case(stage, options), own_stream():
                model, *_ = compare(
                    Stack, sgd, loss=loss, stage=stage, max_norm=0.5, tolerance=1e-4, **options
                )
                assert next(model.parameters()).is_cuda
        for options in ROUNDED:
            with case(stage, options):
                compare(Stack, sgd, loss=loss, stage=stage, tolerance=0.03, **options)


def test_training_matches_plain_pytorch():
    run_on_gpus(_training, up_to(2))


def _noisy():
    """Dropout draws from the device's generator, so a resumed run agrees only if that was restored."""
    return nn.Sequential(nn.Dropout(0.2), Stack(depth=2))


def _whole(model, optimizer):
    return model.full_state_dict(), optimizer.state_dict()["state"]


def resume_is_exact(checkpoint, **options):
    """The run goes on at once after each save, so that deferred copies overlap the next step."""
    zero, model, optimizer = wrap(_noisy, checkpoint=checkpoint, max_norm=1.0, **options)
    with zero:
        for step in range(2):
            keep_busy()
            zero_steps(model, optimizer, [step], loss)
            zero.save(step + 1)
        zero_steps(model, optimizer, range(2, 4), loss)
        uninterrupted = _whole(model, optimizer)
    zero, model, optimizer = wrap(_noisy, seed=9, checkpoint=checkpoint, max_norm=1.0, **options)
    with zero:
        assert zero.resume() == 2
        zero_steps(model, optimizer, range(2, 4), loss)
        assert_equal(_whole(model, optimizer), uninterrupted)


def _resuming(folder, stage):
    variants = [
        {"overlap_allgather": True},
        {"cpu_offload": True},
        {"precision": "bf16", "overlap_allgather": True},
        {"precision": "bf16", "cpu_offload": True},
        FP16,
        {**FP16, "cpu_offload": True, "overlap_allgather": True},
    ]
    for number, options in enumerate(variants):
        # Each stage meets every engine, and each variant meets another engine at each stage.
        name, place = INSTALLED[(stage + number) % len(INSTALLED)], folder / str(number)
        with case(stage, options, name), own_stream():
            resume_is_exact(
                {"directory": place / "run", "writer": writer(name, place)}, stage=stage, **options
            )


@pytest.mark.parametrize(("ranks", "stage"), [(1, 2), (1, 3), *((2, stage) for stage in STAGES)])
def test_a_resumed_run_is_bit_equal(tmp_path, ranks, stage):
    run_on_gpus(_resuming, ranks, tmp_path, stage)


def _save(folder):
    zero, model, optimizer = wrap(Stack, stage=3, precision="bf16", checkpoint={"directory": folder})
    with zero:
        zero_steps(model, optimizer, range(2), loss)
        zero.save(2)
        return _whole(model, optimizer)


def _load(folder):
    zero, model, optimizer = wrap(Stack, seed=9, stage=1, precision="bf16", checkpoint={"directory": folder})
    with zero:
        assert zero.resume() == 2
        return _whole(model, optimizer)


def test_a_checkpoint_moves_between_gpus_and_cpus(tmp_path):
    saved = run_on_gpus(_save, up_to(2), tmp_path / "gpu")[0]
    assert_equal(run_ranks(_load, 1, tmp_path / "gpu")[0], saved)
    saved = run_ranks(_save, 2, tmp_path / "cpu")[0]
    assert_equal(run_on_gpus(_load, 1, tmp_path / "cpu")[0], saved)
