import json
import os

import pytest
import torch

from engines.bench.arguments import SUITES
from engines.bench.command import main
from engines.bench.contenders import optional, peers
from engines.bench.contenders.entrant import missing_package
from engines.bench.contenders.ours import Ours
from engines.bench.harness import memory
from engines.bench.harness.report import Report, Row
from engines.builtin.fast import FastEngine
from engines.checkpointer.front import Checkpointer
from engines.engine import EngineOptions
from engines.registry import EngineInfo, installed_engines
from engines.testing import run_ranks

QUICK = ["--size", "2MB", "--rounds", "1"]
FEW = ["--tiny", "--tensors", "4", "--rounds", "1", "--no-memory"]


@pytest.fixture
def bench(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("engines.bench.harness.model._GPT2_LAYERS", 2)

    def run(*arguments, status=0):
        disk = tmp_path / "disk"
        disk.mkdir(exist_ok=True)
        device = [] if "--simulate" in arguments else ["--device", "cpu"]
        assert main([*arguments, *device, "--dir", str(disk), "--json", str(tmp_path / "out.json")]) == status
        assert not os.listdir(disk)
        report = json.loads((tmp_path / "out.json").read_text())
        report["rows"] = {row["name"]: row for row in report["rows"]}
        report["text"] = capsys.readouterr().out
        return report

    return run


def test_the_comparison_has_every_column(bench, tmp_path):
    plot = tmp_path / "plot.svg"
    others = "torch.save,safetensors,memcpy,direct-io"
    report = bench(*QUICK, "--engines", "fast,pinned", "--peers", others, "--plot", str(plot), "--no-tuning")
    assert list(report["rows"]) == ["fast", "pinned", *others.split(",")]
    assert [row["error"] for row in report["rows"].values()] == [None] * 6
    fast = report["rows"]["fast"]["values"]
    assert {"stall", "load", "save_rate", "first_durable", "save_memory", "load_memory"} <= fast.keys()
    best = min(report["rows"][name]["values"]["durable"] for name in ("torch.save", "safetensors"))
    assert fast["durable_speedup"] == pytest.approx(best / fast["durable"])
    assert fast["tensors"] == 444
    assert (report["machine"]["device"], report["machine"]["simulated"]) == ("CPU", False)
    assert "fast: durable / raw direct I/O" in [target["measure"] for target in report["targets"]]
    assert "raw direct I/O" not in report["text"] and "MISSED" not in report["text"]
    assert "<svg" in plot.read_text()


def test_targets_are_printed_on_request(bench):
    text = bench(*FEW, "--engines", "fast", "--peers", "safetensors", "--targets")["text"]
    assert "fast: cold load / safetensors" in text


def test_tuning_picks_the_fastest_value_unless_it_is_fixed(bench, monkeypatch):
    load, backends = peers.Safetensors.load, []

    def noting(self, state):
        backends.append(self.options["backend"])
        load(self, state)

    monkeypatch.setattr(peers.Safetensors, "load", noting)
    # A clock by which a load takes a second with mmap, and no time with pread.
    monkeypatch.setattr("engines.bench.harness.devices.clock", lambda device: backends.count("mmap"))
    flags = [*FEW, "--engines", "none", "--peers", "safetensors"]
    assert bench(*flags)["rows"]["safetensors"]["options"] == {"backend": "pread"}
    for fixed in (["--no-tuning"], ["--option", "safetensors.backend=mmap"]):
        backends.clear()
        bench(*flags, *fixed)
        assert backends == ["mmap", "mmap"]


def test_a_peer_that_is_not_installed_is_left_out_unless_it_is_named(bench, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(optional.Tensorizer, "package", "no_such_package")
    monkeypatch.setitem(SUITES["tiny"].defaults, "peers", ("torch.save", "tensorizer"))
    report = bench(*FEW, "--engines", "none")
    assert list(report["rows"]) == ["torch.save"]
    assert "left out: tensorizer (pip install no_such_package)" in report["text"]
    assert main([*FEW, "--peers", "tensorizer", "--dir", str(tmp_path)]) == 2
    assert "pip install no_such_package" in capsys.readouterr().err


@pytest.mark.slow
def test_ranks_share_the_state(bench):
    flags = ["--tiny", "--tensors", "8", "--ranks", "2", "--rounds", "2", "--no-memory", "--no-tuning"]
    report = bench(*flags, "--engines", "decoupled", "--peers", "dcp,safetensors")
    for row in report["rows"].values():
        assert (row["error"], row["values"]["bytes"], len(row["samples"]["load"])) == (None, 8 * 256, 2)


def test_a_load_that_fills_nothing_fails_and_gets_no_figures(bench, monkeypatch):
    monkeypatch.setattr(Checkpointer, "load", lambda *args: None)
    report = bench(*QUICK, "--engines", "fast", "--peers", "safetensors", "--no-memory", status=1)
    assert "differs from what was saved in 444 of 444" in report["rows"]["fast"]["error"]
    assert report["rows"]["fast"]["values"] == {}
    assert report["targets"] == []
    assert report["rows"]["safetensors"]["error"] is None


def test_one_wrong_bit_or_an_earlier_save_is_caught(bench, monkeypatch):
    real, first = peers.TorchSave.load, {}

    def stale(self, state):
        real(self, state)
        for name, tensor in state.shares.items():
            tensor.copy_(first.setdefault(name, tensor.clone()))

    def flipped(self, state, load=peers.Safetensors.load):
        load(self, state)
        state.shares["layer.3.weight"].view(torch.int32)[-1] ^= 1

    monkeypatch.setattr(peers.TorchSave, "load", stale)
    monkeypatch.setattr(peers.Safetensors, "load", flipped)
    rows = bench("--tiny", "--tensors", "5", "--engines", "none", "--no-memory", status=1)["rows"]
    assert "5 of 5" in rows["torch.save"]["error"]
    assert "1 of 5 tensors, such as layer.3.weight" in rows["safetensors"]["error"]


def test_what_a_library_prints_stays_out_of_the_json(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(peers.TorchSave, "after_load", lambda self, state: os.write(1, b"chatter\n"))
    flags = ["--tiny", "--tensors", "2", "--rounds", "1", "--engines", "none", "--no-memory"]
    assert main([*flags, "--dir", str(tmp_path), "--json"]) == 0
    printed = capfd.readouterr()
    assert json.loads(printed.out)["mode"] == "tiny"
    assert "chatter" in printed.err


def test_add_ons_appear_and_their_faults_are_not_fatal(bench, monkeypatch):
    class Broken(FastEngine):
        def write(self, snapshot, ticket):
            raise RuntimeError("out of ink")

    class Needy(FastEngine):
        class Options(EngineOptions):
            folder: str

    added = {"broken": Broken, "needy": Needy, "sound": FastEngine}
    found = [EngineInfo(name, "add-on", "1") for name in added]
    monkeypatch.setattr("engines.bench.command.installed_engines", lambda: found)
    for module in ("engines.bench.command", "engines.saving.choice"):
        monkeypatch.setattr(f"{module}.load_engine", lambda name, **_: added[name])
    report = bench("--tiny", "--tensors", "5", "--rounds", "1", "--no-memory", "--peers", "none")
    assert "out of ink" in report["rows"]["broken"]["error"]
    assert report["rows"]["sound"]["error"] is None
    assert "needy needs --option needy.folder=VALUE" in report["text"]


@pytest.mark.slow
def test_scaling_compares_two_sizes(bench):
    report = bench("--scaling", *QUICK, "--tensors", "3", "--no-memory")
    assert [row["values"]["tensors"] for row in report["rows"].values()] == [444, 444, 3, 30]
    assert [target["bound"] for target in report["targets"]] == [11] * 4


@pytest.mark.slow
def test_training_loses_time_against_a_loop_that_never_saves(bench):
    report = bench(
        "--train",
        *QUICK,
        "--tokens",
        "8",
        "--steps",
        "2",
        "--every",
        "2",
        "--no-memory",
        "--engines",
        "fast,pinned",
        "--snapshots",
        "lazy",
        "--peers",
        "none",
    )
    rows = {name: row["values"] for name, row in report["rows"].items()}
    assert list(rows) == ["fast", "pinned (lazy)", "no saving"]
    for name in list(rows)[:-1]:
        assert rows[name]["lost"] == pytest.approx(2 * (rows[name]["step"] - rows["no saving"]["step"]))
    assert rows["pinned (lazy)"].keys() >= {"stall", "loop_stall", "tail"}


def test_a_deferred_save_of_later_values_is_caught(bench, monkeypatch):
    write, states = Ours.write, []
    monkeypatch.setattr(Ours, "write", lambda self, state: states.append(state))
    monkeypatch.setattr(Ours, "settle", lambda self: (write(self, states[0]), self.wait()))
    report = bench(
        "--train",
        *QUICK,
        "--tokens",
        "8",
        "--steps",
        "1",
        "--no-memory",
        "--engines",
        "fast",
        "--peers",
        "none",
        status=1,
    )
    assert "differs from what was saved" in report["rows"]["fast"]["error"]


@pytest.mark.slow
def test_incremental_counts_new_files_only(bench):
    values = bench("--incremental", *QUICK, "--engines", "fast")["rows"]["fast"]["values"]
    assert values["trainable_bytes"] <= values["second_data"] < values["first_data"]


@pytest.mark.slow
def test_the_simulation_plans_the_whole_model(bench):
    report = bench("--simulate", "--worlds", "64", "--layers", "8", "--rounds", "1", "--no-memory")
    assert report["title"].startswith("SIMULATION")
    layer = 2 * 8192**2 + 2 * 1024 * 8192 + 3 * 28672 * 8192 + 2 * 8192
    parameters, weights = 8 * layer + 2 * 128256 * 8192 + 8192, 8 * 9 + 3
    for row in report["rows"].values():
        assert row["values"]["tensor_bytes"] == 12 * parameters + 4 * weights
        assert row["samples"].keys() == {"plan", "commit", "load", "reshard", "store_commit", "requests"}
        assert 10 < row["values"]["requests"] <= 32
        assert row["values"]["store_commit"] >= 0.02 * 10


@pytest.mark.skipif("nebula" not in {info.name for info in installed_engines()}, reason="needs tiers")
@pytest.mark.slow
def test_tiers_restart_from_both_places(bench):
    report = bench(
        "--throttle", "1GB", *QUICK, "--engines", "fast,nebula", "--option", "nebula.local_path={ram}"
    )
    assert list(report["rows"]) == ["nebula (throttled)", "nebula (not throttled)"]
    assert len(report["targets"]) == 2


@pytest.mark.slow
def test_an_object_store_is_measured_and_left_empty(bench, s3):
    flags = ["--store", s3.url, "--endpoint", s3.options["endpoint_url"], "--option", "dcp-s3.threads=1"]
    rows = bench(*flags, *QUICK, "--engines", "fast")["rows"]
    assert list(rows) == ["fast", "dcp-s3"]
    for values in (row["values"] for row in rows.values()):
        assert values["load_least"] == values["load"] == values["load_most"]
    assert any(request.startswith(f"PUT /{s3.name}/run/") for request in s3.requests)
    assert s3.keys() == []


@pytest.mark.slow
def test_the_simulated_store_charges_its_latency(bench):
    report = bench("--store", *QUICK, "--latency", "10", "--engines", "fast", "--no-tuning")
    assert report["title"].startswith("SIMULATED STORE")
    assert [row["error"] for row in report["rows"].values()] == [None, None]
    # DCP reads each of the 8 tensors with a request of its own.
    assert report["rows"]["dcp-s3"]["values"]["load"] >= 8 * 0.01


@pytest.mark.slow
def test_compression_is_compared_with_raw_io_at_the_same_rate(bench):
    report = bench("--compress", "--size", "10MB", "--rounds", "1", "--rates", "200MB", "--states", "bf16")
    plain, zstd, _, raw = (row["values"] for row in report["rows"].values())
    assert plain["stored"] > 1 and zstd["stored"] < 0.75
    for values in (plain, zstd, raw):
        least = 0.9 * values["bytes"] * values.get("stored", 1) / 200e6 - 0.01
        assert min(values["durable"], values["load"]) >= least
    assert zstd["load_ratio"] == pytest.approx(zstd["load"] / raw["load"])
    assert [target["bound"] for target in report["targets"]] == [0.72] * 4 + [1.03]


@pytest.mark.slow
def test_a_lazy_save_is_compared_with_the_state_dict_calls(bench):
    report = bench("--overhead", "--tensors", "8", "--rounds", "1", "--engines", "pinned")
    assert list(report["rows"]) == ["pinned (8 tensors)", "pinned (80 tensors)"]
    for values in (row["values"] for row in report["rows"].values()):
        assert values["ratio"] == pytest.approx(values["save"] / values["state_dict"])
    assert [target["bound"] for target in report["targets"]] == [3, 3]


@pytest.mark.slow
def test_the_first_stall_is_compared_with_the_second(bench):
    report = bench("--first", *QUICK, "--tokens", "8", "--engines", "pinned", "--peers", "dcp-thread")
    assert list(report["rows"]) == ["pinned (auto)", "dcp-thread"]
    for values in (row["values"] for row in report["rows"].values()):
        assert values["ratio"] == pytest.approx(values["first"] / values["later"])
    assert [target["bound"] for target in report["targets"]] == [2]


@pytest.mark.slow
def test_every_peer_and_engine_runs_on_two_ranks(bench):
    installed = [peer for peer in SUITES["tiny"].peers if not missing_package(peer)]
    rows = bench(*FEW, "--ranks", "2", "--no-tuning", "--peers", ",".join(installed))["rows"]
    assert {"decoupled", "dcp-process"} <= rows.keys()
    assert {name: row["error"] for name, row in rows.items() if row["error"]} == {}


@pytest.mark.slow
def test_training_runs_on_two_ranks(bench):
    flags = ["--train", *QUICK, "--tokens", "8", "--steps", "1", "--ranks", "2", "--no-tuning", "--no-memory"]
    rows = bench(*flags, "--engines", "fast,pinned", "--snapshots", "auto", "--peers", "dcp-overlap")["rows"]
    assert [row["error"] for row in rows.values()] == [None] * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--size", "huge"], "not a size"),
        (["--rounds", "0"], "from 1 up"),
        (["--peers", "orbax"], "orbax is not one of"),
        (["--engines", "fsat"], 'Did you mean "fast"'),
        (["--steps", "3"], "--steps has no effect"),
        (["--simulate", "--device", "cpu"], "--device has no effect"),
        (["--device", "cuda", "--ranks", "999", "--size", "2MB"], "GPU"),
        (["--train", "--steps", "3", "--every", "2"], "multiple of --every"),
        (["--option", "fast.io_thread=2"], "io_threads"),
        (["--option", "io_threads=2"], "NAME.KEY=VALUE"),
        (["--train", "--snapshots", "late"], "late is not one of"),
        (["--simulate", "--worlds", "100"], "multiples of 64"),
        (["--zero", "--dir", "."], "--dir has no effect"),
        (["--store", "s3://bucket/prefix"], "needs --endpoint"),
        (["--store", "--endpoint", "http://127.0.0.1:1"], "needs a place"),
        (["--store", "s3://bucket/prefix", "--latency", "5"], "no effect on a real server"),
        (["--compress", "--rates", "slow"], "not a size"),
        (["--compress", "--states", "fp8"], "adam, bf16"),
        (["--compress", "--compressions", "zsdt"], "zsdt"),
        (["--overhead", "--engines", "fast"], "asynchronous engines"),
        (["--option", "fats.io_threads=2"], "not in this run"),
        (["--dir", "/no/such/folder"], "--dir must be"),
        (["--json", "/no/such/folder/out.json"], "cannot be written"),
        (["--plot", "out.txt"], ".png"),
        (["--size", "900TB"], "Lower --size"),
        (["--throttle", "--size", "2MB", "--engines", "fast"], "engines with tiers"),
    ],
)
def test_bad_input_is_refused_before_the_run(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        status = main(arguments)
    except SystemExit as exit:
        status = exit.code
    assert status == 2
    assert message in capsys.readouterr().err
    assert not os.listdir(tmp_path)


def test_a_target_knows_its_side():
    report = Report("test", "", [], [Row("a", "engine", {"time": 2.0})])
    report.at_most("slow", report.get("a", "time"), 1)
    report.at_least("quick", report.get("a", "time"), 1)
    report.at_least("absent", report.get("b", "time"), 1)
    assert [(target.measure, target.met) for target in report.targets] == [("slow", False), ("quick", True)]


@pytest.mark.slow
def test_memory_counts_a_writer_process_and_its_shared_arena_once(tmp_path):
    # In a process that has no children or shared memory from other tests.
    run_ranks(weigh_a_decoupled_save, 1, tmp_path)


def weigh_a_decoupled_save(tmp_path):
    (tmp_path / "psutil.py").write_text("raise ImportError('the meter must need no extra')")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    state, size = {"weight": torch.ones(32 << 20)}, 128 << 20
    with memory.metered() as meter:
        before = meter.restart()
        with Checkpointer(tmp_path / "saves", writer="decoupled") as checkpointer:
            writer_alone = meter.peak() - before
            checkpointer.save(1, state).wait()
        assert writer_alone > 4 << 20
        assert size <= meter.peak() - before < 1.7 * size
