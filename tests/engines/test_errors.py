import threading

import pytest

import engines
from engines.errors import CheckpointWarning, warn


def test_a_warning_names_the_line_of_the_call_through_any_front_door(tmp_path):
    with engines.Checkpointer(tmp_path) as ckpt, engines.FolderWriter() as writer:
        ckpt.save(1, {"a": 1}).wait()
        (folder,) = tmp_path.glob("step*")
        with pytest.warns(CheckpointWarning) as caught:
            ckpt.resume({"a": 0, "b": 0}, optional=["b"])
            writer.load({"a": 0, "b": 0}, folder, optional=["b"])
            folder.rename(tmp_path / "copied")
            assert ckpt.resume({"a": 0}) == 0
    assert [warning.filename for warning in caught] == [__file__] * 3


def test_a_warning_is_given_also_where_no_line_of_the_user_led_to_it():
    with pytest.warns(CheckpointWarning, match="alone"):
        thread = threading.Thread(target=warn, args=["alone"])
        thread.start()
        thread.join()
