import pytest
import torch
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
        alone = ckpt.save(2, {"a": 1} | ({"cursor": engines.PerRank(5)} if rank else {})).path
        path = ckpt.save(3, {"stages": engines.Spread({rank: engines.PerRank(rank + 5)})}).path
    assert engines.load(alone) == {"a": 1, "cursor": [None, 5]}
    assert engines.load(path) == {"stages": {0: [5, None], 1: [None, 6]}}


def test_per_rank_state_under_a_key_that_rank_0_lacks_is_not_dropped(tmp_path):
    run_ranks(per_rank_keys, 2, tmp_path)


def test_a_flag_that_is_no_bool_gives_a_checkpoint_that_loads(tmp_path):
    with engines.Checkpointer(tmp_path) as ckpt:
        assert engines.load(ckpt.save(1, {"a": 1}, partial=1).path) == {"a": 1}


def test_an_edited_checkpoint_that_is_saved_as_a_step_is_the_newest(tmp_path):
    with engines.Checkpointer(tmp_path) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, {"a": step})
    for step in (4, 1):
        engines.save({"a": -step}, tmp_path / f"step-{step:08d}")
        with engines.Checkpointer(tmp_path) as ckpt:
            state = {"a": 0}
            assert (ckpt.resume(state), state) == (step, {"a": -step})


def test_a_link_to_storage_that_is_not_mounted_does_not_start_afresh(tmp_path):
    (tmp_path / "scratch").symlink_to(tmp_path / "unmounted")
    for path in (tmp_path / "scratch", tmp_path / "scratch" / "run"):
        with engines.Checkpointer(path) as ckpt, pytest.raises(engines.StorageError, match="unmounted"):
            ckpt.resume({"a": 0})


def test_an_object_that_cannot_be_loaded_into_is_not_swapped_for_a_dict(tmp_path):
    class Pipeline:
        model = torch.nn.Linear(2, 2)

    with engines.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"model": Pipeline.model})
        with pytest.raises(engines.StateMismatch, match="model: a Pipeline here"):
            ckpt.load({"model": Pipeline()})
        for placeholder in (None, {}, ..., object()):
            state = {"model": placeholder}
            ckpt.load(state)
            assert torch.equal(state["model"]["weight"], Pipeline.model.weight)


def test_habits_from_torch_save_and_zero_plugin_are_answered(tmp_path):
    file = tmp_path / "train.yaml"
    file.touch()
    with pytest.raises(engines.ConfigError, match="from_config"):
        engines.Checkpointer(file)
    with pytest.raises(engines.SaveFailed, match="is a file"):
        engines.save({"a": 1}, file)
    with pytest.raises(engines.ConfigError, match="not a dict"):
        engines.save(tmp_path / "swapped", {"a": 1})
    with file.open("rb") as opened, pytest.raises(engines.ConfigError, match="not a BufferedReader"):
        engines.load(opened)
    outsider = engines.Checkpointer(tmp_path, process_group=dist.GroupMember.NON_GROUP_MEMBER)
    with outsider, pytest.raises(engines.ConfigError, match="that this rank belongs to"):
        outsider.resume({})


def test_a_renamed_step_is_not_passed_over_in_silence(tmp_path):
    with engines.Checkpointer(tmp_path) as ckpt:
        ckpt.save(7, {"a": 1})
        (tmp_path / "step-00000007").rename(tmp_path / "best")
        with pytest.warns(engines.CheckpointWarning, match="rename it step-00000007"):
            assert ckpt.resume({"a": 0}) == 0


def test_a_lazy_module_that_has_not_run_loads_and_is_not_saved(tmp_path):
    model, lazy = torch.nn.Linear(2, 2), torch.nn.LazyLinear(2)
    with engines.Checkpointer(tmp_path) as checkpointer:
        with pytest.raises(engines.SaveFailed, match=r"model/weight .* one forward pass"):
            checkpointer.save(1, {"model": lazy})
        checkpointer.save(1, {"model": model, "optimizer": torch.optim.SGD(model.parameters())})
        optimizer = torch.optim.SGD(lazy.parameters(), lr=0.5)
        checkpointer.load({"model": lazy, "optimizer": optimizer})
    assert optimizer.param_groups[0]["lr"] == 1e-3 and optimizer.param_groups[0]["params"][0] is lazy.weight
    assert torch.equal(lazy.weight, model.weight)
