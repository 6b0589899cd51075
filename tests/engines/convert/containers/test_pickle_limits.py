"""A small pickle cannot cost much time or memory."""

import io
import pickle
import sys
from pathlib import Path

import pytest
import torch

import engines
from engines.convert import ConversionError, import_checkpoint
from engines.convert.containers.pickles import Unpickler


def load(data):
    return Unpickler(io.BytesIO(data), Path("file.pt")).load()


def doubled(kind, times=40):
    value = kind([1])
    for _ in range(times):
        value = kind([value, value])
    return value


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (pickle.dumps(doubled(list), 2), "unfold"),
        (pickle.dumps(doubled(list), 0), "unfold"),
        (pickle.dumps(["x" * 100_000] * 100_000), "unfold"),
        # A key that is hashed while loading, in a dict that is then dropped.
        (b"}" + pickle.dumps(doubled(tuple), 2)[2:-1] + b"Ns0N.", "unfold"),
        (b"}N" + b"\x85" * 5000 + b"Ns.", "nested deeper"),
        (pickle.dumps([sys.hash_info.modulus * index for index in range(200)]), "same hash"),
    ],
    ids=["lists", "protocol 0", "text", "key", "deep", "collisions"],
)
def test_it_is_refused_unloaded(data, reason):
    with pytest.raises(ConversionError, match=f"file.pt is refused: .*{reason}"):
        load(data)


@pytest.mark.parametrize(
    "data",
    [
        b"Nr\xff\xff\xff\x7f.",
        *(b"cbuiltins\n%s\nJ\xff\xff\xff\x7f\x85R." % kind for kind in (b"bytes", b"bytearray")),
    ],
)
def test_a_number_allocates_nothing(data):
    with pytest.raises((pickle.UnpicklingError, TypeError)):
        load(data)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_ordinary_sharing_loads(protocol):
    value = {
        "rows": [[0] * 100] * 100,
        "sets": [{1, 2}, frozenset("a")],
        "bytes": [b"a", b"", bytearray(b"b")],
    }
    value |= {"tuples": doubled(tuple, 8), "big": 1 << 200}
    assert load(pickle.dumps(value, protocol)) == value


def test_an_import_and_a_save_refuse_shared_lists(tmp_path):
    state = {"w": torch.ones(1), "x": doubled(list)}
    torch.save(state, tmp_path / "shared.pt")
    with pytest.raises(ConversionError, match="unfold to more than the limit"):
        import_checkpoint(tmp_path / "shared.pt", tmp_path / "imported")
    with pytest.raises(engines.SaveFailed, match="limit of 40,000,000 values"):
        engines.save(state, tmp_path / "saved")
