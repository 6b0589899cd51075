"""Compression together with ranks, incremental saves, tiers, object stores and the command."""

import warnings

import pytest
import torch
import torch.distributed as dist

import engines
from engines.testing import run_ranks
from tests.engines.compression.support import files_of, summary_of, trained
from tests.engines.support import Gate, assert_same, data_bytes, data_files, flip
from zero_core import ZeroPlugin


def zero_job(directory, stage, compression):
    torch.manual_seed(0)
    net = torch.nn.Linear(500, 601)
    expected = {name: value.clone() for name, value in net.state_dict().items()}
    keys = {"directory": directory, "compression": compression[dist.get_rank()], "share_reads": "always"}
    with ZeroPlugin(stage=stage, checkpoint=keys) as zero:
        if resumes := (directory / "step-00000001").exists():
            torch.nn.init.zeros_(net.weight)
        model, *_ = zero.configure(net, torch.optim.AdamW(net.parameters()))
        if resumes:
            assert zero.resume() == 1
            found = model.full_state_dict()
            assert dist.get_rank() or all(torch.equal(found[key], expected[key]) for key in expected)
        else:
            zero.save(1)


def test_ranks_reshard_and_need_not_agree_on_compression(tmp_path):
    run_ranks(zero_job, 2, tmp_path, 3, ["none", "zstd"])
    folder = tmp_path / "step-00000001"
    assert {path.suffix for path in data_files(folder)} == {".safetensors", ".frames"}
    summary = summary_of(folder)
    assert (summary["compression"], summary["stored_bytes"]) == ("zstd", data_bytes(folder))
    assert summary["requires"] == ["compression"]
    run_ranks(zero_job, 3, tmp_path, 1, ["none"] * 3)


@pytest.mark.parametrize("writer", ["pinned", "decoupled"])
def test_save_returns_before_anything_is_compressed(tmp_path, monkeypatch, writer):
    gate, state = Gate(monkeypatch, tmp_path), trained()
    with engines.Checkpointer(tmp_path / "run", writer=writer, compression="zstd") as checkpointer:
        with gate:
            handle = checkpointer.save(1, state)
            state["full"].zero_()
            assert not handle.done()
        handle.wait()
    assert_same(engines.load(handle.path), trained())


def test_incremental_saves_link_only_files_of_the_wanted_form(tmp_path):
    state, linked = trained(), []
    for step, compression in enumerate(["none", "zstd", "zstd", "auto", "none"]):
        writer = {"type": "fast", "io_buffer_size": 1, "io_threads": 1}
        with engines.Checkpointer(tmp_path, writer=writer, compression=compression, incremental=True) as ckpt:
            ckpt.resume(trained())
            state["full"][-1] += 1
            handle = ckpt.save(step, state)
        folder = tmp_path / f"step-{step:08d}"
        assert_same(engines.load(folder), state)
        linked.append([path.suffix for path in data_files(folder) if path.stat().st_nlink > 1])
        new = [path for path in folder.glob("[!.]*") if path.stat().st_nlink == 1]
        assert handle.bytes_written == sum(path.stat().st_size for path in new)
        assert ("compression" in summary_of(folder)) == (compression != "none")
    assert linked == [[], [], [".frames"], [".frames"], []]


def test_a_damaged_file_is_not_linked_again(tmp_path):
    with engines.Checkpointer(tmp_path, compression="zstd", incremental=True) as checkpointer:
        checkpointer.save(1, trained())
        flip(data_files(tmp_path / "step-00000001")[0], -1)
        assert_same(engines.load(checkpointer.save(2, trained()).path), trained())


def test_a_plain_tier_and_its_compressed_copy_stand_in_for_each_other(tmp_path):
    writer = {"type": "nebula", "local_path": str(tmp_path / "tier")}
    with engines.Checkpointer(tmp_path / "run", writer=writer, compression="zstd") as checkpointer:
        checkpointer.save(1, trained())
    (tier,), copy = (tmp_path / "tier").glob("**/step-00000001"), tmp_path / "run" / "step-00000001"
    assert "compression" not in summary_of(tier) and data_bytes(copy) < 0.8 * data_bytes(tier)
    for victim in (data_files(tier)[0], next(tier.glob("*-rank*.json"))):
        flip(victim, 200)
        warns = pytest.warns(engines.CheckpointWarning, match="another copy")
        with warns, engines.Checkpointer(tmp_path / "run", writer=writer) as checkpointer:
            checkpointer.resume(live := trained(1))
        assert_same(live, trained())
        flip(victim, 200)
    flip(data_files(copy)[0], 200)
    with warnings.catch_warnings(), engines.Checkpointer(tmp_path / "run", writer=writer) as checkpointer:
        warnings.simplefilter("error", engines.CheckpointWarning)
        assert checkpointer.resume(trained(1)) == 1


@pytest.mark.parametrize("writer", ["fast", "torch"])
def test_object_stores_take_whole_parts_and_any_driver_works(s3, writer):
    state = trained(size=2_000_001)
    for url, options in ((s3.url, s3.options), (f"memory://compressed-{writer}", {})):
        keys = {"storage_options": options, "writer": writer, "compression": "zstd", "incremental": True}
        with engines.Checkpointer(url, keep_last=1, **keys) as checkpointer:
            assert 8 << 20 < checkpointer.save(1, {"model": state}).bytes_written < 9_600_000
            assert checkpointer.save(2, {"model": state}).bytes_written < 10_000
            checkpointer.resume(live := {"model": trained(1, 2_000_001)})
        assert_same(live["model"], state)
    assert s3.uploads() == []


def test_the_command(tmp_path, cli):
    for step, compression in enumerate(["none", "zstd"]):
        with engines.Checkpointer(tmp_path / "run", compression=compression) as checkpointer:
            checkpointer.save(step, {"model": trained()})
    plain, packed = sorted((tmp_path / "run").glob("step-*"))
    listed = cli("ls", tmp_path / "run", "--json").json["checkpoints"]
    assert [(c["compression"], c["stored_bytes"]) for c in listed] == [
        (None, None),
        ("zstd", data_bytes(packed)),
    ]
    assert "zstd" in cli("ls", tmp_path / "run").row(packed.name)
    assert "zstd" in cli("inspect", packed).row("Compression")
    assert cli("diff", plain, packed).status == cli("verify", packed).status == 0
    assert cli("export", packed, tmp_path / "out.pt", "--to", "torch").status == 0
    exported = torch.load(tmp_path / "out.pt")
    exported = exported.get("model", exported)
    assert all(torch.equal(exported[key], value) for key, value in trained().items())
    flip(packed / files_of(packed)[0]["name"], 0)
    assert "damaged" in cli("verify", packed).row(packed.name)
