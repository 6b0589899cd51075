"""Checkpoints that released versions wrote. Each must load whole, for ever."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

import engines
from engines.testing import run_ranks
from tests.engines.support import assert_same, raw
from tests.release import golden_cases, independent_reader
from tests.release.golden_cases import ENGINES, GRID, STAGES
from zero_core import ZeroPlugin

GOLDEN = Path(__file__).with_name("golden") / "v1"


def newest(case):
    return max((GOLDEN / case).glob("step-*"))


@pytest.mark.parametrize("writer", ENGINES)
def test_every_kind_of_value_from_every_engine(writer):
    loaded, expected = engines.load(newest(writer)), golden_cases.every_kind_of_value()
    expected["dtypes"] = {name: expected["dtypes"][name] for name in loaded["dtypes"]}  # More may be added.
    assert len(loaded["dtypes"]) == 21
    assert_same(loaded, expected)


def resume_each_stage():
    for stage, precision in STAGES.items():
        expected = safetensors.torch.load_file(GOLDEN / f"stage{stage}" / "expected.safetensors")
        with ZeroPlugin(
            stage=1, precision=precision, checkpoint={"directory": GOLDEN / f"stage{stage}"}
        ) as zero:
            model, optimizer, scheduler, loader = golden_cases.zero_job(zero)
            assert zero.resume() == 2
            found = golden_cases.named(model, optimizer)
            found["next_batch"] = next(iter(loader))[:, 0].sort().values
            assert_same(dict(sorted(found.items())), dict(sorted(expected.items())))
            assert scheduler.get_last_lr() == [optimizer.param_groups[0]["lr"]] == [0.0025]
            assert precision != "fp16" or optimizer.loss_scale == 64


def test_a_job_at_each_stage_resumes():
    run_ranks(resume_each_stage, 1)


def resume_hybrid():
    expected = safetensors.torch.load_file(GOLDEN / "hybrid" / "expected.safetensors")
    with ZeroPlugin(stage=2, tp_size=2, checkpoint={"directory": GOLDEN / "hybrid"}) as zero:
        model, optimizer, loader = golden_cases.hybrid_job(zero, tp_plan={"0": "colwise_gather_output"})
        assert zero.resume() == 1
        assert_same(torch.rand(3), expected.pop("next_draws")[zero.rank])
        assert_same(golden_cases.named(model, optimizer), dict(sorted(expected.items())))
        assert next(iter(loader))[0, 0] == zero.data_rank + 1 / 8


def test_a_tensor_parallel_job_resumes_with_its_generators_and_streams():
    run_ranks(resume_hybrid, 4)


def resume_on_nodes():
    rank = torch.distributed.get_rank()
    state = {"replicated": torch.zeros(1000, dtype=torch.int64), "own": engines.PerRank(None)}
    with engines.Checkpointer(GOLDEN / "nodes" / f"node{1 - rank}") as checkpointer:
        assert checkpointer.resume(state) == 1
    expected = golden_cases.node_state(rank)
    assert_same((state["replicated"], state["own"].value), (expected["replicated"], expected["own"].value))


def test_a_checkpoint_on_node_local_disks_resumes():
    run_ranks(resume_on_nodes, 2)


def test_boxes_and_per_rank_state():
    own = [{"rank": rank, "seen": torch.arange(rank)} for rank in range(4)]
    assert_same(engines.load(newest("ranks")), {"boxes": GRID, "replicated": torch.arange(1000), "own": own})


def test_incremental_and_trainable_only():
    weights = dict(golden_cases.adapted().state_dict())
    assert_same(engines.load(newest("incremental")), {"model": weights, "other": {"count": torch.tensor(2)}})
    model = golden_cases.adapted()
    model[1].weight.data.zero_()
    with engines.Checkpointer(GOLDEN / "trainable_only") as checkpointer:
        checkpointer.resume({"model": model})
    assert_same(dict(model.state_dict()), weights)


def agree(independent, ours):
    """Returns how many tensors were compared."""
    if isinstance(ours, torch.Tensor):
        assert independent == (str(ours.dtype).removeprefix("torch."), tuple(ours.shape), bytes(raw(ours)))
        return 1
    if isinstance(ours, dict) and type(independent) is dict:
        assert [key for key in independent if independent[key] != "omitted"] == list(ours)
        return sum(agree(independent[key], value) for key, value in ours.items())
    if type(ours) in (list, tuple):
        assert type(independent) is type(ours)
        return sum(agree(*pair) for pair in zip(independent, ours, strict=True))
    if type(ours) in (int, float, str, bool, type(None)):
        assert independent == ours
    else:
        assert f"`{independent[0]}`" in (Path(__file__).parents[2] / "docs" / "format.md").read_text()
    return 0


@pytest.mark.parametrize("case", sorted(path.parent.name for path in GOLDEN.glob("*/step-*")))
def test_a_reader_written_from_the_docs_reads_the_released_checkpoints(case):
    assert agree(independent_reader.read(newest(case)), engines.load(newest(case))) > 0


@pytest.mark.parametrize("writer", ENGINES)
def test_and_those_that_are_written_today(tmp_path, writer):
    state = golden_cases.every_kind_of_value() | {"chunks": torch.arange(30_000)}
    engines.save(state, tmp_path, writer=writer)
    assert agree(independent_reader.read(tmp_path), state) > 20


def test_the_documented_fingerprint():
    ((*_, exact, rounded),) = json.loads((newest("trainable_only") / "manifest.json").read_text())["omitted"]
    weight = (GRID / 3).flatten()
    assert independent_reader.fingerprint(weight.view(torch.int32).numpy()) == exact
    assert independent_reader.fingerprint(weight.bfloat16().view(torch.int16).numpy()) == rounded
