"""What a network mount may do to single calls."""

import errno
import os

import pytest

from engines.storage import retry
from engines.storage.local import LocalLocation


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(retry, "PAUSES", (0,) * 4)
    return LocalLocation(str(tmp_path)).within(60)


def lose_answer(monkeypatch, call, code):
    """The next such call takes effect, and fails all the same."""
    real = getattr(os, call)

    def once(*arguments, **options):
        monkeypatch.setattr(os, call, real)
        real(*arguments, **options)
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, call, once)


@pytest.mark.parametrize(
    ("call", "code"),
    [
        ("replace", errno.ETIMEDOUT),
        ("replace", errno.ENOENT),  # The client has sent it again by itself.
        ("link", errno.ESTALE),
        ("link", errno.EEXIST),
        ("open", errno.ETIMEDOUT),
    ],
)
def test_a_write_whose_answer_was_lost_has_not_failed(folder, monkeypatch, call, code):
    lose_answer(monkeypatch, call, code)
    folder.write("a", b"mine", exclusive=call == "link")
    assert os.listdir(folder.path()) == ["a"] and folder.read("a", 9) == b"mine"
    with pytest.raises(FileExistsError):
        folder.write("a", b"mine", exclusive=True)


def test_a_write_whose_temporary_was_swept_fails(folder):
    folder.write("manifest", b"old")
    with pytest.raises(FileNotFoundError):
        folder.write("manifest", b"new", owner="save", provided=lambda: folder.drop_unfinished("save"))
    with pytest.raises(ZeroDivisionError):
        folder.write("manifest", b"new", provided=lambda: 1 / 0)
    assert os.listdir(folder.path()) == ["manifest"] and folder.read("manifest", 9) == b"old"


@pytest.mark.timeout(30)
def test_a_stale_handle_is_waited_for_only_while_its_file_is_there(folder, monkeypatch):
    folder.write("a", b"hello")
    reader, writer, buffer = folder.open("a"), folder.create("b", 1), memoryview(bytearray(5))
    stale = {reader._descriptor, writer._descriptor}

    def failing(real):
        def call(descriptor, *arguments):
            if descriptor in stale:
                raise OSError(errno.ESTALE, "Stale file handle")
            return real(descriptor, *arguments)

        return call

    monkeypatch.setattr(os, "preadv", failing(os.preadv))
    monkeypatch.setattr(os, "pwrite", failing(os.pwrite))
    assert reader.read_into(0, buffer) == 5 and buffer == b"hello"
    folder.delete("a", "b")
    for use in (reader.read_into, writer.write):
        with pytest.raises(FileNotFoundError):
            use(0, buffer)
    reader.close()
    writer.discard()


def test_many_files_are_deleted(folder):
    names = [str(number) for number in range(100)]
    for name in names:
        folder.write(name, b"")
    folder.delete(*names[1:], "never there")
    assert folder.names() == ["0"]
