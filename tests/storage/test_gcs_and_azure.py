"""Google's and Azure's stores, on their emulators and with rights on objects only."""

import errno
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fsspec.core import url_to_fs

import engines
from engines.compression import auto
from engines.hosts import dcp
from engines.storage import retry
from engines.storage.remote import gcs
from engines.storage.remote.urls import open_url
from engines.testing.ranks import run_ranks
from engines.torch_private import dcp_fsspec_reader, dcp_fsspec_writer
from tests.engines.compression.support import trained
from tests.engines.storage.remote import test_locations as contract
from tests.engines.storage.remote.test_engines import check, save_prune_and_resume, state_at
from tests.engines.storage.remote.test_s3 import upload, uses
from tests.rigs.emulators import AzureContainer

pytestmark = pytest.mark.storage
DATA = random.Random(0).randbytes((9 << 20) + 5)


@pytest.fixture
def folder(store, monkeypatch):
    monkeypatch.setattr(retry, "PAUSES", (0,) * 4)
    monkeypatch.setattr(gcs, "CHUNK", 2 << 20)
    return open_url(store.url + "/a b+c", store.options)


def test_what_every_location_promises(folder, monkeypatch):
    contract.test_a_file_with_a_gap_or_a_discarded_one_never_appears(folder)
    contract.test_small_files(folder)
    contract.test_an_exclusive_write_leaves_the_first(folder)
    for blocks, extra in [(0, 0), (2, 3)]:
        contract.test_large_files_take_blocks_in_any_order(folder, blocks, extra, monkeypatch)


@pytest.mark.parametrize("how", [{}, {"after": True}])
def test_each_request_of_a_write_can_be_repeated(store, folder, how):
    def once_more(request):
        """Every third attempt fails, before or after it has taken effect."""
        if request.startswith(("PUT", "POST")) and (len(attempts) % 3 == 0):
            faults.append(store.fail("^(PUT|POST)", 503, "ServerBusy", times=1, **how))
        attempts.extend([request] * request.startswith(("PUT", "POST")))

    attempts, faults = [], []
    store.server.watch = once_more
    folder.write("lease", b"mine", exclusive=True)
    upload(folder, DATA)
    assert sum(fault.hits for fault in faults) >= 2
    assert folder.read("lease", 9) == b"mine" and folder.read("data", len(DATA)) == DATA


def test_an_outage_is_sat_out_and_reads_run_in_parallel(store, folder):
    folder = folder.within(30)
    store.weather.outage(1)
    upload(folder, DATA[:4000])
    reader, together = folder.open("data"), threading.Barrier(4)
    store.server.watch = lambda request: together.wait(20)
    buffers = [memoryview(bytearray(1000)) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(reader.read_into, range(0, 4000, 1000), buffers)) == [1000] * 4
    assert b"".join(buffers) == DATA[:4000] and not together.broken


def test_a_missing_bucket_or_refused_access_is_no_empty_folder(store, folder):
    options = store.options_on("mis-typed") if isinstance(store, AzureContainer) else store.options
    for use in uses(open_url(store.url.replace(store.name, "mis-typed"), options))[:-1]:
        with pytest.raises(OSError, match="bucket mis-typed does not exist"):
            use()
    fault = store.fail("", 403, "AuthorizationFailure")
    with pytest.raises(OSError, match="rights on the bucket") as caught:
        folder.within(60).names()
    assert (caught.value.errno, fault.hits) == (errno.EACCES, 1)


def test_two_ranks_save_and_one_resumes(store):
    store.weather.burst = 1
    run_ranks(save_prune_and_resume, 2, store.url, store.options, ["fast", "decoupled"], 100_000)
    state = {"weights": torch.zeros(100_000)}
    with engines.Checkpointer(f"{store.url}/decoupled", storage_options=store.options) as checkpointer:
        assert checkpointer.resume(state) == 2
    assert torch.equal(state["weights"], state_at(2, 100_000)["weights"])


def test_unchanged_data_is_copied_on_the_server(store):
    frozen = torch.nn.Linear(1200, 1200).requires_grad_(False)
    with engines.Checkpointer(
        store.url, storage_options=store.options, incremental=True, keep_last=1
    ) as ckpt:
        ckpt.save(1, {"model": frozen, **state_at(1)})
        assert ckpt.save(2, {"model": frozen, **state_at(2)}).bytes_written < 100_000
        state = {"model": torch.nn.Linear(1200, 1200), **state_at(0)}
        assert ckpt.resume(state) == 2
    check(state, 2)
    assert torch.equal(state["model"].weight, frozen.weight)


def test_compressed_saves_are_incremental_and_are_copied_out_and_back(store, tmp_path, monkeypatch):
    monkeypatch.setattr(auto.Conditions, "pay", lambda self: True)
    monkeypatch.setattr(gcs, "CHUNK", 2 << 20)
    frozen, live = torch.nn.Linear(1700, 1700).requires_grad_(False), torch.nn.Linear(1700, 1700)
    options = {"storage_options": store.options}
    keys = {"incremental": True, "keep_last": 1, **options}
    with engines.Checkpointer(store.url, compression="auto", **keys) as ckpt:
        assert ckpt.save(1, {"model": frozen, **trained(1)}).bytes_written < 12_500_000  # Of 14 MB.
    with engines.Checkpointer(store.url, compression="zstd", **keys) as ckpt:
        assert ckpt.resume({"model": live.requires_grad_(False), **trained(0)}) == 1
        assert ckpt.save(2, {"model": live, **trained(2)}).bytes_written < 2_100_000  # Of 2.4 MB.
    plain = engines.copy_checkpoint(store.url, tmp_path, compression="none", **options)
    packed = engines.copy_checkpoint(tmp_path, f"{store.url}-copy", compression="zstd", **options)
    assert (plain.compression, packed.compression) == (None, "zstd") and packed.nbytes < 0.9 * plain.nbytes
    expected = {"model": frozen.state_dict(), **trained(2)}
    for loaded in (engines.load(plain.path), engines.load(packed.path, **options)):
        torch.testing.assert_close(loaded, expected, rtol=0, atol=0)


def test_the_stand_in_for_dcp_makes_no_client_without_the_options(store, monkeypatch):
    def with_options(url, **options):
        assert options.items() >= store.options.items()
        return url_to_fs(url, **options)

    monkeypatch.setattr("torch.distributed.checkpoint._fsspec_filesystem.url_to_fs", with_options)
    dcp.configure(storage_options=store.options)
    try:
        dcp.save({"n": 1}, checkpoint_id=f"{store.url}/1")
        dcp.load(first := {"n": 0}, checkpoint_id=f"{store.url}/1")
        dcp.configure()
        dcp.save({"n": 2}, dcp_fsspec_writer()(store.url, **store.options), checkpoint_id=f"{store.url}/2")
        reader = dcp_fsspec_reader()(f"{store.url}/1", **store.options)
        dcp.load(second := {"n": 0}, reader, checkpoint_id=f"{store.url}/2")
    finally:
        dcp.configure()
    assert (first, second) == ({"n": 1}, {"n": 2})


def test_an_exit_handler_can_write_and_only_the_endpoint_is_contacted(store):
    script = f"""
import atexit, os, sys
def guard(event, arguments):
    if event == "socket.connect" and arguments[1][:2] != ("127.0.0.1", {store.server._http.server_port}):
        print("refused to connect to", arguments[1], file=sys.stderr)
        os._exit(1)
sys.addaudithook(guard)
del os.environ["GCSFS_NO_TELEMETRY"]
atexit.register(lambda: folder.write("late", os.environ.get("GCSFS_NO_TELEMETRY", "1").encode()))
from engines.storage.remote.urls import open_url
folder = open_url({store.url!r}, {store.options!r})
folder.names()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert open_url(store.url, store.options).read("late", 9) == b"1"
