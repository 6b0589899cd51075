import argparse
import collections
import datetime
import decimal
import fractions
import pathlib
import pickle
import tempfile

import numpy as np
import pytest
import safetensors
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import engines
from engines.state.tensors import TORCH_DTYPES
from tests.engines.support import ENGINES, assert_same, data_bytes, data_files


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from(list(TORCH_DTYPES.values())))
    shape = draw(st.lists(st.integers(0, 5), max_size=4))
    steps = [draw(st.integers(0, 7)) for _ in shape] if draw(st.booleans()) else torch.empty(shape).stride()
    offset = draw(st.integers(0, 3))
    count = offset + 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, steps, strict=True))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    memory = torch.randint(2 if dtype == torch.bool else 256, (count * dtype.itemsize,), generator=generator)
    return memory.to(torch.uint8).view(dtype).as_strided(shape, steps, offset)


text = st.text(st.characters(), max_size=6) | st.sampled_from(
    ["a/b", "%", "[1]", "__metadata__", "1", "\udc80"]
)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | text | st.binary(max_size=5)
keys = scalars | st.tuples(scalars, scalars)
states = st.recursive(
    tensors() | scalars,
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(keys, inner, max_size=4)
        | st.dictionaries(text, inner, max_size=3).map(collections.OrderedDict)
    ),
    max_leaves=12,
)


@pytest.mark.parametrize("writer", ENGINES)
def test_nested_states_of_every_dtype_shape_stride_and_key_type_come_back_the_same(writer):
    with engines.FolderWriter(writer=writer) as folders, tempfile.TemporaryDirectory() as path:

        @settings(derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck))
        @given(states, st.lists(tensors(), max_size=6))
        def check(state, more):
            folders.save((state, more), path).wait()
            assert_same(engines.load(path), (state, more))
            for file in data_files(path):
                if file.suffix == ".pt":
                    assert torch.load(file, weights_only=True)
                else:
                    with safetensors.safe_open(file, "pt") as opened:
                        assert [opened.get_tensor(key) for key in opened.keys()]  # noqa: SIM118

        check()


def test_values_of_the_standard_library_numpy_and_torch(tmp_path):
    state = {
        "counter": collections.Counter({3: 1, 8: 2}),
        "defaults": collections.defaultdict(list, a=[torch.ones(2)]),
        "window": collections.deque([1.5, torch.zeros(1)], maxlen=5),
        "sets": [{1, 2}, frozenset({"a"})],
        "numbers": [10**40, -(10**40), 2j, decimal.Decimal("1.10"), fractions.Fraction(1, 3), -0.0],
        "bytes": bytearray(b"\0\xff"),
        "ranges": [range(1, 9, 2), slice(None, 3)],
        "path": pathlib.Path("a/b"),
        "arguments": argparse.Namespace(lr=0.1, out=pathlib.Path("x")),
        "times": [
            datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC),
            datetime.date.min,
            datetime.timedelta(1, 2),
        ],
        "torch": [torch.bfloat16, torch.device("cuda", 1), torch.Size([2, 3]), torch.__version__],
        "arrays": [
            np.arange(6.0).reshape(2, 3).T,
            np.array([], ">i2"),
            np.array(["ab"]),
            np.zeros(2, "i4,f8"),
        ],
        "scalars": [np.float32(0.1), np.int64(3), np.bool_(True), np.float64(2), np.str_("a")],
        "leaves": [torch.nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True)],
        "frozen": torch.nn.Parameter(torch.ones(2, dtype=torch.int8), requires_grad=False),
        "lazy": [torch.tensor([1 + 2j]).conj(), torch.tensor([1 + 2j]).conj().imag],
    }
    engines.save(state, tmp_path)
    loaded = engines.load(tmp_path)
    assert_same(loaded, state)
    assert loaded["window"].maxlen == 5
    assert loaded["defaults"]["new"] == []
    assert loaded["lazy"][0].item() == 1 - 2j


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors_and_generators(tmp_path):
    dense, generator = torch.eye(3), torch.Generator().manual_seed(4)
    engines.save([dense.to_sparse(), dense.to_sparse_csr(), generator], tmp_path)
    coo, csr, restored = engines.load(tmp_path)
    assert (coo.layout, csr.layout) == (torch.sparse_coo, torch.sparse_csr)
    assert torch.equal(coo.to_dense(), dense) and torch.equal(csr.to_dense(), dense)
    assert torch.equal(torch.rand(3, generator=restored), torch.rand(3, generator=generator))


@pytest.mark.parametrize("writer", ENGINES)
def test_a_tie_is_stored_once_and_a_slice_without_the_rest_of_its_storage(tmp_path, writer):
    weight, large = torch.randn(50_000), torch.randn(1_000_000)
    engines.save({"a": weight, "b": {"c": weight.detach()}, "slice": large[5:15]}, tmp_path, writer=writer)
    loaded = engines.load(tmp_path)
    assert loaded["a"] is loaded["b"]["c"]
    assert torch.equal(loaded["a"], weight) and torch.equal(loaded["slice"], large[5:15])
    assert data_bytes(tmp_path) < 1.05 * weight.nbytes


class Cursor:
    def __init__(self, position, seen):
        self.position, self.seen = position, seen


class Unknown:
    pass


@pytest.mark.parametrize(
    "value",
    [
        Unknown(),
        len,
        np.array([None]),
        collections.defaultdict(lambda: 1),
        torch.empty(2, device="meta"),
        {torch.ones(1): 1},
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_needs_pickle_fails_at_save_by_its_key_and_leaves_the_old_checkpoint(tmp_path, value):
    engines.save({"old": 1}, tmp_path)
    with pytest.raises(engines.SaveFailed, match="extra/deep/1"):
        engines.save({"extra": {"deep": [0, value]}}, tmp_path)
    assert engines.load(tmp_path) == {"old": 1}


def test_a_state_that_contains_itself_is_refused(tmp_path):
    state = {}
    state["self"] = state
    with pytest.raises(engines.SaveFailed, match="contains itself"):
        engines.save(state, tmp_path)


def test_a_codec_stores_a_users_class(tmp_path):
    cursor = Cursor(3, torch.arange(4))
    with pytest.raises(engines.SaveFailed, match=r"register_codec\(Cursor"):
        engines.save({"cursor": cursor}, tmp_path)
    engines.register_codec(Cursor, vars, lambda fields: Cursor(fields["position"], fields["seen"].clone()))
    engines.save({"cursor": cursor}, tmp_path)
    assert_same(vars(engines.load(tmp_path)["cursor"]), vars(cursor))
    with pytest.raises(engines.ConfigError, match="taken"):
        engines.register_codec(Unknown, vars, dict, name="Cursor")


@pytest.mark.parametrize("writer", ENGINES)
def test_loading_unpickles_nothing(tmp_path, writer, monkeypatch):
    engines.save({"weight": torch.arange(5.0)}, tmp_path, writer=writer)
    for module, name in ((pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")):
        monkeypatch.setattr(module, name, None)
    assert engines.load(tmp_path)["weight"].tolist() == [0, 1, 2, 3, 4]


def test_a_computed_tensor_is_made_once_while_the_save_streams(tmp_path):
    calls = []
    leaf = engines.Computed(
        (3_000_000,), torch.int32, lambda: calls.append(1) or torch.arange(3_000_000).int()
    )
    engines.save({"a": leaf, "b": leaf}, tmp_path)
    assert calls == [1]
    with engines.open_checkpoint(tmp_path) as checkpoint:
        assert checkpoint.aliases == {"a": ["b"]}
        assert checkpoint.read_range(checkpoint.tensors["a"], 2_000_000, 2_000_002).tolist() == [
            2_000_000,
            2_000_001,
        ]
