import json

import pytest

from engines.cli import main
from tests.gpu.races import SIMULATED
from tests.gpu.support import INSTALLED


def doctor(capsys, folder, *flags):
    status = main(["doctor", str(folder), "--json", "--time-limit", "250s", "--max-size", "8MB", *flags])
    report = json.loads(capsys.readouterr().out)
    assert list(folder.iterdir()) == [] and report["simulated"] == SIMULATED
    return status, {f["check"]: f for f in report["findings"] if f["section"] != "versions"}


def test_every_engine_makes_a_round_trip_on_the_device(tmp_path, capsys):
    status, found = doctor(capsys, tmp_path)
    assert status == 0 and found["pinning"]["status"] == "ok"
    assert {(found[name]["status"], found[name]["figures"]["device"]) for name in INSTALLED} == {
        ("ok", "cuda:0")
    }
    assert (", simulated" in found["GPU"]["detail"]) == SIMULATED
    assert (found["device to host"]["figures"]["bytes_per_second"] is None) == SIMULATED


@pytest.mark.simulation
def test_refused_pinning_is_a_warning(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("SIMCUDA_NO_PINNING", "1")
    status, found = doctor(capsys, tmp_path, "--device", "cuda:1")
    assert status == 0 and found["pinning"]["status"] == "warning"
    assert "cannot pin" in found["pinned"]["detail"] and found["pinned"]["figures"]["device"] == "cuda:1"
