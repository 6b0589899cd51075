"""The stand-in's calls in one process, beside torch's own wherever both can do the thing."""

import collections
import concurrent.futures
import copy
import dataclasses
import inspect
import io
import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as torch_dcp
from torch import nn
from torch.distributed.checkpoint import _extension
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.staging import BlockingAsyncStager, DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType, AsyncSaveResponse

import engines
from engines.hosts import dcp
from engines.torch_private import dcp_fsspec_reader, dcp_fsspec_writer
from tests.engines.support import data_bytes

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an existing")
EITHER = pytest.mark.parametrize("saver", [dcp, torch_dcp], ids=["ours", "written by DCP"])


@dataclasses.dataclass
class Progress:
    epoch: int


class Position:
    def __init__(self, at):
        self.at = at

    def state_dict(self):
        return {"at": self.at, "blob": io.BytesIO(bytes([self.at]))}

    def load_state_dict(self, state):
        self.at = state["at"] + state["blob"].getvalue()[0]


def varied(seed):
    torch.manual_seed(seed)
    return {
        "model": nn.BatchNorm1d(3),
        "position": Position(seed),
        "nested": {"a": {"w": torch.randn(2, 3), "n": seed}, "list": [torch.randn(2), {"x": str(seed)}]},
        "values": [seed] * seed,
        "pair": (seed, torch.randn(seed)),
        "window": collections.deque([seed], maxlen=seed),
        "progress": Progress(seed),
        "nothing": None,
        "empty": torch.empty(0, 2),
    }


@EITHER
def test_a_saved_number_takes_the_place_of_a_tensor(saver, tmp_path):
    saver.save({"step": 3}, checkpoint_id=tmp_path)
    dcp.load(live := {"step": torch.tensor(0)}, checkpoint_id=tmp_path)
    assert repr(live) == "{'step': 3}"


def test_signatures_and_other_names_are_torchs():
    for name in ("save", "async_save", "load", "save_state_dict", "load_state_dict"):
        ours, torchs = (inspect.signature(getattr(module, name)).parameters for module in (dcp, torch_dcp))
        assert {key: p.default for key, p in ours.items()} == {key: p.default for key, p in torchs.items()}
    from engines.hosts.dcp import CheckpointException, FileSystemReader

    assert (FileSystemReader, CheckpointException) == (
        torch_dcp.FileSystemReader,
        torch_dcp.CheckpointException,
    )
    assert dcp.state_dict.get_state_dict is get_state_dict
    assert dcp.state_dict_saver.save is dcp.save
    assert dcp.state_dict_saver.AsyncCheckpointerType is AsyncCheckpointerType
    assert dcp.metadata is torch_dcp.metadata
    assert not hasattr(dcp, "no_such_name")


@EITHER
def test_a_load_leaves_what_torchs_leaves(saver, tmp_path):
    saved, ours, torchs = varied(2), varied(5), varied(5)
    saved["model"](torch.randn(4, 3))
    returned = saver.save(saved, checkpoint_id=tmp_path / "a")
    expected = torch_dcp.save(saved, checkpoint_id=tmp_path / "b")
    nested, weight = ours["nested"], ours["nested"]["a"]["w"]
    dcp.load(ours, checkpoint_id=tmp_path / "a")
    torch_dcp.load(torchs, checkpoint_id=tmp_path / "b")
    assert ours["nested"] is nested and nested["a"]["w"] is weight
    assert ours.pop("position").at == torchs.pop("position").at == 4
    assert repr(ours.pop("model").state_dict()) == repr(torchs.pop("model").state_dict())
    assert repr(ours) == repr(torchs)
    assert returned.state_dict_metadata == expected.state_dict_metadata
    assert pickle.loads(pickle.dumps(returned)).planner_data == expected.planner_data


@EITHER
def test_nested_and_dotted_keys_load_each_other_and_dtypes_convert(saver, tmp_path):
    saver.save({"a": {"b.c": torch.arange(3), "n": 1}, "d.e": torch.ones(2)}, checkpoint_id=tmp_path)
    state = {"a.b": {"c": torch.zeros(3)}, "a.n": 0, "d": {"e": torch.zeros(2, dtype=torch.bfloat16)}}
    dcp.load(state, dcp.FileSystemReader(tmp_path))
    assert (state["a.b"]["c"].tolist(), state["a.n"], state["d"]["e"].tolist()) == ([0, 1, 2], 1, [1, 1])


@EITHER
def test_partial_loads_and_misfits(saver, tmp_path):
    saver.save({"w": torch.ones(2), "other": torch.ones(1)}, checkpoint_id=tmp_path)
    state = {"w": torch.zeros(2), "new": {"x": 3}}
    with pytest.raises(dcp.CheckpointException, match=r"Missing key in checkpoint state_dict: new\.x"):
        dcp.load(state, checkpoint_id=tmp_path)
    assert not state["w"].any()
    partial = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(state, checkpoint_id=tmp_path, planner=partial)
    assert state["w"].all() and state["new"] == {"x": 3}
    with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
        dcp.load({"w": torch.zeros(3)}, checkpoint_id=tmp_path, planner=partial)
    with pytest.raises(dcp.CheckpointException, match="other"):
        dcp.load({"other": 1}, checkpoint_id=tmp_path)


def test_keys_that_are_no_strings_and_inner_objects_load_in_place(tmp_path):
    def make(lr, milestones):
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=lr)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones)
        return {"scheduler": scheduler, "inner": {"optimizer": optimizer}}

    dcp.save(make(0.5, [3, 3]), checkpoint_id=tmp_path)
    dcp.load(state := make(0.1, [3]), checkpoint_id=tmp_path)
    assert state["scheduler"].milestones == {3: 2}
    assert state["scheduler"].optimizer.param_groups[0]["lr"] == 0.5


def test_an_optimizer_that_has_no_state_yet_is_not_passed_over_in_silence(tmp_path):
    model = nn.Linear(2, 2)
    model(torch.ones(2)).sum().backward()
    (optimizer := torch.optim.Adam(model.parameters())).step()
    dcp.save({"optimizer": optimizer}, checkpoint_id=tmp_path)
    with pytest.warns(engines.CheckpointWarning, match=r"optimizer\.state is empty here"):
        dcp.load({"optimizer": torch.optim.Adam(model.parameters())}, checkpoint_id=tmp_path)


def test_unflattened_values_are_replaced_whole(tmp_path):
    state = {"d": {"a": torch.ones(1), "b": 2}}
    dcp.save(state, checkpoint_id=tmp_path, planner=dcp.DefaultSavePlanner(flatten_state_dict=False))
    state = {"d": {}}
    dcp.load(state, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(flatten_state_dict=False))
    assert state == {"d": {"a": torch.ones(1), "b": 2}}


def test_checkpoints_pass_between_the_stand_in_and_a_checkpointer(tmp_path):
    def make():
        model = nn.Linear(2, 2)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    first, second, third = make(), make(), make()
    first["model"](torch.ones(2)).sum().backward()
    first["optimizer"].step()
    with engines.Checkpointer(tmp_path) as checkpointer:
        path = checkpointer.save(1, first).path
    named = dict(zip(second, get_state_dict(*second.values()), strict=True))
    dcp.load(named, checkpoint_id=path)
    set_state_dict(*second.values(), model_state_dict=named["model"], optim_state_dict=named["optimizer"])
    dcp.save(dict(zip(second, get_state_dict(*second.values()), strict=True)), checkpoint_id=tmp_path / "b")
    with engines.FolderWriter() as folders:
        folders.load(third, tmp_path / "b")
    assert torch.equal(third["model"].weight, first["model"].weight)
    torch.testing.assert_close(*(state["optimizer"].state_dict()["state"] for state in (first, third)))


def test_torchs_own_helpers_and_planners_read_our_folders(tmp_path):
    class Renaming(dcp.DefaultLoadPlanner):
        def set_up_planner(self, state_dict, metadata=None, is_coordinator=False):
            super().set_up_planner({"model": state_dict}, metadata, is_coordinator)

    state = {"model": {"w": torch.arange(6.0).view(2, 3), "at": Progress(1)}, "step": 4}
    dcp.save(state, writer := dcp.FileSystemWriter(tmp_path / "a"))
    metadata = (reader := dcp.FileSystemReader(tmp_path / "a")).read_metadata()
    assert metadata.state_dict_metadata["model.w"].size == (2, 3)
    assert (metadata.storage_meta.save_id, metadata.storage_meta.load_id) == (writer.save_id, reader.load_id)
    assert _load_state_dict_from_keys("step", checkpoint_id=tmp_path / "a") == {"step": 4}
    dcp_to_torch_save(tmp_path / "a", tmp_path / "whole.pt")
    assert torch.equal(torch.load(tmp_path / "whole.pt")["model"]["w"], state["model"]["w"])
    dcp.load(live := {"w": torch.zeros(2, 3), "at": Progress(0)}, reader, planner=Renaming())
    assert torch.equal(live["w"], state["model"]["w"]) and live["at"] == Progress(1)


def test_default_planners_are_left_as_torch_leaves_them(tmp_path):
    def left_by(module, path):
        saving, loading = dcp.DefaultSavePlanner(), dcp.DefaultLoadPlanner()
        writer, reader = dcp.FileSystemWriter(path), dcp.FileSystemReader(path)
        state = {"a": {"w": torch.ones(2).double(), "n": 1}, "unread": [torch.ones(3)]}
        module.save(state, storage_writer=writer, planner=saving)
        live = {"a": {"w": torch.zeros(2), "n": 0, "empty": {}}}
        module.load(live, storage_reader=reader, planner=loading)
        about = loading.metadata.storage_meta
        assert (about.save_id, about.load_id) == (writer.save_id, reader.load_id)
        assert loading.state_dict["a.w"] is live["a"]["w"] and loading.original_state_dict["a"] is live["a"]
        return list(loading.state_dict), [
            (p.mappings, p.is_coordinator, p.metadata.planner_data, p.metadata.state_dict_metadata)
            for p in (saving, loading)
        ]

    assert left_by(dcp, tmp_path / "ours") == left_by(torch_dcp, tmp_path / "torchs")


def test_what_cannot_be_honoured_is_refused_by_name(tmp_path):
    class MyPlanner(dcp.DefaultSavePlanner):
        pass

    class Cipher(_extension.ZStandard):
        def get_descriptor(self):
            return "stream.cipher/1"

    for name, arguments in {
        "MyPlanner": {"planner": MyPlanner(), "checkpoint_id": tmp_path},
        "HuggingFaceStorageWriter": {"storage_writer": dcp.HuggingFaceStorageWriter(str(tmp_path))},
        "Cipher": {"storage_writer": dcp.FileSystemWriter(tmp_path, _extensions=[Cipher()])},
    }.items():
        for call in (dcp.save, dcp.async_save):
            with pytest.raises(engines.ConfigError, match=name):
                call({"w": torch.ones(1)}, **arguments)
    with pytest.raises(RuntimeError, match="Cannot detect"):
        dcp.save({}, checkpoint_id="abc://abc")
    with pytest.raises(engines.SaveFailed, match=r"joined by dots: a\.b"):
        dcp.save({"a": {"b": 1}, "a.b": 2}, checkpoint_id=tmp_path)
    for keys in ({"keep_last": 1}, {"snapshot": "lazy"}, {"on_failure": "warn"}, {"writter": "fast"}):
        with pytest.raises(engines.ConfigError):
            dcp.configure(**keys)
    assert not list(tmp_path.glob("*"))


def test_the_zstandard_extension_compresses_that_save_alone(tmp_path):
    state = {"w": torch.randn(100_000).bfloat16()}
    for name, extensions in {"zstd": [_extension.ZStandard()], "plain": None}.items():
        writer = dcp.FileSystemWriter(tmp_path / name, _extensions=extensions)
        dcp.async_save(state, storage_writer=writer).result()
        dcp.load(live := {"w": torch.zeros_like(state["w"])}, checkpoint_id=tmp_path / name)
        assert torch.equal(live["w"], state["w"])
    assert data_bytes(tmp_path / "zstd") < 160_000 < 200_000 < data_bytes(tmp_path / "plain")


def test_overwriting_either_kind(tmp_path, monkeypatch):
    def loaded():
        dcp.load(state := {"n": None}, checkpoint_id=tmp_path)
        return state["n"]

    for number, saver in enumerate([torch_dcp, dcp, dcp, torch_dcp, dcp]):
        saver.save({"n": number}, checkpoint_id=tmp_path)
        with pytest.raises(dcp.CheckpointException, match="Checkpoint already exists"):
            dcp.save({"n": -1}, dcp.FileSystemWriter(tmp_path, overwrite=False))
        assert loaded() == number
    assert not [*tmp_path.glob("*.distcp"), *tmp_path.glob(".metadata")]
    torch_dcp.save({"n": 8}, checkpoint_id=tmp_path)
    monkeypatch.setattr(dcp.folders, "remove_dcp_files", lambda folder: None)  # As if killed before that.
    dcp.save({"n": 9}, checkpoint_id=tmp_path)
    assert loaded() == 9


def test_damage_and_absence_are_errors_of_both_families(tmp_path):
    with pytest.raises(engines.CheckpointNotFound):
        dcp.load({}, checkpoint_id=tmp_path)
    dcp.save({"w": torch.ones(9)}, checkpoint_id=tmp_path)
    (file,) = tmp_path.glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"\0")
    with pytest.raises(engines.CorruptCheckpoint) as caught:
        dcp.load({"w": torch.zeros(9)}, checkpoint_id=tmp_path)
    assert isinstance(caught.value, dcp.CheckpointException) and list(caught.value.failures) == [0]
    assert isinstance(copy.deepcopy(caught.value), engines.CorruptCheckpoint)


class Harmful:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_code_from_a_dcp_folder_is_run(tmp_path):
    torch_dcp.save({"w": torch.ones(1), "x": Harmful(tmp_path / "ran")}, checkpoint_id=tmp_path)
    with pytest.raises(engines.CheckpointError, match=r"x in .* is a pickled .*open"):
        dcp.load(state := {"w": torch.zeros(1), "x": None}, checkpoint_id=tmp_path)
    assert not state["w"].any()
    dcp.load({"w": state["w"]}, checkpoint_id=tmp_path)
    assert state["w"].all()
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Harmful(tmp_path / "ran")))
    with pytest.raises(engines.CheckpointError, match="refused"):
        dcp.load(state, checkpoint_id=tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["zstd", "safetensors", "hugging face"])
def test_dcps_other_writers_load(kind, tmp_path):
    state, reader = {"w": torch.randn(4, 3), "s": torch.tensor(2)}, dcp.FileSystemReader(tmp_path)
    if kind == "hugging face":
        writer, reader = (
            dcp.HuggingFaceStorageWriter(str(tmp_path)),
            dcp.HuggingFaceStorageReader(str(tmp_path)),
        )
    elif kind == "zstd":
        writer = dcp.FileSystemWriter(tmp_path, _extensions=[_extension.ZStandard()])
    else:
        writer = dcp.FileSystemWriter(tmp_path, serialization_format=dcp.filesystem.SerializationFormat(kind))
    torch_dcp.save(state, storage_writer=writer)
    dcp.load(live := {key: torch.zeros_like(value) for key, value in state.items()}, reader)
    torch.testing.assert_close(live, state, rtol=0, atol=0)


@EITHER
def test_an_object_store(saver, s3):
    saver.save({"w": torch.ones(3), "n": 2}, storage_writer=dcp_fsspec_writer()(s3.url, **s3.options))
    dcp.load(state := {"w": torch.zeros(3), "n": 0}, dcp_fsspec_reader()(s3.url, **s3.options))
    assert state["w"].all() and state["n"] == 2
    dcp.configure(storage_options=s3.options)
    dcp.load(state := {"n": 0}, checkpoint_id=s3.url)
    dcp.async_save({"n": state["n"] + 1}, checkpoint_id=s3.url).result()
    dcp.load(state, checkpoint_id=s3.url)
    assert state == {"n": 3}


@pytest.mark.parametrize(
    ("kind", "configured", "engine"),
    [("thread", None, "pinned"), ("process", None, "decoupled"), ("process", "pinned", "pinned")],
)
def test_the_future_ends_with_the_commit(kind, configured, engine, tmp_path, faults):
    dcp.configure(**({"writer": configured} if configured else {}))
    state = {"w": torch.ones(5), "history": [1]}
    faults.hold()
    future = dcp.async_save(
        state, checkpoint_id=tmp_path / "a", async_checkpointer_type=AsyncCheckpointerType(kind)
    )
    state["w"].zero_(), state["history"].append(2)
    faults.await_held()
    assert isinstance(future, concurrent.futures.Future) and not future.done() and not future.cancel()
    faults.mend()
    assert list(future.result().state_dict_metadata) == ["w", "history"]
    with engines.open_checkpoint(tmp_path / "a") as saved:
        assert saved.summary.engine == engine
        assert saved.read(saved.tree())["w"].all() and saved.tree()["history"] == [1]


def test_a_failure_is_in_the_future_and_later_saves_go_on(tmp_path, faults):
    faults.fail("/a/")
    (tmp_path / "file").touch()
    futures = [dcp.async_save({"w": torch.ones(1)}, checkpoint_id=tmp_path / n) for n in ("a", "file", "b")]
    with pytest.raises(dcp.CheckpointException, match="No space"):
        futures[0].result()
    assert futures[2].exception() is None
    with pytest.raises(engines.SaveFailed, match="is a file"):  # Nobody has asked for that one.
        dcp.close()


def test_stagers(tmp_path):
    class Doubling(BlockingAsyncStager):
        def stage(self, state_dict):
            return {key: 2 * value for key, value in state_dict.items()}

    state = {"w": torch.ones(1 << 20)}
    dcp.async_save(state, checkpoint_id=tmp_path, async_stager=Doubling()).result()
    assert engines.load(tmp_path)["w"].eq(2).all()
    stager = DefaultStager(StagingOptions(False, False, True, False))
    for wait in (lambda r: r.staging_completion.result(), lambda _: stager.synchronize_staging()):
        response = dcp.async_save(state, checkpoint_id=tmp_path, async_stager=stager)
        wait(response)
        state["w"] += 1
        assert isinstance(response, AsyncSaveResponse) and response.upload_completion.result()
        assert torch.equal(engines.load(tmp_path)["w"], state["w"] - 1)
    stager.close()


@pytest.mark.slow
def test_the_exit_finishes_a_save_and_reports_a_failure_that_nobody_saw(tmp_path):
    script = """
import torch
from engines.hosts import dcp
open("file", "w").close()
dcp.async_save({"w": torch.ones(9)}, checkpoint_id="file")
dcp.async_save({"w": torch.ones(1 << 22)}, checkpoint_id="last")
"""
    ended = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 1 and "is a file" in ended.stderr and "Traceback" not in ended.stderr
    assert engines.load(tmp_path / "last")["w"].all()
