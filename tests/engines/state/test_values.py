"""Everyday values, and objects inside objects, against what `torch.save` and `load_state_dict` restore."""

import argparse
import collections
import copy
import dataclasses
import enum
import functools
import io
import json
import random
import threading
import typing
import uuid

import numpy as np
import pydantic
import pytest
import torch
from omegaconf import DictConfig, ListConfig, OmegaConf
from torch import nn
from torch.optim import lr_scheduler

import engines
from engines.cli.program import main
from engines.convert import export_checkpoint
from engines.state import codecs
from engines.testing import run_ranks

pytestmark = pytest.mark.filterwarnings("error::engines.CheckpointWarning")


@pytest.fixture(autouse=True)
def without_lightning_s_codecs(monkeypatch):
    """Its host registers its own for OmegaConf, for the whole process."""
    for cls in (DictConfig, ListConfig):
        monkeypatch.delitem(codecs._by_type, cls, raising=False)


class Phase(enum.Enum):
    WARM = "warm"
    MAIN = "main"


class Level(enum.IntEnum):
    LOW = 0
    HIGH = 1


class Flags(enum.Flag):
    A = enum.auto()
    B = enum.auto()


class Activation(enum.Enum):
    RELU = (nn.ReLU,)
    TANH = (nn.Tanh,)


class Record(typing.NamedTuple):
    step: int
    phase: Phase


@dataclasses.dataclass(frozen=True, slots=True)
class Shard:
    name: str
    offset: int = 0


@dataclasses.dataclass
class Progress:
    epoch: int = 0
    phase: Phase = Phase.WARM
    best: Record | None = None
    shards: list[Shard] = dataclasses.field(default_factory=list)
    tokens: int = dataclasses.field(default=0, init=False)

    @functools.cached_property
    def label(self):
        return f"epoch {self.epoch}"


class Rates(pydantic.BaseModel, frozen=True):
    lr: float = pydantic.Field(0.1, alias="learning_rate")


class Settings(pydantic.BaseModel, extra="allow"):
    width: int = 1
    rates: Rates = Rates()
    level: Level = Level.LOW
    _calls: int = 0

    @pydantic.field_validator("width")
    @classmethod
    def doubled(cls, width):
        return 2 * width


class Attributes(dict):
    __getattr__ = dict.__getitem__


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def progress():
    made = Progress(3, Phase.MAIN, Record(2, Phase.WARM), [Shard("a", 4), Shard("b")])
    made.tokens = 9
    return made


def settings():
    made = Settings(width=4, rates=Rates(learning_rate=0.5), level=Level.HIGH, note="x")
    made._calls = 7
    return made


@pytest.fixture
def resumed(tmp_path):
    def resume(saved, live, **options):
        with engines.FolderWriter() as writer:
            writer.save(saved, tmp_path / "saved")
            writer.load(live, tmp_path / "saved", **options)
        return live

    return resume


# What is saved, what stands in its place at the resume, and what a reader without the class gets.
VALUES = {
    "enum": (lambda: Phase.MAIN, lambda: Phase.WARM, "main"),
    "false enum": (lambda: Level.LOW, lambda: Level.HIGH, 0),
    "flags": (lambda: Flags.A | Flags.B, lambda: Flags(0), 3),
    "enum of classes": (lambda: Activation.TANH, lambda: Activation.RELU, "TANH"),
    "named tuple": (lambda: Record(4, Phase.MAIN), lambda: Record(0, Phase.WARM), (4, "main")),
    "frozen": (lambda: Shard("b", 3), lambda: Shard("a"), {"name": "b", "offset": 3}),
    "dataclass": (
        progress,
        Progress,
        {
            "epoch": 3,
            "phase": "main",
            "best": (2, "warm"),
            "shards": [{"name": "a", "offset": 4}, {"name": "b", "offset": 0}],
            "tokens": 9,
        },
    ),
    "pydantic": (settings, Settings, {"width": 8, "rates": {"lr": 0.5}, "level": 1, "note": "x"}),
    "omegaconf": (
        lambda: OmegaConf.create({"a": {"b": [1, 2]}, "c": "${a.b}", "d": "???"}),
        lambda: OmegaConf.create({"a": {"b": [0], "old": 1}}, flags={"readonly": True, "struct": True}),
        {"a": {"b": [1, 2]}, "c": "${a.b}", "d": "???"},
    ),
    "omegaconf list": (lambda: OmegaConf.create([1, {"a": 2}]), lambda: OmegaConf.create([]), [1, {"a": 2}]),
    "dict subclass": (lambda: Attributes(a=1), lambda: Attributes(b=2), {"a": 1}),
    "keys": (
        lambda: {Phase.MAIN: 1, Shard("a"): 2},
        lambda: {Phase.WARM: Shard("")},
        {"main": 1, ("a", 0): 2},
    ),
    "set": (lambda: {Shard("a"), Shard("b")}, lambda: {Shard("c")}, {("a", 0), ("b", 0)}),
    "longer list": (lambda: [Level.HIGH, Level.LOW], lambda: [Level.LOW], [1, 0]),
    "namespace": (
        lambda: argparse.Namespace(phase=Phase.MAIN),
        lambda: argparse.Namespace(phase=Phase.WARM),
        argparse.Namespace(phase="main"),
    ),
    "uuid": (lambda: uuid.UUID(int=5), uuid.uuid4, uuid.UUID(int=5)),
}


@pytest.mark.parametrize("name", VALUES)
def test_a_value_comes_back_as_its_live_type_and_as_plain_data_without_one(name, resumed, tmp_path):
    saved, live, plain = VALUES[name]
    state = resumed({"own": saved(), "held": Holder(saved())}, {"own": live(), "held": Holder(live())})
    for value in (state["own"], state["held"].value):
        assert value == saved() and repr(sorted(repr(value))) == repr(sorted(repr(saved())))
    loaded = engines.load(tmp_path / "saved")
    assert loaded == {"own": plain, "held": {"value": plain}} and type(loaded["own"]) is type(plain)
    with engines.open_checkpoint(tmp_path / "saved") as checkpoint:
        assert checkpoint.summary.version == 2


@pytest.mark.parametrize("make", [lambda: Phase.MAIN, lambda: Record(1, Phase.MAIN), lambda: Shard("a", 1)])
def test_plain_data_that_was_saved_again_is_made_into_the_live_type(make, resumed, tmp_path):
    engines.save({"value": make()}, tmp_path / "first")
    live = {Phase: Phase.WARM, Record: Record(0, Phase.WARM), Shard: Shard("")}[type(make())]
    assert repr(resumed(engines.load(tmp_path / "first"), {"value": live})["value"]) == repr(make())


def test_what_the_user_holds_is_changed_in_place(resumed):
    def state(n):
        return {
            "nested": {"inner": {"epoch": n}, f"only {n}": n, "losses": [0.5] * n, "seen": {n}},
            "namespace": argparse.Namespace(epoch=n),
            "counts": collections.Counter(a=n),
            "window": collections.deque([n], 3),
            "array": np.full(2, n),
            "progress": progress() if n == 3 else Progress(),
            "settings": settings() if n == 3 else Settings(),
            "config": OmegaConf.create({"optimizer": {"lr": n}}),
        }

    held = state(1)
    inner, losses, node = held["nested"]["inner"], held["nested"]["losses"], held["config"].optimizer
    assert held["progress"].label == "epoch 0"
    live = resumed(state(3), dict(held))
    assert all(live[key] is held[key] for key in held)
    assert held.pop("array").tolist() == [3, 3]
    assert held == {key: value for key, value in state(3).items() if key != "array"}
    assert (inner, losses, node.lr, held["progress"].label) == ({"epoch": 3}, [0.5] * 3, 3, "epoch 3")


def test_one_live_value_in_two_places_gets_what_each_saved(resumed):
    shared, same = {"loss": None}, []
    saved = {"best": {"loss": 1}, "last": {"loss": 2}, "a": [1], "b": [1]}
    live = resumed(saved, {"best": shared, "last": shared, "a": same, "b": same})
    assert live == saved and live["a"] is live["b"] is same


def test_a_plain_dict_that_was_stored_before_is_still_version_1(tmp_path):
    engines.save({"progress": {"epoch": 1}, "outer": Holder(Holder(1))}, tmp_path)
    with engines.open_checkpoint(tmp_path) as checkpoint:
        assert checkpoint.summary.version == 1


GENERATORS = {
    "python": (random.Random, lambda generator: generator.gauss()),
    "legacy": (np.random.RandomState, lambda generator: generator.randn()),
    "legacy pcg": (lambda seed: np.random.RandomState(np.random.PCG64(seed)), lambda made: made.randn()),
    "spawning": (np.random.default_rng, lambda generator: generator.spawn(1)[0].random()),
    **{
        name: (
            lambda seed, name=name: np.random.Generator(getattr(np.random, name)(seed)),
            lambda generator: generator.random(dtype=np.float32),
        )
        for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
    },
    "stream": (lambda seed: io.BytesIO(bytes(range(seed, 9 * seed))), lambda stream: stream.read(1)),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_a_generator_goes_on_where_it_was(name, resumed, tmp_path):
    if name == "spawning" and np.__version__.startswith("1."):
        pytest.skip("NumPy 1 gives no way to set a live generator's seed sequence")
    make, draw = GENERATORS[name]
    first, second = make(1), make(2)
    draw(first)
    live = resumed({"own": first, "held": Holder(first)}, {"own": second, "held": Holder(None)})
    expected = [draw(first) for _ in range(3)]
    for generator in (second, live["held"].value, engines.load(tmp_path / "saved")["own"]):
        assert [draw(generator) for _ in range(3)] == expected


def test_a_hugging_face_config(resumed, tmp_path):
    transformers = pytest.importorskip("transformers")
    saved = {
        "config": transformers.CLIPConfig(
            text_config={"hidden_size": 64}, id2label={0: "a"}, dtype="bfloat16"
        ),
        "generation": transformers.GenerationConfig(max_length=7),
    }
    held = {"config": transformers.CLIPConfig(), "generation": transformers.GenerationConfig()}
    resumed(saved, dict(held))
    assert {key: value.to_dict() for key, value in held.items()} == {k: v.to_dict() for k, v in saved.items()}
    plain = engines.load(tmp_path / "saved")["config"]
    assert (plain["model_type"], plain["text_config"]["hidden_size"]) == ("clip", 64)


@dataclasses.dataclass
class Bundle:
    model: nn.Module
    total: torch.Tensor
    history: torch.Tensor


def test_a_dataclass_may_hold_models_and_tensors_that_grow(resumed):
    saved, live = (Bundle(nn.Linear(2, 2), torch.full((2,), n), torch.ones(n)) for n in (3, 1))
    model, total = live.model, live.total
    resumed({"bundle": saved}, {"bundle": live})
    assert live.model is model and torch.equal(model.weight, saved.model.weight)
    assert live.total is total and total.tolist() == [3, 3] and live.history.tolist() == [1, 1, 1]


def test_enums_as_the_keys_of_entries_and_of_tensors(resumed):
    saved, live = ({Phase.MAIN: {Level.HIGH: torch.full((2,), n)}} for n in (1, 0))
    assert resumed(saved, live)[Phase.MAIN][Level.HIGH].tolist() == [1, 1]


def test_an_object_gets_the_classes_of_its_own_module_where_it_has_no_instance_yet(resumed):
    records = [Record(1, Phase.MAIN), progress()]
    assert repr(resumed({"log": Holder(records)}, {"log": Holder([])})["log"].value) == repr(records)


def test_a_class_that_the_live_state_does_not_show_gives_plain_data_and_a_warning(resumed):
    with pytest.warns(engines.CheckpointWarning, match="Shard under shard.*plain data"):
        assert resumed({"shard": Shard("a")}, {"shard": None}) == {"shard": {"name": "a", "offset": 0}}


def test_a_class_that_has_changed(resumed):
    renamed = dataclasses.make_dataclass("Part", ["name", "offset"])
    assert resumed({"x": Shard("a", 1)}, {"x": renamed("", 0)})["x"] == renamed("a", 1)
    grown = dataclasses.make_dataclass("Shard", ["name", "offset", "size"])
    with pytest.warns(engines.CheckpointWarning, match="has no size"):
        assert resumed({"x": Shard("a", 1)}, {"x": grown("", 0, 5)})["x"] == grown("a", 1, 5)
    live = {
        "epoch": {"n": 0},
        "x": dataclasses.make_dataclass("Other", ["n"])(0),
        "phase": enum.Enum("Phase", "OTHER").OTHER,
    }
    before = copy.deepcopy(live)
    with pytest.raises(engines.StateMismatch, match=r"(?s)x: a Other here, but a Shard.*phase: .*no Phase"):
        resumed({"epoch": {"n": 1}, "x": Shard("a"), "phase": Phase.MAIN}, live)
    assert live == before


def test_a_codec_gets_the_objects_in_its_value_and_may_be_missing(resumed, tmp_path, monkeypatch):
    class Box:
        def __init__(self, content):
            self.content = content

    for table in ("_by_type", "_by_name"):
        monkeypatch.setattr(codecs, table, dict(getattr(codecs, table)))
    engines.register_codec(
        Box, lambda box: [box.content, torch.ones(1)], lambda parts: Box(parts[0]), name="box"
    )
    assert resumed({"box": Box(Phase.MAIN)}, {"box": Box(Phase.WARM)})["box"].content is Phase.MAIN
    monkeypatch.undo()
    with pytest.warns(engines.CheckpointWarning, match="No codec is registered for box"):
        assert engines.load(tmp_path / "saved") == {"box": ["main", torch.ones(1)]}
    with engines.FolderWriter() as writer, pytest.raises(engines.StateMismatch, match="register_codec"):
        writer.load({"box": Box(None)}, tmp_path / "saved")


def test_the_command_and_an_export_give_plain_data(tmp_path, capsys):
    state = {
        "model": nn.Linear(1, 1),
        "progress": progress(),
        "id": uuid.UUID(int=1),
        "rng": random.Random(1),
    }
    for name in "ab":
        engines.save(state, tmp_path / name)
    export_checkpoint(tmp_path / "a", tmp_path / "out.pt", to="torch")
    exported = torch.load(tmp_path / "out.pt", weights_only=True)
    assert exported["progress"] == VALUES["dataclass"][2]
    assert (exported["id"], exported["rng"]) == (str(state["id"]), state["rng"].getstate())
    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]) == 0
    capsys.readouterr()
    assert main(["inspect", str(tmp_path / "a"), "--json"]) == 0
    assert "progress" in json.dumps(json.loads(capsys.readouterr().out))


def test_one_error_lists_all_that_cannot_be_stored(tmp_path):
    state = {
        "a": len,
        "b": [1, threading.Lock()],
        "c": Holder(Shard(print)),
        "d": torch.ones(1, device="meta"),
    }
    with pytest.raises(engines.SaveFailed) as caught:
        engines.save(state, tmp_path)
    assert [line.split()[0] for line in str(caught.value).splitlines()] == ["a", "b/1", "c/value/name", "d"]


class WarmUp(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, then):
        self.then = then
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * (self.last_epoch + 1) / 3 for rate in self.base_lrs]

    def step(self):
        return self.then[0].step() if self.last_epoch >= 2 else super().step()


@pytest.mark.parametrize("stop", [1, 4])
def test_a_scheduler_inside_a_scheduler_is_loaded_in_place(stop, resumed):
    def start():
        optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=1.0)
        return {"optimizer": optimizer, "scheduler": WarmUp(optimizer, [lr_scheduler.StepLR(optimizer, 3)])}

    def rates(state, steps):
        for _ in range(steps):
            state["optimizer"].step(), state["scheduler"].step()
            yield state["optimizer"].param_groups[0]["lr"]

    first, second = start(), start()
    list(rates(first, stop))
    inner = second["scheduler"].then[0]
    assert resumed(first, second)["scheduler"].then[0] is inner
    assert list(rates(second, 6)) == list(rates(first, 6))


def test_a_module_inside_an_object_is_loaded_in_place_and_an_absent_one_is_reported(resumed):
    saved, model = {"ema": Holder(nn.Linear(2, 2))}, nn.Linear(2, 2)
    assert resumed(saved, {"ema": Holder(model)})["ema"].value is model
    assert torch.equal(model.weight, saved["ema"].value.weight)
    with pytest.warns(engines.CheckpointWarning, match="ema/value was a Linear"):
        resumed(saved, {"ema": Holder(None)})


def test_an_object_in_a_namespace_in_an_object_is_loaded_in_place(resumed):
    inner = Holder(0)
    live = resumed(*({"outer": Holder(argparse.Namespace(inner=each))} for each in (Holder(1), inner)))
    assert live["outer"].value.inner is inner and inner.value == 1


def _own_values(folder):
    rank = torch.distributed.get_rank()

    def state(n):
        own = {"shard": Shard("a", n * rank), "rng": np.random.default_rng(n + rank)}
        return {"own": engines.PerRank(own), "same": Progress(n), "rng": np.random.RandomState(n)}

    with engines.Checkpointer(folder) as checkpointer:
        checkpointer.save(1, saved := state(5))
        checkpointer.resume(live := state(0))
    assert live["same"] == saved["same"] and live["rng"].rand() == saved["rng"].rand()
    assert live["own"].value["rng"].random() == saved["own"].value["rng"].random()
    return live["own"].value["shard"].offset


def test_on_several_ranks(tmp_path):
    assert run_ranks(_own_values, 2, tmp_path) == [0, 5]


class Cache(collections.OrderedDict):
    def __init__(self, size, keys):
        self.size = size
        super().__init__(dict.fromkeys(keys, size))

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        while len(self) > self.size:
            self.popitem(last=False)


class ReadOnly(dict):
    def __setitem__(self, *_):
        raise TypeError("read-only")

    __delitem__ = __setitem__


def test_a_dict_subclass_gets_its_order_back_whatever_its_methods_need(tmp_path):
    with engines.Checkpointer(tmp_path, writer="fast") as checkpointer:
        checkpointer.save(1, {"cache": Cache(3, "acb"), "fixed": ReadOnly(a=1, b=2)})
        checkpointer.resume({"cache": (cache := Cache(2, "ab")), "fixed": (fixed := ReadOnly(c=0, a=0))})
    assert (cache.size, list(cache.items())) == (3, [("a", 3), ("c", 3), ("b", 3)])
    assert list(fixed.items()) == [("a", 1), ("b", 2)]


@dataclasses.dataclass
class Averaging:
    average: torch.nn.Module | None = None


def test_a_field_whose_object_is_yet_to_be_made_brings_a_warning(tmp_path):
    with engines.Checkpointer(tmp_path, writer="fast") as checkpointer:
        checkpointer.save(1, {"run": Averaging(torch.nn.Linear(1, 1))})
        with pytest.warns(engines.CheckpointWarning, match="run/average was a Linear, and there is none"):
            checkpointer.resume({"run": Averaging()})
