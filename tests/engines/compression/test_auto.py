"""`compression: auto`. Storage is timed on a made-up clock, so that this machine's speed plays no part."""

import dataclasses
import types

import pytest
import torch

import engines
from engines.compression import auto, idle
from engines.storage.direct import LocalWriter
from tests.engines.compression.support import summary_of, trained
from tests.engines.support import assert_same, data_files


@pytest.mark.parametrize(
    ("change", "pays"),
    [
        ({}, True),
        ({"storage_rate": 3e9}, False),
        ({"storage_rate": 2e9, "free_cores": 16, "threads": 8}, True),
        ({"free_cores": 0.2}, False),
        ({"ratio": 0.97}, False),
        ({"threads": 1}, False),
        ({"threads": 1, "queued": True}, True),
    ],
)
def test_when_it_pays(change, pays):
    assert dataclasses.replace(auto.Conditions(storage_rate=3e8, free_cores=2), **change).pay() == pays


@pytest.fixture
def machine(monkeypatch):
    machine = types.SimpleNamespace(rate=1e6, cores=2, now=0.0, probes=0)
    write = LocalWriter.write

    def timed(writer, offset, data):
        machine.now += 0.001 * (len(data) < 5000) + len(data) / machine.rate
        machine.probes += writer._path.endswith(".probe")
        write(writer, offset, data)

    monkeypatch.setattr(LocalWriter, "write", timed)
    clock = types.SimpleNamespace(perf_counter=lambda: machine.now, thread_time=auto.time.thread_time)
    monkeypatch.setattr(auto, "time", clock)
    monkeypatch.setattr(auto.IdleCores, "count", lambda self, **_: machine.cores)
    return machine


def test_it_follows_the_storage_the_cpu_and_the_data(tmp_path, machine):
    weights, found = trained(size=1_500_000), []
    noise = {"bytes": torch.randint(256, (9_000_000,), dtype=torch.uint8)}
    # Each change shows in the save after the one that meets it.
    stretches = [({}, weights), ({"rate": 1e12}, weights), ({"rate": 1e6}, weights), ({}, noise)]
    stretches += [({}, weights), ({"cores": 0}, weights)]
    with engines.Checkpointer(tmp_path, compression="auto", keep_last=1) as checkpointer:
        for change, state in stretches:
            vars(machine).update(change)
            for _ in range(2):
                checkpointer.save(step := len(found), state)
                folder = tmp_path / f"step-{step:08d}"
                found.append("z" if "compression" in summary_of(folder) else "-")
                assert ("requires" in summary_of(folder)) == (found[-1] == "z")
                assert len(list(folder.glob("[!.]*"))) == 3
            assert_same(engines.load(folder), state)
    assert "".join(found) == "zzz--zz--zz-"
    assert machine.probes == 2


def test_a_hosts_numbered_folders_share_their_measurements(tmp_path, machine):
    machine.rate = 1e12
    for step in (100, 200):
        engines.save(trained(size=1_500_000), tmp_path / f"checkpoint-{step}/model", compression="auto")
        assert data_files(tmp_path / f"checkpoint-{step}/model")[0].suffix == ".safetensors"
    assert machine.probes == 2


def test_a_small_save_is_neither_probed_nor_compressed(tmp_path, machine):
    engines.save(trained(), tmp_path, compression="auto")
    assert machine.probes == 0 and "compression" not in summary_of(tmp_path)


def test_idle_cores_are_shared_out(monkeypatch):
    ticks = iter([(1000, 2000), (1025, 2100), (1000, 2001)])
    monkeypatch.setattr(idle, "_ticks", lambda: next(ticks))
    monkeypatch.setattr(idle, "all_cores", lambda: 8)
    meter = idle.IdleCores()
    assert (meter.count(), meter.count()) == (2, 8)
