import errno
import os
import shutil

import pytest
import torch
from torch import nn

import engines
from tests.engines.support import ENGINES, assert_same, data_files, flip


def build():
    torch.manual_seed(0)
    base = nn.Sequential(*(nn.Linear(512, 512) for _ in range(3))).requires_grad_(False)
    return nn.ModuleDict({"base": base, "adapter": nn.Linear(512, 64)})


def nudge(model):
    model.adapter.weight.data += 1


def loaded(handle):
    return dict(engines.load(handle.path)["model"])


@pytest.mark.parametrize("writer", ENGINES)
@pytest.mark.parametrize("as_state_dict", [False, True])
def test_unchanged_data_is_linked_and_survives_the_deletion_of_any_folder(tmp_path, writer, as_state_dict):
    model = build()
    state = {"model": model.state_dict() if as_state_dict else model}
    with engines.Checkpointer(tmp_path, writer=writer, incremental=True) as checkpointer:
        first = checkpointer.save(1, state)
        nudge(model)
        second = checkpointer.save(2, state)
        second.wait()
        assert second.bytes_written < 1.1 * model.adapter.weight.nbytes < first.bytes_written / 10
        shutil.rmtree(first.path)
        assert_same(dict(loaded(second)), dict(model.state_dict()))
        shutil.rmtree(second.path)
        third = checkpointer.save(3, state)
    assert_same(dict(loaded(third)), dict(model.state_dict()))


@pytest.mark.parametrize("writer", ENGINES)
def test_content_decides_so_an_edit_that_no_counter_sees_is_saved(tmp_path, writer):
    state = {"model": {"large": torch.zeros(6 << 20)}}
    with engines.Checkpointer(tmp_path, writer=writer, incremental=True) as checkpointer:
        first = checkpointer.save(1, state)
        state["model"]["large"].numpy()[-5] = 1
        second = checkpointer.save(2, state)
    assert loaded(first)["large"].sum() == 0
    assert_same(loaded(second), state["model"])


def test_a_damaged_file_is_written_afresh(tmp_path):
    model = build()
    with engines.Checkpointer(tmp_path, incremental=True) as checkpointer:
        first = checkpointer.save(1, {"model": model})
        flip(max(data_files(first.path), key=os.path.getsize), -9)
        second = checkpointer.save(2, {"model": model})
    assert_same(loaded(second), dict(model.state_dict()))
    assert 1 << 20 < second.bytes_written < 2 << 20


def test_a_restarted_job_links_to_the_checkpoint_that_it_resumed(tmp_path):
    for step in (1, 2):
        with engines.Checkpointer(tmp_path, incremental=True, keep_last=1) as checkpointer:
            state = {"model": build()}
            checkpointer.resume(state)
            handle = checkpointer.save(step, state)
    assert handle.bytes_written < 10_000
    assert_same(loaded(handle), dict(build().state_dict()))


def test_without_hard_links_the_data_is_copied(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    model = build()
    with engines.Checkpointer(tmp_path, incremental=True) as checkpointer:
        handles = [checkpointer.save(step, {"model": model}) for step in (1, 2)]
    assert_same(loaded(handles[1]), dict(model.state_dict()))


def test_on_an_object_store_the_server_copies(s3):
    model = build()
    with engines.Checkpointer(
        s3.url, storage_options=s3.options, incremental=True, keep_last=1
    ) as checkpointer:
        checkpointer.save(1, {"model": model})
        nudge(model)
        handle = checkpointer.save(2, {"model": model})
    assert handle.bytes_written < 1.1 * model.adapter.weight.nbytes and not s3.uploads()
    assert_same(engines.load(handle.path, storage_options=s3.options)["model"], model.state_dict())
