"""A checkpoint from a stranger is only data."""

import json
import os
import pickle
import subprocess
import sys
import tracemalloc
import zipfile

import pytest
import torch

import engines
from engines.format import documents
from tests.engines.faults.forgery import Forgery, Raw
from tests.engines.faults.launching import REPOSITORY
from tests.engines.faults.states import blank, folder, make, version_of

ESCAPE = "\x1b]0;title\x07\x9b31m\u202e"


@pytest.fixture
def step(tmp_path):
    with engines.Checkpointer(tmp_path / "run") as ckpt:
        ckpt.save(1, make(1))
    return folder(tmp_path / "run", 1)


def loads(step):
    def into_live_state():
        with engines.Checkpointer(step.parent) as ckpt:
            ckpt.load(blank())

    return lambda: engines.load(step), into_live_state


def put(*path):
    def edit(forgery):
        node = vars(forgery)
        for key in path[:-2]:
            node = node[key]
        node[path[-2]] = path[-1]

    return edit


def value(node):
    return put("manifest", "tree", "dict", "version", node)


FILE = ("tables", 0, "files", 0)
REFUSED = {
    "a file outside": put(*FILE, "name", "../../secret.safetensors"),
    "an absolute path": put(*FILE, "name", "/etc/passwd"),
    "a path after a good name": put(*FILE, "name", "000001-00000000-rank00000.pt\n/../x"),
    "an id that is a path": put("manifest", "summary", "id", "../000001-00000000"),
    "a piece past the file's end": put(*FILE, "offsets", 2, 1 << 40),
    "a piece before the file's start": put(*FILE, "offsets", 0, -64),
    "pieces on the same bytes": put(*FILE, "offsets", 1, 0),
    "a piece past the tensor's end": put(*FILE, "pieces", 0, 2, 1 << 30),
    "a hole in a tensor": put(*FILE, "pieces", 0, 1, 1),
    "a huge file": put(*FILE, "size", 1 << 50),
    "a huge chunk": put(*FILE, "chunk", 1 << 40),
    "a terabyte tensor with no bytes": put("manifest", "tensors", 0, 2, [1 << 38]),
    "too many elements": put("manifest", "tensors", 0, 2, [1 << 40, 1 << 40]),
    "too many dimensions": put("manifest", "tensors", 0, 2, [1] * 65),
    "too many ranks": put("manifest", "summary", "world_size", 1 << 40),
    "ranks with no parts": put("manifest", "summary", "world_size", 1 << 20),
    "an unknown dtype": put("manifest", "tensors", 0, 1, ESCAPE),
    "an unknown tensor": value({"tensor": ESCAPE}),
    "an unknown tag": value({ESCAPE: 1}),
    "an unknown key": put("manifest", "tree", "dict", "model", "dict", ESCAPE, {"tensor": "?"}),
    "an object of no kind": value({"object": ["pickle", "os:system", "true", None]}),
    "a tensor subclass with no shape": value({"object": ["tensor", "a:B", {"dict": {}}, None]}),
    "a factory": value({"codec": ["defaultdict", {"tuple": ["eval", {"dict": {}}]}]}),
    "an array of objects": value(
        {"codec": ["numpy.array", {"tuple": ["|O", [1], {"codec": ["bytes", "AAAAAAAAAAA="]}]}]}
    ),
    "a set of a huge range": value({"codec": ["set", {"codec": ["range", [0, 1 << 50, 1]]}]}),
    "a huge bytearray": value({"codec": ["bytearray", 1 << 40]}),
    "a huge decimal integer": value(Raw("9" * 1_000_000)),
    "nesting past the limit": value(Raw("[" * 200 + "]" * 200)),
    "nesting past the stack": value(Raw("[" * 1_000_000 + "]" * 1_000_000)),
    "deep notes": put("manifest", "notes", {"model": {"x": Raw("[" * 500 + "]" * 500)}}),
    "PerRank within itself": put("tables", 0, "values", "own", {"per_rank": "own"}),
    "a huge summary": put("manifest", "summary", "engine", "x" * (2 << 20)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_malformed_contents_are_refused_in_plain_words(step, name):
    forgery = Forgery(Forgery.read(step))
    forgery.write(step)
    assert version_of(engines.load(step)) == 1
    REFUSED[name](forgery)
    forgery.write(step)
    for load in loads(step):
        with pytest.raises(engines.CheckpointError) as error:
            load()
        assert str(error.value).replace("\n", "").isprintable() and len(str(error.value)) < 3000


def test_a_function_for_a_codec_is_only_a_name(step):
    forgery = Forgery(Forgery.read(step))
    value({"codec": ["os.system", "true"]})(forgery)
    forgery.write(step)
    alone, into_live_state = loads(step)
    with pytest.warns(engines.CheckpointWarning, match="No codec is registered for os.system"):
        assert "true" in alone().values()
    with pytest.raises(engines.StateMismatch, match="not registered"):
        into_live_state()


def test_a_per_rank_entry_cannot_be_used_twice(step):
    forgery = Forgery(Forgery.read(step))
    forgery.tables[0]["values"]["big"] = list(range(20))
    value([{"per_rank": "big"}] * 2)(forgery)
    forgery.write(step)
    for load in loads(step):
        with pytest.raises(engines.CorruptCheckpoint, match="twice"):
            load()


@pytest.mark.parametrize("pattern", ["manifest.json", "*rank*.json", "*.safetensors"])
@pytest.mark.parametrize("kind", ["link", "pipe", "folder", "terabyte"])
def test_only_regular_files_of_the_right_size_are_read(step, tmp_path, pattern, kind):
    (file,) = step.glob(pattern)
    if kind == "terabyte":
        os.truncate(file, 1 << 40)
    else:
        outside = file.rename(tmp_path / "outside")
        {"link": lambda: file.symlink_to(outside), "pipe": lambda: os.mkfifo(file), "folder": file.mkdir}[
            kind
        ]()
    tracemalloc.start()
    try:
        for load in loads(step):
            with pytest.raises(
                engines.LinkRefused if kind == "link" else engines.CorruptCheckpoint, match=file.name
            ):
                load()
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
        if kind == "terabyte":
            file.unlink()


def test_too_many_values_are_refused_unparsed_and_never_written(step, monkeypatch):
    monkeypatch.setattr(documents, "MAX_VALUES", 100_000)
    with pytest.raises(engines.SaveFailed, match="could never be loaded"):
        engines.save([0] * 100_001, step.parent / "other")
    forgery = Forgery(Forgery.read(step))
    value([[]] * 100_001)(forgery)
    forgery.write(step)
    parse = json.loads
    monkeypatch.setattr(json, "loads", lambda data: parse(data) if len(data) < 100_000 else pytest.fail())
    with pytest.raises(engines.CorruptCheckpoint, match="limit of 100,000 values"):
        engines.load(step)


def test_what_is_nested_too_deep_to_load_is_refused_at_the_save(tmp_path):
    deep = []
    for _ in range(500):
        deep = [deep]
    with engines.Checkpointer(tmp_path) as ckpt:
        for state, notes in [({"x": deep}, None), ({"x": 1}, {"x": {"note": deep}})]:
            with pytest.raises(engines.SaveFailed, match="nested"):
                ckpt.save(1, state, notes=notes)
        assert ckpt.steps() == []


class _Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_the_pickle_in_a_torch_archive_is_never_run(tmp_path):
    engines.save({"a name that leaves room for the trap" * 20: torch.ones(3)}, tmp_path / "a", writer="torch")
    (archive,) = (tmp_path / "a").glob("*.pt")
    with zipfile.ZipFile(archive) as entries:
        sound = entries.read(entries.namelist()[0])
    trap = pickle.dumps(_Trap(tmp_path / "sprung"), 2).ljust(len(sound), b".")
    forgery = Forgery(Forgery.read(tmp_path / "a"))
    forgery.replace_data(archive.name, archive.read_bytes().replace(sound, trap))
    forgery.write(tmp_path / "a")
    assert trap in archive.read_bytes()
    assert [value.tolist() for value in engines.load(tmp_path / "a").values()] == [[1, 1, 1]]
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    "text", ["", "[" * 4000, '[["h","m",-1,"s"],"j",NaN,0]', '[["h","m",1e999,"s"],"j",0,0]']
)
def test_a_strangers_markers_do_no_harm(step, text, monkeypatch):
    monkeypatch.setattr("engines.catalog.liveness.SILENCE_SECONDS", 0.05)
    for file in (step.parent / ".zero-ckpt-lease-3", step / "000007-00000000.beat-0"):
        file.write_text(text)
    with engines.Checkpointer(step.parent) as ckpt:
        assert ckpt.resume(blank()) == 1
        ckpt.save(2, make(2))
    assert len(os.listdir(step)) == 3


@pytest.mark.slow
def test_a_short_run_of_the_fuzzer():
    subprocess.run([sys.executable, "-m", "tests.fuzz", "--seconds=20"], cwd=REPOSITORY, check=True)
