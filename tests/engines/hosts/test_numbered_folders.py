"""The rotation that the Trainer and accelerate share."""

import errno
import os
import re

import pytest
import torch

import engines
from engines.hosts.numbered_folders import NumberedFolders
from tests.engines.faults.disk import Disk

FOLDERS = NumberedFolders(pattern=re.compile(r"c([0-9]+)"), last_file="last", by_number=True)


def save_and_rotate(directory, values):
    for number, value in enumerate(values):
        engines.save({"w": torch.full((4,), float(value))}, path := f"{directory}/c{number}")
        FOLDERS.rotate(str(directory), 1, [path], ())
        yield sorted(os.listdir(directory))


def test_the_last_finite_checkpoint_stays_until_there_is_another(tmp_path):
    with pytest.warns(engines.CheckpointWarning, match="c1 stays"):
        left = list(save_and_rotate(tmp_path, [1, 1, "nan", "nan", 1]))
    assert left == [["c0"], ["c1"], ["c1", "c2"], ["c1", "c3"], ["c4"]]


def test_one_that_cannot_be_removed_stops_no_other_and_warns_once(tmp_path, caplog):
    with Disk(tmp_path) as disk:
        saves = save_and_rotate(disk.root, [1] * 4)
        next(saves)
        disk.fail("create|unlink", "/c0/", errno.EACCES)
        assert list(saves)[-1] == ["c0", "c3"]
    assert caplog.text.count("cannot be removed") == 1
