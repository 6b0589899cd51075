"""The Hugging Face Trainer on the device resumes from our checkpoints as if it had not been interrupted."""

import os

import pytest

pytest.importorskip("transformers")
pytest.importorskip("accelerate")

import torch.distributed as dist
from accelerate.state import AcceleratorState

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
