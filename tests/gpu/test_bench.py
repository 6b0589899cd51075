"""The benchmarks at tiny sizes. They check every load, so a row with no error is right."""

import json

import pytest
import torch

from engines.bench import arguments
from engines.bench.command import main
from engines.bench.harness import devices
from tests.gpu.counts import counting
from tests.gpu.races import SIMULATED
from tests.gpu.support import up_to
from zero_core.bench.command import main as zero_main

TINY = ["--tiny", "--tensors", "6", "--rounds", "1"]
TRAIN = ["--train", "--size", "1MB", "--tokens", "8", "--rounds", "1"]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr("engines.bench.harness.model._GPT2_LAYERS", 1)

    def run(*flags, program=main):
        folder = ["--dir", str(tmp_path)] if program is main else []
        status = program([*flags, *folder, "--json", str(tmp_path / "out.json")])
        report = json.loads((tmp_path / "out.json").read_text())
        assert {row["name"]: row["error"] for row in report["rows"] if row["error"]} == {}
        assert status == 0
        report["rows"] = {row["name"]: row["values"] for row in report["rows"]}
        report["targets"] = {target["measure"]: target["bound"] for target in report["targets"]}
        return report

    return run


def test_the_gpu_is_the_default_and_a_pinned_copy_is_the_limit(bench):
    report = bench("--size", "1MB", "--rounds", "1", "--engines", "pinned", "--peers", "memcpy")
    assert report["machine"]["device"] == torch.cuda.get_device_name()
    assert report["machine"]["simulated"] == report["title"].startswith("SIMULATED GPU") == SIMULATED
    assert report["targets"]["pinned: stall / pinned copy"] == 1.25
    assert report["rows"]["pinned"].keys() >= {"save_memory", "save_gpu_memory"}


def test_every_peer_saves_from_the_gpu_of_its_rank(bench):
    peers = ["torch.save", "safetensors", "dcp", "dcp-process", "dcp-thread", "memcpy", "direct-io"]
    flags = ["--ranks", str(up_to(2)), "--no-memory", "--no-tuning"]
    report = bench(*TINY, *flags, "--engines", "decoupled", "--peers", ",".join(peers))
    assert list(report["rows"]) == ["decoupled", *peers]


@pytest.mark.simulation
@pytest.mark.parametrize("peer", ["memcpy", "dcp-thread"])
def test_the_limit_and_dcp_copy_into_pinned_memory(bench, peer):
    torch.cuda.init()  # Starting the device pins memory too.
    with counting() as counts:
        bench(*TINY, "--engines", "none", "--peers", peer, "--no-tuning", "--no-memory")
    # The warm-up's save and the round's, into buffers that are pinned once.
    to_host = counts.pinned_copies - counts.waits.get("H2D pinned copy_", 0)  # The check copies them back.
    assert to_host == 2 * 6
    assert "D2H pinned copy_" not in counts.waits
    assert counts.pinnings == (1 if peer == "memcpy" else 6)


def test_training_checks_the_targets_for_gpus(bench):
    peers = ["--peers", "dcp-thread,dcp-overlap", "--no-tuning"]
    report = bench(
        *TRAIN, "--every", "1", "--steps", "1", "--engines", "pinned", "--snapshots", "auto", *peers
    )
    assert report["targets"]["pinned (auto): stall / DCP's"] == 0.1
    assert report["targets"]["pinned (auto): stall / dcp-overlap's"] == 0.1
    assert report["targets"]["pinned (auto): extra GPU memory"] == 64e6


def test_training_saves_every_ten_steps_and_accumulates_on_a_small_gpu(bench, monkeypatch):
    monkeypatch.setattr(devices, "gpu_memory", lambda: 1)
    monkeypatch.setattr("engines.bench.harness.trainer.POSITIONS", 4)
    report = bench(*TRAIN, "--engines", "pinned", "--snapshots", "lazy", "--peers", "none", "--no-memory")
    assert report["targets"]["pinned (lazy): time lost with a save every 10 steps"] == 0.01


@pytest.mark.parametrize(
    ("gpu", "host", "size", "tokens"),
    [(80e9, 128e9, 2.5e9, 128_000), (4e9, 16e9, 125e6, 6144), (80e9, 8e9, 4e8, 128_000)],
)
def test_training_is_sized_to_the_machine(monkeypatch, gpu, host, size, tokens):
    monkeypatch.setattr(devices, "gpu_memory", lambda: int(gpu))
    monkeypatch.setattr(devices, "host_memory", lambda: int(host))
    chosen = arguments.defaults(arguments.SUITES["train"], None)
    assert (chosen["size"], chosen["tokens"], chosen["every"]) == (size, tokens, 10)
    assert "size" not in arguments.defaults(arguments.SUITES["train"], "cpu")


def test_incremental_saves(bench):
    values = bench("--incremental", "--size", "1MB", "--rounds", "1", "--engines", "fast")["rows"]["fast"]
    assert values["trainable_bytes"] <= values["second_data"] < values["first_data"]


def test_the_stages_and_their_peers_train_alike(bench):
    names = ["zero-1", "zero-2", "zero-3", "ddp", "zero-redundancy", "fsdp2"]
    small = ["--layers", "1", "--width", "64", "--vocabulary", "128", "--tokens", "16", "--rounds", "1"]
    report = bench(*small, "--contenders", ",".join(names), program=zero_main)
    assert list(report["rows"]) == names
    assert "NCCL" in report["title"]
    for values in report["rows"].values():
        assert "sent" not in values
        assert 0 < values["held_memory"] <= values["peak_memory"]


@pytest.mark.parametrize("program", [main, zero_main])
def test_more_ranks_than_gpus_are_refused(program, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert program(["--ranks", str(torch.cuda.device_count() + 1)]) == 2
    assert "needs a GPU of its own" in capsys.readouterr().err
