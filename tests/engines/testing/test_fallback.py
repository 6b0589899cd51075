import warnings

import pytest
import torch

import engines
from engines.testing import run_ranks

pytestmark = pytest.mark.usefixtures("faulty_engines")


def save_with_fallback(directory, writer, fallback="torch"):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with engines.Checkpointer(directory, writer=writer, fallback=fallback) as ckpt:
            for step in (1, 2):
                handle = ckpt.save(step, {"w": torch.arange(100_000.0)})
    with engines.open_checkpoint(handle.path) as saved:
        assert torch.equal(saved.read(saved.tensors["w"]), torch.arange(100_000.0))
        assert saved.summary.engine == ckpt.engine
    return ckpt.engine, [str(warning.message) for warning in caught]


def test_a_missing_engine_brings_the_fallback_and_one_warning(tmp_path):
    engine, (warning,) = save_with_fallback(tmp_path, {"type": "absent", "speed": 3})
    assert engine == "torch" and '"absent"' in warning and '"torch"' in warning


def test_so_does_one_that_cannot_start(tmp_path):
    engine, (warning,) = save_with_fallback(tmp_path, "StartsOnlyOnRankZero", "pinned")
    assert engine == "pinned" and "no such device" in warning


def test_a_working_engine_is_kept(tmp_path):
    assert save_with_fallback(tmp_path, "sound") == ("sound", [])


def test_without_a_fallback_both_are_errors(tmp_path):
    with pytest.raises(engines.EngineNotFound, match="no installed package"):
        engines.Checkpointer(tmp_path, writer="absent")
    with pytest.raises(engines.EngineNotFound, match=r"no such device.*checkpoint\.fallback"):
        engines.Checkpointer(tmp_path, writer="StartsOnlyOnRankZero")


def test_the_fallback_hides_no_mistake_in_the_config(tmp_path):
    with pytest.raises(engines.ConfigError, match="io_thread"):
        engines.Checkpointer(tmp_path, writer={"type": "fast", "io_thread": 2}, fallback="torch")
    with pytest.raises(engines.EngineNotFound, match=r"checkpoint\.fallback"):
        engines.Checkpointer(tmp_path, writer="fast", fallback="trch")


def test_all_ranks_fall_back_if_one_must(tmp_path):
    for engine, (warning,) in run_ranks(save_with_fallback, 3, tmp_path, "StartsOnlyOnRankZero"):
        assert engine == "torch" and "no such device" in warning


def resume_with_fallback(root):
    with engines.Checkpointer(root / "store", writer="TierOnlyOnRankZero", fallback="torch") as ckpt:
        return ckpt.resume({"w": 0})


def test_a_resume_does_not_look_in_the_tier_of_an_engine_that_was_given_up(tmp_path):
    for folder, step in (("store", 1), ("tier", 2), ("tier", 3)):
        with engines.Checkpointer(tmp_path / folder) as ckpt:
            ckpt.save(step, {"w": step})
    assert run_ranks(resume_with_fallback, 2, tmp_path) == [1, 1]
