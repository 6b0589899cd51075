"""The Hugging Face Trainer on the device resumes from our checkpoints as if it had not been interrupted."""

import os

import pytest

pytest.importorskip("transformers")
pytest.importorskip("accelerate")

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from torch.distributed.tensor import DTensor

import engines
from engines.trees import map_leaves
from tests.engines.hosts.test_trainer import At, assert_equal, gpt, make, trained
from tests.gpu.support import case, run_on_gpus

CASES = [
    ("fast", {}, {}),
    ("pinned", {"snapshot": "lazy"}, {"fp16": True}),
    ("decoupled", {"snapshot": "lazy"}, {"bf16": True}),
]


def _resumes_exactly(root):
    ranks = dist.get_world_size()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", LOCAL_WORLD_SIZE=str(ranks))
    for writer, keys, precision in CASES:
        with case(writer, precision):
            AcceleratorState._reset_state()  # It keeps the first precision that it was given.
            settings = {"use_cpu": False, "full_determinism": True, "max_steps": 4, **precision}
            uninterrupted = trained(make(root / "plain", None, save_strategy="no", **settings))
            assert_equal(trained(make(root / writer, writer, keys=keys, **settings)), uninterrupted)
            watch = At()
            resumed = make(root / f"{writer}-again", writer, model=gpt(1), callbacks=[watch], **settings)
            assert_equal(trained(resumed, root / writer / "checkpoint-2"), uninterrupted)
            assert watch.steps == [2, 3]
            assert resumed.model.device.type == "cuda"
    return type(resumed.model_wrapped).__name__


@pytest.mark.parametrize("ranks", [1, 2])
def test_saving_changes_nothing_and_resuming_is_exact(tmp_path, ranks):
    wrappers = run_on_gpus(_resumes_exactly, ranks, tmp_path)
    assert ranks == 1 or wrappers == ["DistributedDataParallel"] * 2


def _fsdp2(root, writer, state_dict_type="SHARDED_STATE_DICT", **settings):
    config = {
        "version": 2,
        "state_dict_type": state_dict_type,
        "transformer_layer_cls_to_wrap": ["GPT2Block"],
    }
    settings = {"use_cpu": False, "full_determinism": True, "max_steps": 4, **settings}
    return make(root, writer, fsdp=True, fsdp_config=config, **settings)


def _whole(trainer):
    parameters = dict(trainer.model.named_parameters())
    state = parameters, {name: trainer.optimizer.state[each] for name, each in parameters.items()}
    return map_leaves(state, lambda t: (t.full_tensor() if isinstance(t, DTensor) else t).detach().cpu())


def _under_fsdp2(root):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", LOCAL_WORLD_SIZE="2")
    plain = _fsdp2(root / "plain", None)
    plain.train()
    uninterrupted = _whole(plain)
    with case("saving"):
        saving = _fsdp2(root / "ours", "pinned", keys={"snapshot": "lazy"})
        saving.train()
        assert isinstance(next(saving.model.parameters()), DTensor)
        assert_equal(_whole(saving), uninterrupted)
    for older in ("ours", "plain"):
        with case("resuming", older):
            resumed = _fsdp2(root / "again", "decoupled", model=gpt(1), callbacks=[watch := At()])
            resumed.train(root / older / "checkpoint-2")
            assert_equal(_whole(resumed), uninterrupted)
            assert watch.steps == [2, 3]


def _resharded(root):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", LOCAL_WORLD_SIZE="3")
    saved, seen = engines.load(root / "ours/checkpoint-2"), []
    trainer = _fsdp2(root / "three", "pinned", model=gpt(1), max_steps=3)
    trainer.add_callback(At({2: lambda: seen.append(map_leaves(_whole(trainer), torch.clone))}))
    trainer.train(root / "ours/checkpoint-2")
    parameters, moments = seen[0]
    assert_equal(parameters, {name: saved["model"][name] for name in parameters})
    assert_equal(moments, saved["optimizer"]["state"])


def test_fsdp2_resumes_exactly_on_two_ranks_and_whole_on_three(tmp_path):
    run_on_gpus(_under_fsdp2, 2, tmp_path)
    run_on_gpus(_resharded, 3, tmp_path)
