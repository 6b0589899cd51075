import os
import signal

import pytest
import torch
import torch.distributed as dist

import engines
from engines.storage.direct import LocalWriter
from engines.testing import run_ranks
from tests.engines.cli.samples import files, fill, flip, folder
from tests.engines.faults.states import debris


def state(step):
    generator = torch.Generator().manual_seed(0)
    frozen = {name: torch.rand(40_000, generator=generator).bfloat16() for name in "abc"}
    return {"frozen": frozen, "w": torch.full((50_000,), step), "own": engines.PerRank(torch.ones(2))}


def _save(root):
    with engines.Checkpointer(root / "run", incremental=True) as ckpt:
        for step in (1, 2):
            ckpt.save(step, state(step))
    with engines.Checkpointer(root / f"node-{dist.get_rank()}") as ckpt:
        ckpt.save(2, state(2))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    run_ranks(_save, 2, root := tmp_path_factory.mktemp("copying"))
    return root


def same(one, other):
    torch.testing.assert_close(engines.load(one), engines.load(other), rtol=0, atol=0)


def test_through_a_store_and_a_compressor_and_back(root, tmp_path, s3, cli):
    source, seen = folder(root / "run", 2), []
    engines.record(source, {"score": 3})
    options = {"storage_options": s3.options, "progress": lambda *done: seen.append(done)}
    packed = engines.copy_checkpoint(root / "run", s3.url, compression="zstd", **options)
    assert seen == sorted(seen) and seen[-1][0] == seen[-1][1] > packed.nbytes > 0
    assert engines.copy_checkpoint(s3.url, tmp_path / "kept", **options).compression == "zstd"
    back = cli("copy", tmp_path / "kept", tmp_path / "back", "--compression", "none", "--json").json
    ours = {path.name: data for path, data in files(source).items() if not path.name.startswith(".")}
    assert {path.name: data for path, data in files(folder(tmp_path / "back", 2)).items()} == ours
    assert "score=3" in cli("ls", tmp_path / "back").out
    again = engines.copy_checkpoint(source, tmp_path / "back")
    assert (again.nbytes, again.reused_bytes) == (0, back["nbytes"])


def _killed(source, out):
    def progress(done, total):
        if done > 0.7 * total:
            os.kill(os.getpid(), signal.SIGKILL)

    engines.copy_checkpoint(source, out, compression="zstd", progress=progress)


def test_a_killed_copy_is_no_checkpoint_and_goes_on_with_what_is_intact(root, tmp_path):
    with pytest.raises(Exception, match=r"SIGKILL|-9"):
        run_ranks(_killed, 1, root / "run", tmp_path)
    assert engines.Checkpointer(tmp_path).steps() == []
    spoiled = max(folder(tmp_path, 2).glob("*rank00000*.frames"), key=os.path.getsize)
    spoiled.write_bytes(spoiled.read_bytes()[::-1])
    size = spoiled.stat().st_size
    result = engines.copy_checkpoint(root / "run", tmp_path, compression="zstd")
    assert result.nbytes > size and result.reused_bytes > 0
    same(result.path, folder(root / "run", 2))
    assert not [path for path in folder(tmp_path, 2).iterdir() if path.suffix not in (".json", ".frames")]


def test_the_nodes_parts_are_gathered(root, tmp_path):
    assert engines.copy_checkpoint(root / "node-1", tmp_path).missing_ranks == (0,)
    assert engines.Checkpointer(tmp_path).steps() == []
    same(engines.copy_checkpoint(root / "node-0", tmp_path).path, folder(root / "run", 2))
    assert debris(tmp_path) == []


def test_a_folder_of_the_torch_engine(tmp_path):
    engines.save(state(1), tmp_path / "a", writer="torch")
    same(engines.copy_checkpoint(tmp_path / "a", tmp_path / "b").path, tmp_path / "a")
    assert sorted(os.listdir(tmp_path / "b")) == sorted(os.listdir(tmp_path / "a"))


def test_nothing_wrong_is_committed_and_nothing_is_replaced(tmp_path, cli, monkeypatch):
    run, other, out = fill(tmp_path / "run", {1: 0, 2: 0}), fill(tmp_path / "other", {2: 0}), tmp_path / "out"
    before = files(other)
    for argv, message in [
        ([run, other], "holds another checkpoint"),
        ([run, run], "onto itself"),
        ([run, folder(out, 3)], "named as step 3"),
        ([run, out, "--compression", "zip"], "Choose from"),
    ]:
        result = cli("copy", *argv)
        assert result.status == 2 and message in result.err
    assert files(other) == before and not out.exists()
    with engines.Checkpointer(other) as ckpt:
        ckpt.save(3, {})
        assert "A job is writing" in cli("copy", run, other, "--step", 1).err
    damaged = flip(folder(run, 1))
    result = cli("copy", run, out, "--step", 1)
    assert result.status == 1 and damaged.name in result.err
    write = LocalWriter.write
    monkeypatch.setattr(
        LocalWriter, "write", lambda self, at, data: write(self, at, memoryview(bytes(len(data))))
    )
    assert "does not read back" in cli("copy", run, out).err
    assert not [*out.glob("*/manifest.json")]
