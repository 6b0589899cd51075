"""The publishing of a tag, which needs no DeepSpeed."""

import importlib
import itertools
import os
import sys
from pathlib import Path

import pytest
import torch

import engines
from engines.hosts import deepspeed_tags as tags

FILES = ["tag/model.pt", "tag/optim.pt"]


class Killed(BaseException):
    pass


def stage(directory, value, files=FILES):
    staging = tags.new_staging(directory, str(value))
    for file in files:
        engines.save(torch.tensor(value), staging / Path(file).name)
    tags.write_plan(staging, FILES, "tag")
    return staging


def values(directory):
    return [int(engines.load(directory / file)) for file in FILES]


def test_publishing_is_finished_by_the_next_job_wherever_it_was_cut_short(tmp_path, monkeypatch):
    def counted(function):
        def call(*args, **kwargs):
            if next(calls) >= stop:
                raise Killed
            return function(*args, **kwargs)

        return call

    tags.publish(stage(tmp_path, 99), 5)
    for stop in itertools.count():
        staging, calls = stage(tmp_path, stop), itertools.count()
        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "mkdir", "unlink", "rmdir"):
                patch.setattr(os, name, counted(getattr(os, name)))
            try:
                tags.publish(staging, 5)
                break
            except Killed:
                pass
        tags.recover(tmp_path, 5, clear=True)
        assert values(tmp_path) == [stop, stop] and not list(tmp_path.glob(".*"))
    assert stop > 8


def test_a_save_that_lacks_a_file_changes_nothing(tmp_path):
    tags.publish(stage(tmp_path, 1), 5)
    staging = stage(tmp_path, 2, FILES[:1])
    with pytest.raises(engines.SaveFailed, match=r"optim\.pt"):
        tags.publish(staging, 5)
    tags.recover(tmp_path, 5, clear=False)
    assert staging.exists()
    tags.recover(tmp_path, 5, clear=True)
    assert values(tmp_path) == [1, 1] and sorted(os.listdir(tmp_path)) == ["latest", "tag"]


def test_a_plan_moves_nothing_out_of_its_directory(tmp_path):
    staging = stage(tmp_path / "run", 1)
    (tmp_path / "outside").mkdir()
    (tmp_path / "run" / "tag").symlink_to(tmp_path / "outside")
    with pytest.raises(engines.SaveFailed, match="leads out"):
        tags.publish(staging, 5)
    tags.write_plan(staging, ["../outside/model.pt"], None)
    with pytest.raises(engines.CorruptCheckpoint):
        tags.publish(staging, 5)
    assert not os.listdir(tmp_path / "outside")


def test_a_missing_host_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    with pytest.raises(ImportError, match=r"zero-ckpt\[deepspeed\]"):
        importlib.import_module("engines.hosts.deepspeed")
