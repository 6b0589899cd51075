"""Every layout gives unwrapped PyTorch's results, and resumes as any other."""

import copy

import pytest
import torch
import torch.distributed as dist

import engines
from engines.testing.ranks import run_ranks
from tests.zero_core.hybrid.llama import adamw, llama, train, train_plain, wrap
from tests.zero_core.reference import assert_close, assert_equal, case

# What the sizes leave of the world is sharding.
PAIRS = [
    {"stage": 1, "tp_size": 2},
    {"stage": 1, "pp_size": 2},
    {"stage": 3, "tp_size": 2},
    {"stage": 0, "extra_dp_size": 2, "pp_size": 2},
    {"stage": 2, "extra_dp_size": 2},
    {"stage": 1, "tp_size": 2, "pp_size": 2},
    {"stage": 2, "tp_size": 2},
    {"stage": 2, "pp_size": 2},
    {"stage": 0, "extra_dp_size": 2, "tp_size": 2},
]
THREE_DIMENSIONS = [{"stage": 1, "tp_size": 2, "pp_size": 2}, {"stage": 3, "tp_size": 2, "extra_dp_size": 2}]


def _whole(model, optimizer):
    return model.full_state_dict(), optimizer.state_dict()["state"]


def _train_and_resume(layouts, folder):
    """Each layout trains and saves, then resumes what the one before it saved, and trains on."""
    reference = llama()
    plain_optimizer = adamw(reference)
    norms = train_plain(reference, plain_optimizer, range(2))
    later, later_optimizer = copy.deepcopy((reference, plain_optimizer))
    train_plain(later, later_optimizer, [2])
    saved = []
    for number, layout in enumerate(layouts):
        with case(layout):
            zero, model, optimizer = wrap(**layout, checkpoint={"directory": folder / str(number)})
            with zero:
                torch.testing.assert_close(train(zero, optimizer, range(2)), norms, rtol=1e-4, atol=0)
                assert_close(model, reference, 2e-5)
                saved.append(_whole(model, optimizer))
                assert list(saved[-1][0]) == list(reference.state_dict())
                torch.testing.assert_close(saved[-1][1], plain_optimizer.state_dict()["state"])
                zero.save(2)
    for number, layout in enumerate(layouts):
        source = (number - 1) % len(layouts)
        with case(layouts[source], "resumed as", layout):
            zero, model, optimizer = wrap(**layout, checkpoint={"directory": folder / str(source)})
            with zero:
                assert zero.resume() == 2
                assert_equal(_whole(model, optimizer), saved[source])
                draws = [None] * zero.world_size
                dist.all_gather_object(draws, torch.rand(()).item())
                peers = layout.get("tp_size", 1)
                assert draws == [draw for draw in draws[::peers] for _ in range(peers)]
                train(zero, optimizer, [2])
                assert_close(model, later, 3e-5)
    return saved if dist.get_rank() == 0 else None


@pytest.mark.slow
@pytest.mark.parametrize(("world", "layouts"), [(4, PAIRS), (8, THREE_DIMENSIONS)], ids=["pairs", "3d"])
def test_layouts_match_plain_pytorch_and_resume_as_each_other(world, layouts, tmp_path):
    saved = run_ranks(_train_and_resume, world, layouts, tmp_path, timeout=280)[0]
    for number, expected in enumerate(saved):
        model = llama(seed=9)
        optimizer = adamw(model)
        with engines.Checkpointer(tmp_path / str(number)) as checkpointer:
            assert checkpointer.resume({"model": model, "optimizer": optimizer}) == 2
        assert_equal((dict(model.state_dict()), optimizer.state_dict()["state"]), expected)
        with engines.open_checkpoint(tmp_path / str(number) / "step-00000002") as checkpoint:
            weights = checkpoint.tree()["model"]
            assert weights["lm_head.weight"].name == weights["model.embed_tokens.weight"].name
