import copy
import errno
import os
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import engines
from engines.config import CheckpointConfig
from engines.convert import live, save_pretrained
from engines.convert.formats import huggingface
from engines.testing.ranks import run_ranks
from tests.engines.convert.peers import assert_same, gpt2, logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("writer", ["torch", "fast", "pinned", "decoupled"])
def test_each_engine_writes_a_folder_and_leaves_nothing_else(writer, tmp_path):
    model = gpt2("hf_sharded")
    handle = save_pretrained(CheckpointConfig(writer=writer), model, tmp_path / "out", max_shard_size="8kB")
    assert handle.done() or writer in ("pinned", "decoupled")
    handle.wait()
    assert_same(logits(type(model).from_pretrained(handle.path)), logits(model))
    assert os.listdir(tmp_path) == ["out"] and len(os.listdir(handle.path)) == 7


def test_training_and_the_tokenizer_need_not_wait(monkeypatch, tmp_path):
    gate, write = threading.Event(), huggingface.write_safetensors
    monkeypatch.setattr(huggingface, "write_safetensors", lambda *args: gate.wait(30) and write(*args))
    model, out = nn.Linear(3, 2), tmp_path / "out"
    before = copy.deepcopy(model.state_dict())
    handle = save_pretrained(CheckpointConfig(writer="pinned"), model, out)
    nn.init.zeros_(model.weight)
    with pytest.raises(TimeoutError):
        handle.wait(0.05)
    assert not handle.done() and not out.exists()
    out.mkdir()
    (out / "tokenizer.json").touch()
    gate.set()
    handle.wait()
    assert_same(load_file(out / "model.safetensors"), dict(before))
    assert sorted(os.listdir(out)) == ["model.safetensors", "tokenizer.json"]


def test_an_adapter_s_base_is_never_written(monkeypatch, tmp_path):
    import peft

    base, sizes, export = gpt2(), [], live.export

    def watched(path, *args, **options):
        with engines.open_checkpoint(path.path()) as scratch:
            sizes.append(scratch.summary.tensor_bytes)
        return export(path, *args, **options)

    monkeypatch.setattr(live, "export", watched)
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], init_lora_weights=False)
    model = peft.get_peft_model(copy.deepcopy(base), config)
    save_pretrained(CheckpointConfig(), model, tmp_path / "out")
    assert sizes == [sum(p.nbytes for p in model.parameters() if p.requires_grad)]
    assert_same(logits(peft.PeftModel.from_pretrained(base, tmp_path / "out")), logits(model))


def test_adapters_added_by_transformers(tmp_path):
    import peft

    base = gpt2()
    model = copy.deepcopy(base)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["c_attn"], init_lora_weights=False))
    save_pretrained(CheckpointConfig(), model, tmp_path / "out")
    assert_same(logits(peft.PeftModel.from_pretrained(base, tmp_path / "out")), logits(model))


def test_bad_calls_fail_at_once(tmp_path):
    config, model = CheckpointConfig(writer="pinned"), nn.Linear(1, 1)
    (tmp_path / "file").touch()
    for name, options in (("out", {"dtype": "int3"}), ("out", {"colour": 1}), ("file", {})):
        with pytest.raises(engines.ConfigError):
            save_pretrained(config, model, tmp_path / name, **options)
    with pytest.raises(engines.ConfigError, match="needs a module"):
        save_pretrained(config, model.state_dict(), tmp_path / "out")
    assert os.listdir(tmp_path) == ["file"]


def test_an_export_that_is_stuck_is_given_up(monkeypatch, tmp_path):
    released, write = threading.Event(), huggingface.write_safetensors
    monkeypatch.setattr(huggingface, "write_safetensors", lambda *args: released.wait() and write(*args))
    monkeypatch.setattr(live, "_PATIENCE_SECONDS", 0.1)
    with pytest.raises(engines.SaveFailed, match="no progress"):
        save_pretrained(CheckpointConfig(timeout=1), nn.Linear(2, 2), tmp_path / "out").wait()
    released.set()
    for thread in threading.enumerate():
        if thread.name == "zero-ckpt-export":
            thread.join()
    assert os.listdir(tmp_path) == []


def fail_then_succeed(folder):
    torch.manual_seed(0)
    config, model = CheckpointConfig(writer="pinned"), nn.Linear(3, 2)
    with mock.patch.object(
        huggingface, "write_safetensors", side_effect=OSError(errno.ENOSPC, "No space left")
    ):
        with pytest.raises(engines.SaveFailed, match="No space"):
            save_pretrained(config, model, folder / "out").wait()
        save_pretrained(config, model, folder / "out")
        with pytest.raises(engines.SaveFailed, match="No space"):
            save_pretrained(config, model, folder / "out")
    with pytest.raises(engines.RankMismatch):
        save_pretrained(config, model, folder / f"rank{dist.get_rank()}")
    save_pretrained(config, model, folder / "out").wait()
    assert_same(load_file(folder / "out/model.safetensors"), dict(model.state_dict()))
    save_pretrained(config, model, folder / "unwatched")
    dist.destroy_process_group()


def test_every_rank_learns_how_it_ended_and_exit_waits(tmp_path):
    run_ranks(fail_then_succeed, 2, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["out", "unwatched"]
    assert_same(*(load_file(tmp_path / name / "model.safetensors") for name in ("out", "unwatched")))


@pytest.mark.slow
@pytest.mark.parametrize("fails", [False, True])
def test_a_script_that_just_ends(fails, tmp_path):
    script = f"""
import time, torch
from engines.config import CheckpointConfig
from engines.convert import save_pretrained
from engines.convert.formats import huggingface
write = huggingface.write_safetensors
huggingface.write_safetensors = lambda *args: time.sleep(1) or ({fails} and 1 / 0) or write(*args)
save_pretrained(CheckpointConfig(writer="decoupled"), torch.nn.Linear(2, 2), "out")
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "division by zero" in done.stderr) == (fails, fails)
    assert os.listdir(tmp_path) == ([] if fails else ["out"])
