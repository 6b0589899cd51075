"""peek() reads manifests alone, and changes nothing."""

import dataclasses

import numpy as np
import pytest
import torch

import engines
from engines import CheckpointNotFound, CheckpointWarning, CorruptCheckpoint
from tests.engines.loading.changed import net, train


@dataclasses.dataclass
class Config:
    vocab: int


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def test_it_gives_the_plain_values_with_no_other_file_and_no_write(tmp_path):
    train(model := net(), optimizer := torch.optim.Adam(model.parameters(), lr=0.5))
    state = {"model": model, "optimizer": optimizer, "rng": engines.RngState(), "config": Config(7)}
    state |= {"mixed": {"array": np.ones(3), "items": [torch.ones(1), 2], "none": {}}, "seen": {1, 2}}
    with engines.Checkpointer(tmp_path, writer="decoupled") as writer:
        for step in (2, 1):
            writer.save(step, state | {"step": step})
        assert writer.peek()["step"] == 1
    for path in tmp_path.glob("*/*-rank*"):
        path.unlink()
    before = listing(tmp_path)
    with engines.Checkpointer(tmp_path) as ckpt, engines.FolderWriter() as folders:
        values = ckpt.peek(2)
        assert folders.peek(tmp_path / "step-00000002") == values
        with pytest.raises(CheckpointNotFound, match=r"has no step 3\. It has: 1, 2"):
            ckpt.peek(3)
        with pytest.raises(CheckpointNotFound, match="directory of checkpoints"):
            folders.peek(tmp_path)
    assert listing(tmp_path) == before
    assert values.pop("optimizer")["param_groups"][0]["lr"] == 0.5
    values.pop("rng", None)
    expected = {"config": {"vocab": 7}, "mixed": {"items": [None, 2], "none": {}}, "seen": {1, 2}, "step": 2}
    assert values == expected


def test_it_is_empty_for_a_new_run_and_passes_over_a_damaged_manifest(tmp_path):
    with engines.Checkpointer(tmp_path / "run", writer="fast") as ckpt:
        assert ckpt.peek() == {} and not (tmp_path / "run").exists()
        for step in (1, 2):
            ckpt.save(step, {"step": step})
        manifest = tmp_path / "run/step-00000002/manifest.json"
        manifest.write_bytes(manifest.read_bytes()[:-5])
        with pytest.warns(CheckpointWarning, match="instead of a damaged"):
            assert ckpt.peek() == {"step": 1}
        with pytest.raises(CorruptCheckpoint):
            ckpt.peek(2)
