"""Checkpoints of format version 2 must load for ever too, and what needs nothing new must stay version 1."""

import json
import random
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import engines
from engines.format import features
from engines.testing import run_ranks
from tests.engines.support import assert_same
from tests.release import golden_cases, independent_reader
from tests.release import golden_cases_v2 as cases
from tests.release.test_golden import agree
from zero_core import ZeroPlugin

GOLDEN = Path(__file__).with_name("golden") / "v2"
STEP = "step-00000001"


def manifest_of(folder):
    return json.loads(Path(folder, "manifest.json").read_text())


def test_every_feature_has_a_golden_checkpoint_and_is_documented():
    found = [manifest_of(folder) for folder in GOLDEN.glob("*/step-*")]
    assert {manifest["version"] for manifest in found} == {2}
    assert {name for manifest in found for name in manifest["summary"]["requires"]} == features.KNOWN
    text = (Path(__file__).parents[2] / "docs" / "format.md").read_text()
    assert all(f"| `{name}` |" in text for name in features.KNOWN)


def test_objects_come_back_as_their_live_types():
    live, expected = cases.objects(0), cases.objects(1)
    with engines.Checkpointer(GOLDEN / "objects") as checkpointer:
        checkpointer.resume(live)
    for key in ("python", "generator", "legacy"):
        assert live.pop(key).random() == expected.pop(key).random()
    assert torch.equal(live.pop("scaled").codes, expected.pop("scaled").codes)
    assert live.pop("file").getvalue() == expected.pop("file").getvalue()
    assert live == expected and list(map(type, live.values())) == list(map(type, expected.values()))


def test_a_reader_written_from_the_docs_gets_their_data():
    found = independent_reader.read(GOLDEN / "objects" / STEP)
    assert found["progress"] == {"epoch": 3, "best": {"step": 2, "phase": "main"}}
    assert (found["settings"], found["config"]) == ({"width": 4}, {"a": 1, "b": "${a}"})
    assert found["scaled"] == {"codes": ("int8", (4,), bytes(range(4)))}
    for key in ("id", "file", "python", "generator", "legacy"):
        agree(found[key], cases.objects(1)[key])


def resume_by_rank():
    live = {"same": None, "drifted": torch.zeros(4), "loss": 0, "reader": cases.Reader({}), "cursors": {}}
    with engines.Checkpointer(GOLDEN / "by_rank") as checkpointer:
        checkpointer.resume(live)
    assert_same(live | {"reader": live["reader"].state}, cases.by_rank(dist.get_rank()))


def test_each_rank_gets_its_own_from_both_readers():
    run_ranks(resume_by_rank, 3)
    folder = GOLDEN / "by_rank" / STEP
    for rank in range(3):
        assert agree(independent_reader.read(folder, rank), cases.by_rank(rank)) == 4
    whole = engines.load(folder)
    assert agree(independent_reader.read(folder), whole) == 6
    assert (whole["loss"], whole["cursors"]) == (0, {"epoch": 2, 0: 0, 1: 10, 2: 20})


def resume_working_copies():
    with ZeroPlugin(stage=2, checkpoint={"directory": GOLDEN / "copies"}) as zero:
        net = cases.zero_job(zero)
        zero.resume()
        assert net.weight.flatten().tolist() == [10 * zero.rank + n for n in range(8)]


def test_working_copies_come_back():
    run_ranks(resume_working_copies, 2)


@pytest.mark.parametrize("name", ["zstd", "zstd_torch"])
def test_compressed_files_are_decoded_by_both_readers(name):
    found = engines.load(GOLDEN / name / STEP)
    assert agree(independent_reader.read(GOLDEN / name / STEP), found) >= 5
    for rank, noise in enumerate(found.pop("noise")):
        assert noise.numpy().tobytes() == random.Random(rank).randbytes(501)
    assert_same(found, cases.compressible())


def save_plainly(directory):
    for stage in (0, 2):
        with ZeroPlugin(stage=stage, checkpoint={"directory": directory / str(stage)}) as zero:
            model, optimizer, _, loader = golden_cases.zero_job(zero)
            batches = iter(loader)
            optimizer.backward(model(next(batches)).square().mean())
            optimizer.step()
            model(next(batches))  # Leaves each rank with statistics of its own in BatchNorm.
            zero.save(1, golden_cases.every_kind_of_value() | {"own": engines.PerRank(zero.rank)})


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_checkpoint_that_needs_nothing_new_is_version_1(tmp_path, ranks):
    run_ranks(save_plainly, ranks, tmp_path)
    for folder in (tmp_path / stage / STEP for stage in "02"):
        manifest = manifest_of(folder)
        assert manifest["version"] == 1 and not {"requires", "by_rank"} & {*manifest, *manifest["summary"]}
        assert agree(independent_reader.read(folder), engines.load(folder)) > 30
