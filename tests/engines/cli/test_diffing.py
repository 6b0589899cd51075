import argparse
import math

import numpy as np
import pytest
import torch

import engines
from engines.cli import diffing
from engines.format.dtypes import DTYPES
from tests.engines.cli.samples import fill, flip, folder

NAN = float("nan")


@pytest.fixture
def diff(cli, tmp_path):
    def compare(a, b, *flags, **keys):
        engines.save(a, tmp_path / "a")
        engines.save(b, tmp_path / "b", **keys)
        result = cli("diff", tmp_path / "a", tmp_path / "b", "--json", *flags)
        found = {entry["name"]: entry for entry in result.json["differences"]}
        assert result.status == cli("diff", tmp_path / "a", tmp_path / "b", *flags).status == bool(found)
        return found

    return compare


def values(seed):
    return {
        "array": np.array([NAN, seed]),
        "scalar": np.float32(seed),
        "args": argparse.Namespace(weights=torch.tensor([NAN, seed]), nan=NAN),
        "generator": torch.Generator().manual_seed(seed),
        "sparse": (torch.eye(3) * seed).to_sparse_csr(),
        "huge": seed << 20000,
        "own": engines.PerRank(torch.tensor(seed)),
    }


@pytest.mark.filterwarnings("ignore:Sparse")
def test_every_kind_of_value_is_compared(diff):
    constant = {"nan": NAN, "tensor": torch.tensor([NAN, math.inf]), "empty": torch.ones(0, 3), "none": {}}
    assert diff(values(1) | constant, values(1) | constant, writer="torch") == {}
    assert diff(values(1) | constant, values(2) | constant).keys() == values(1).keys() - {"own"} | {"own/0"}


def test_large_tensors_are_read_in_parts_and_the_figures_are_right(diff, monkeypatch):
    monkeypatch.setattr(diffing, "_BATCH_BYTES", 4000)
    read, largest = engines.Checkpoint.read, []

    def watched(self, tree):
        largest.append(sum(stored.nbytes for stored in tree))
        return read(self, tree)

    monkeypatch.setattr(engines.Checkpoint, "read", watched)
    torch.manual_seed(0)
    a = {"large": torch.randn(50, 71), **{f"small{i}": torch.randn(400) for i in range(5)}}
    b = {name: tensor + torch.randn_like(tensor) * (tensor > 0) for name, tensor in a.items()}
    found = diff(a, b)
    assert max(largest) <= 4000
    for name, x in a.items():
        gap = x.double() - b[name].double()
        assert found[name]["differing"] == (x > 0).sum() and found[name]["max_abs"] == gap.abs().max()
        assert found[name]["relative"] == pytest.approx(float(gap.norm() / x.double().norm()))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_one_bit_is_found_in_every_dtype(diff):
    def tensors(bit):
        data = torch.zeros(32, dtype=torch.uint8)
        data[16] = bit
        return {name: data.clone().view(getattr(torch, name)) for name in DTYPES}

    assert {name: d["differing"] for name, d in diff(tensors(0), tensors(1)).items()} == dict.fromkeys(
        DTYPES, 1
    )


def test_awkward_numbers(diff):
    a = {"nan": [1.0, 2.0, NAN], "zero": [0.0], "big": [2**62, 0], "far": [-(2**63)]}
    b = {"nan": [NAN, 2.5, NAN], "zero": [-0.0], "big": [2**62 + 1, 0], "far": [2**63 - 1]}
    found = diff(*({name: torch.tensor(items) for name, items in side.items()} for side in (a, b)))
    assert {name: (d["differing"], d["non_finite"], d["max_abs"]) for name, d in found.items()} == {
        "nan": (2, 1, 0.5),
        "zero": (1, 0, 0.0),
        "big": (1, 0, 1.0),
        "far": (1, 0, 2.0**64),
    }


def test_structure_and_ties(diff):
    x = torch.tensor([1.0, 1.001])
    a = {"shape": x[:1], "cast": x, "tied": x, "old": 1, "type": 1, "swap": x}
    b = {"shape": x, "cast": x.bfloat16(), "tied": x.clone(), "new": x, "type": 1.0, "swap": None}
    found = diff(a, b)
    assert {name: d["kind"] for name, d in found.items()} == {
        "shape": "shape",
        "cast": "dtype",
        "old": "only_in_a",
        "new": "only_in_b",
        "type": "value",
        "swap": "value",
    }
    assert found["cast"]["differing"] == 1 and found["cast"]["max_abs"] == pytest.approx(0.001, rel=1e-3)
    assert diff(a, b, "--match", "tied") == {}


def test_frozen_weights_that_were_left_out_go_by_fingerprint(cli, tmp_path):
    for name, seed in {"a": 0, "same": 0, "other": 1}.items():
        torch.manual_seed(seed)
        model = torch.nn.Linear(3, 3)
        model.weight.requires_grad_(False)
        torch.nn.init.zeros_(model.bias)
        with engines.Checkpointer(tmp_path / name, trainable_only=True) as checkpointer:
            checkpointer.save(1, {"model": model})
    assert cli("diff", tmp_path / "a", tmp_path / "same").status == 0
    assert "fingerprints differ" in cli("diff", tmp_path / "a", tmp_path / "other").row("model/weight")
    assert "left out" in cli("inspect", tmp_path / "a", "--tensors").row("model/weight")


def test_a_codec_that_is_not_registered_gives_plain_data_to_compare(cli, tmp_path, monkeypatch):
    class Point:
        pass

    from engines.state import codecs

    with monkeypatch.context() as patch:
        for table in ("_by_type", "_by_name"):
            patch.setattr(codecs, table, dict(getattr(codecs, table)))
        for number in (1, 2):
            engines.register_codec(Point, lambda point, number=number: number, lambda _: Point())
            engines.save({"p": Point(), "w": torch.tensor(number)}, tmp_path / str(number))
    result = cli("diff", tmp_path / "1", tmp_path / "2", "--json")
    assert [d["name"] for d in result.json["differences"]] == ["p", "w"] and result.json["complete"]
    assert cli("inspect", tmp_path / "1").status == 0


def test_damage_and_a_pattern_that_matches_nothing_are_errors(cli, tmp_path):
    fill(tmp_path, {1: 0, 2: 0})
    text = cli("diff", folder(tmp_path, 1), tmp_path)
    assert "600 of 600" in text.row("model/head.weight") and "0.1 -> 0.05" in text.row("optimizer/lr")
    assert cli("diff", tmp_path, tmp_path, "--match", "typo").status == 2
    file = flip(folder(tmp_path, 2))
    result = cli("diff", folder(tmp_path, 1), tmp_path)
    assert result.status == 2 and file.name in result.err
