"""The benchmarks of pacing, replicas and goodput."""

import json
import os

import pytest

from engines.bench.command import main
from engines.bench.harness.changing_disk import Phase, Timetable
from engines.bench.harness.settings import Settings
from engines.bench.suites import goodput, pacing
from engines.bench.suites.goodput_job import Attempt, Progress


@pytest.fixture
def bench(tmp_path):
    def run(*arguments):
        (disk := tmp_path / "disk").mkdir()
        assert main([*arguments, "--size", "2MB", "--dir", str(disk), "--json", str(tmp_path / "out")]) == 0
        assert not os.listdir(disk)
        report = json.loads((tmp_path / "out").read_text())
        assert not any(row["error"] for row in report["rows"])
        return {row["name"]: row["values"] for row in report["rows"]}, report["targets"]

    return run


def test_the_timetable():
    timetable = Timetable([Phase(2, 100), Phase(1, None)])
    assert timetable.phase_at(0) is None and timetable.await_rate() == 0
    timetable.start = 10
    assert [timetable.phase_at(moment) for moment in (10, 11.9, 12, 13)] == [0, 0, 1, None]


def test_a_step_beside_a_save_is_compared_with_its_neighbours():
    seconds = [1.0] * 10 + [1.5] + [1.0] * 10 + [2.0] * 10 + [2.25] + [2.0] * 10
    steps = [pacing._Step(at, step, step % 1 > 0, 0.125 * (at == 9), None) for at, step in enumerate(seconds)]
    assert {at: loss for at, loss in pacing._losses(steps).items() if loss} == {9: 0.125, 10: 0.5, 31: 0.25}


def test_where_a_job_s_time_went():
    planned = [Attempt(10, "node"), Attempt(2, "kill"), Attempt(7, "finish")]
    attempts = [
        [Progress(0, 0, 1, 0, 0.5), Progress(0, 0, 18, 3)],
        [Progress()],
        [Progress(14, 1, 26, 2, seconds=8)],
    ]
    expected = {"useful": 0.65, "wasted": 0.35, "resuming": 0.15, "repeating": 0.1, "saving": 0.1}
    assert goodput._figures(attempts, planned) == pytest.approx(
        expected | {"step": 0.5, "steps": 26, "saves": 5}
    )
    planned = goodput.schedule(Settings(seconds=40, failures=3))
    assert [(ending, node) for _, ending, node in planned[:3]] == [("node", 1), ("kill", 1), ("node", 0)]
    assert sum(attempt.seconds for attempt in planned) == pytest.approx(40)


def test_bad_input(tmp_path, capsys):
    for flags in (["--replicas", "--ranks", "1"], ["--goodput", "--nodes", "1"]):
        assert main([*flags, "--dir", str(tmp_path)]) == 2
        assert "2 or more" in capsys.readouterr().err
    for flags in (["--pace", "--share", "3"], ["--pace", "--rounds", "2"]):
        with pytest.raises(SystemExit):
            main(flags)


@pytest.mark.slow
def test_pace(bench):
    flags = ["--seconds", "2", "--share", "0.5", "--tokens", "8", "--engines", "pinned", "--device", "cpu"]
    rows, targets = bench("--pace", *flags)
    assert rows["pinned"]["steps"] == sum(row["steps"] for name, row in rows.items() if name != "pinned")
    assert len(targets) == 2


@pytest.mark.slow
def test_replicas(bench):
    pytest.importorskip("zero_ckpt_nebula")
    rows, targets = bench("--replicas", "--rounds", "1", "--device", "cpu")
    assert rows["nebula"]["replicated"] >= rows["nebula"]["committed"] and len(targets) == 2
    assert rows["nebula (no replicas)"].keys() == {"stall", "committed", "restart"}


@pytest.mark.slow
def test_goodput(bench):
    pytest.importorskip("zero_ckpt_nebula")
    rows, _ = bench("--goodput", "--seconds", "3", "--failures", "1", "--every", "2", "--engines", "nebula")
    assert list(rows) == ["nebula", "dcp-thread (every 2)"]
    assert all(row["useful"] + row["wasted"] == pytest.approx(1) for row in rows.values())
