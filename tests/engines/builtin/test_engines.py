import errno
import os
import subprocess
import sys
import threading

import psutil
import pytest
import torch

import engines
from tests.engines.support import ASYNC, ENGINES, Gate, assert_same, data_files, flip, train, trained

SIZES = [0, 1, 511, 4097, (1 << 20) + 3, (9 << 20) + 5]


def noise(size):
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(size))


@pytest.mark.parametrize("writer", ENGINES)
def test_every_engine_reads_what_every_engine_wrote(tmp_path, writer):
    state = trained()
    with engines.Checkpointer(tmp_path, writer=writer) as checkpointer:
        checkpointer.save(2, state)
    for reader in ENGINES:
        fresh = trained(seed=1, steps=0)
        with engines.Checkpointer(tmp_path, writer=reader) as checkpointer:
            assert checkpointer.resume(fresh) == 2
        for key in state:
            assert_same(fresh[key].state_dict(), state[key].state_dict())


@pytest.mark.parametrize("writer", ENGINES)
def test_sizes_around_the_alignment_of_direct_io_in_a_state_that_grows_and_shrinks(tmp_path, writer):
    with engines.FolderWriter(writer=writer) as folders:
        for size in [*SIZES, 7]:
            folders.save({"data": noise(size)}, tmp_path).wait()
            assert_same(engines.load(tmp_path), {"data": noise(size)})


def is_direct(descriptor):
    import fcntl

    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)


@pytest.mark.parametrize("writer", ["fast", "pinned"])
@pytest.mark.parametrize("trouble", ["none", "open", "write", "short"])
def test_a_filesystem_that_refuses_direct_io_gets_the_same_bytes(tmp_path, monkeypatch, writer, trouble):
    real_open, real_write, direct = os.open, os.pwrite, []

    def refusing_open(path, flags, *rest):
        if trouble == "open" and flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, flags, *rest)

    def refusing_write(descriptor, data, offset):
        direct.append(is_direct(descriptor))
        if trouble == "write" and direct[-1]:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_write(
            descriptor, data[: 4096 * 50 if direct[-1] else 100_001] if trouble == "short" else data, offset
        )

    monkeypatch.setattr(os, "open", refusing_open)
    monkeypatch.setattr(os, "pwrite", refusing_write)
    state = {size: noise(size) for size in SIZES}
    engines.save(state, tmp_path, writer=writer)
    assert_same(engines.load(tmp_path), state)
    assert any(direct) == (trouble != "open")
    direct.clear()
    engines.save(state, tmp_path, writer={"type": writer, "direct_io": False})
    assert not any(direct)


@pytest.mark.parametrize("writer", ENGINES)
def test_a_flipped_bit_anywhere_in_a_data_file_is_found(tmp_path, writer):
    engines.save({str(index): noise(100 + index) for index in range(2000)}, tmp_path, writer=writer)
    (file,) = data_files(tmp_path)
    for offset in (0, 70_000, file.stat().st_size // 2, -70_000, -1):
        flip(file, offset)
        with pytest.raises(engines.CorruptCheckpoint, match=file.name):
            engines.load(tmp_path)
        flip(file, offset)


@pytest.mark.parametrize("writer", ASYNC)
def test_a_save_holds_the_tensors_and_python_values_of_its_moment(tmp_path, monkeypatch, writer):
    gate, state = Gate(monkeypatch, tmp_path), trained(steps=1) | {"extra": {"step": 3, "seen": [1, 2]}}
    expected = trained(steps=1)
    with engines.Checkpointer(tmp_path / "run", writer=writer) as checkpointer, gate:
        handle = checkpointer.save(1, state)
        train(state["model"], state["optimizer"], 1, first=1)
        state["extra"]["step"] = 4
        state["extra"]["seen"].append(3)
        assert not handle.done() and checkpointer.steps() == []
    saved = engines.load(handle.path)
    assert saved["extra"] == {"step": 3, "seen": [1, 2]}
    assert_same(saved["model"], expected["model"].state_dict())
    assert [entry["step"].item() for entry in saved["optimizer"]["state"].values()] == [1] * 4
    assert not any(parameter.is_shared() for parameter in state["model"].parameters())


@pytest.mark.parametrize("writer", ASYNC)
def test_a_load_and_the_next_save_wait_for_the_save_in_flight(tmp_path, monkeypatch, writer):
    gate = Gate(monkeypatch, tmp_path)
    with engines.Checkpointer(tmp_path / "run", writer=writer) as checkpointer:
        for step, call in ((1, checkpointer.resume), (2, lambda state: checkpointer.save(3, state))):
            with gate:
                handle = checkpointer.save(step, {"value": torch.tensor(step)})
                with pytest.raises(TimeoutError):
                    handle.wait(0.01)
                threading.Timer(0.1, gate.open).start()
                state = {"value": torch.tensor(0)}
                call(state)
                assert handle.done()
                assert state["value"] == (1 if step == 1 else 0)


def test_a_handle_can_be_awaited(tmp_path):
    import asyncio

    async def job():
        with engines.Checkpointer(tmp_path, writer="pinned") as checkpointer:
            handle = await checkpointer.save(1, {"value": torch.ones(3)})
            return handle, checkpointer.steps()

    handle, steps = asyncio.run(job())
    assert steps == [1] and handle.persisted() and handle.bytes_written > 12 and handle.duration > 0


def test_the_writer_process_has_no_torch_and_serves_every_save(tmp_path):
    before = set(psutil.Process().children())
    with engines.Checkpointer(tmp_path, writer="decoupled") as checkpointer:
        checkpointer.save(1, trained()).wait()
        (writer,) = set(psutil.Process().children()) - before
        checkpointer.save(2, trained()).wait()
        assert set(psutil.Process().children()) - before == {writer}
        assert not any("torch" in os.path.basename(region.path) for region in writer.memory_maps())
    assert not writer.is_running()


def test_a_script_needs_no_main_guard_and_imports_only_its_engine(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import sys, engines\n"
        "assert 'torch' not in sys.modules\n"
        "print('started')\n"
        "engines.Checkpointer('run', writer='decoupled').save(1, {'value': 5})\n"
        "assert 'engines.builtin.pinned' not in sys.modules\n"
    )
    result = subprocess.run(
        [sys.executable, script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert (result.stdout, result.stderr) == ("started\n", "")
    assert engines.load(tmp_path / "run" / "step-00000001") == {"value": 5}


@pytest.mark.parametrize("writer", ENGINES)
def test_prepare_saves_nothing_and_the_save_after_it_is_of_its_own_moment(tmp_path, writer):
    state = {"value": torch.zeros(1 << 20)}
    with engines.Checkpointer(tmp_path, writer=writer) as checkpointer:
        checkpointer.prepare(state)
        assert checkpointer.steps() == []
        state["value"] += 1
        handle = checkpointer.save(1, state)
    assert_same(engines.load(handle.path), state)
