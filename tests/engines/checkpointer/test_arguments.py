import pytest
import torch.distributed as dist

import engines
from engines.testing.ranks import run_ranks


def test_resuming_from_a_checkpoints_own_folder_does_not_start_afresh(tmp_path):
    with engines.Checkpointer(tmp_path) as ckpt:
        step = ckpt.save(7, {"a": 1}).path
    single = engines.save({"a": 1}, tmp_path / "single").path
    for path, advice in ((step, "step=7"), (single, "engines.load")):
        with engines.Checkpointer(path) as ckpt, pytest.raises(engines.CheckpointNotFound, match=advice):
            ckpt.resume({"a": 0})


def test_a_foreign_manifest_is_no_checkpoint(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with engines.Checkpointer(tmp_path) as ckpt:
        assert ckpt.resume({"a": 0}) == 0


def test_one_optional_key_is_not_searched_as_text(tmp_path):
    with engines.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"a": 1})
        with pytest.raises(engines.StateMismatch) as caught:
            ckpt.load({"a": 0, "model": 1, "ema_model": 2}, optional="ema_model")
        assert list(caught.value.missing) == ["model"]


def test_on_commit_must_be_callable(tmp_path):
    with pytest.raises(engines.ConfigError, match="on_commit"):
        engines.Checkpointer(tmp_path, on_commit="upload")


def per_rank_keys(directory):
    rank = dist.get_rank()
    with engines.Checkpointer(directory) as ckpt:
        ckpt.save(1, {"a": 1})
        with pytest.raises(engines.StateMismatch, match="Rank 1 saves cursor as PerRank"):
            ckpt.save(2, {"a": 1} | ({"cursor": engines.PerRank(5)} if rank else {}))
        path = ckpt.save(3, {"stages": engines.Spread({rank: engines.PerRank(rank + 5)})}).path
        assert ckpt.steps() == [1, 3]
    assert engines.load(path) == {"stages": {0: [5, None], 1: [None, 6]}}


def test_per_rank_state_under_a_key_that_rank_0_lacks_is_not_dropped(tmp_path):
    run_ranks(per_rank_keys, 2, tmp_path)
