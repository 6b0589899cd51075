"""Hosts with tensors of several frames. Sharded Lightning's test of a kill compresses too."""

import pytest

import engines
from engines.compression import auto
from engines.hosts import dcp
from engines.hosts.lightning import EngineCheckpointIO
from tests.engines.compression.support import trained
from tests.engines.hosts import test_lightning, test_trainer
from tests.engines.hosts.test_accelerate import Job, assert_equal, fresh_accelerate  # noqa: F401

pytestmark = [test_lightning.pytestmark, test_trainer.pytestmark]


@pytest.fixture(params=["zstd", "auto"])
def keys(request, monkeypatch):
    """`auto` probes and measures as ever, and compresses whatever it finds."""
    monkeypatch.setattr(auto, "_last_seen", {})
    monkeypatch.setattr(auto, "SMALLEST_SAVE", 1 << 20)
    monkeypatch.setattr(auto.Conditions, "pay", lambda self: True)
    return {"compression": request.param}


def enlarged(model, seed):
    for name, tensor in trained(seed).items():
        model.register_buffer(f"large_{name}", tensor)
    return model


def assert_compressed(folder):
    with engines.open_checkpoint(folder) as checkpoint:
        checkpoint.verify()
        stored = sum(file.stat().st_size for file in folder.glob("*.frames"))
        assert 0 < stored < 0.85 * checkpoint.summary.tensor_bytes
    assert not [*folder.glob("*.safetensors"), *folder.glob("*.probe")]


def test_accelerate(tmp_path, keys):
    saving, resuming = Job(tmp_path, keys=keys), Job(tmp_path, seed=1)
    enlarged(saving.model, 0)
    enlarged(resuming.model, 1)
    whole = saving.train(save_every=8).outcome()
    assert_compressed(tmp_path / "checkpoints/checkpoint_0")
    assert_equal(resuming.resume().train().outcome(), whole)


def test_lightnings_plugin(tmp_path, keys):
    def fit(seed, **options):
        io, model = EngineCheckpointIO(writer="pinned", **keys), enlarged(test_lightning.Net(), seed)
        return test_lightning.fit(tmp_path, io, epochs=2, keep={"save_top_k": -1}, model=model, **options)

    whole, first = test_lightning.outcome(fit(0)), tmp_path / "ckpt/epoch=0.ckpt"
    assert_compressed(first)
    assert_equal(test_lightning.outcome(fit(1, resume=first)), whole)


def test_the_trainer(tmp_path, keys):
    def make(seed):
        model = enlarged(test_trainer.gpt(seed), seed)
        return test_trainer.make(tmp_path, model=model, keys=keys, max_steps=4)

    whole = test_trainer.trained(make(0))
    assert_compressed(tmp_path / "checkpoint-2")
    assert_equal(test_trainer.trained(make(1), tmp_path / "checkpoint-2"), whole)


@pytest.mark.parametrize("save", [dcp.save, dcp.async_save])
def test_the_stand_in_for_dcp(tmp_path, keys, save):
    dcp.configure(**keys)
    try:
        save(trained(0), checkpoint_id=tmp_path)
        dcp.load(loaded := trained(1), checkpoint_id=tmp_path)
    finally:
        dcp.configure()
    assert_compressed(tmp_path)
    assert_equal(loaded, trained(0))
