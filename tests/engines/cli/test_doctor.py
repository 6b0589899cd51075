import errno
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from importlib import metadata

import psutil
import pytest
import yaml

import engines
from engines.cli.doctor import examination, storage, versions
from engines.cli.doctor.scratch import choose_scratch
from engines.registry import engine_packages
from engines.tuning import Machine, choose
from tests.engines.faults.states import listed
from tests.s3 import KEY, SECRET

# A long limit and small files: a busy machine must not look like a hang.
ROOMY = ["--time-limit", "250s", "--max-size", "2MB"]
ENGINE = """
import ctypes, os, pathlib, time
from engines.builtin.decoupled.engine import DecoupledEngine
from engines.builtin.fast import FastEngine

class Crashes(FastEngine):
    def write(self, snapshot, ticket):
        print("not JSON")
        ctypes.string_at(0)

class Quotes(FastEngine):
    def write(self, snapshot, ticket):
        raise RuntimeError(f"cannot log in with {self.config.storage_options}, {os.environ['VENDOR_TOKEN']}")

class Flips(FastEngine):
    def write(self, snapshot, ticket):
        commit = super().write(snapshot, ticket)
        with next(pathlib.Path(ticket.folder.path()).glob("*.safetensors")).open("r+b") as file:
            file.seek(-9, 2)
            file.write(b"damaged!")
        return commit

class Hangs(DecoupledEngine):
    def write(self, snapshot, ticket):
        super().write(snapshot, ticket)
        os.kill(self._writer.process.pid, 19)
        pathlib.Path(__file__).with_name("writer").write_text(str(self._writer.process.pid))
        time.sleep(1000)

class Needy(FastEngine):
    class Options(FastEngine.Options):
        account: str
"""


def by_check(result):
    return {
        finding["check"]: finding for finding in result.json["findings"] if finding["section"] != "versions"
    }


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder on the path of this process and of the workers."""
    folder = tmp_path / "site"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    return folder


@pytest.fixture
def only(site, monkeypatch):
    """Installs the engines above, and has the doctor try just those that are named, after `fast`."""
    (site / "sick_engines.py").write_text(ENGINE)
    (info := site / "sick-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: sick\nVersion: 1.0\n")

    def only(*names):
        own = "".join(
            f"{name} = sick_engines:{name.title()}\n" for name in names if name not in ("torch", "pinned")
        )
        (info / "entry_points.txt").write_text(f"[zero_ckpt.engines]\n{own}")
        monkeypatch.setattr(
            examination, "engine_packages", lambda: dict.fromkeys(["fast", *names], "sick 1.0")
        )

    only()
    return only


@pytest.fixture
def in_workers(site):
    def patch(source):
        (site / "sitecustomize.py").write_text("import errno, os, shutil, time\n" + textwrap.dedent(source))

    return patch


def test_a_fit_machine_passes_beside_a_live_job_and_the_advice_works(cli, run, tmp_path):
    with engines.Checkpointer(run) as job:
        job.save(1, {"x": 1})
        before = listed(run)
        result = cli("doctor", run, *ROOMY)
        assert listed(run) == before
        job.save(2, {"x": 2})
    assert (result.status, result.err) == (0, "") and "Fit for checkpoints" in result.out
    rows = [line for line in result.out.splitlines() if line.startswith("engines ")]
    assert sorted(row.split()[1] for row in rows if row.endswith("and equal.")) == sorted(engine_packages())
    pasted = tmp_path / "train.yaml"
    pasted.write_text(result.out.split("\n\n")[1])
    assert cli("config", pasted).status == 0
    with engines.Checkpointer.from_config(pasted) as advised:
        assert (advised.engine, advised.resume({"x": 0})) == ("decoupled", 2)


@pytest.mark.slow
def test_each_sick_engine_is_a_finding_and_the_rest_are_still_tried(cli, run, only):
    only("absent", "crashes", "flips", "needy", "torch")
    result = cli("doctor", run / "not" / "yet", "--json", *ROOMY)
    found = by_check(result)
    assert (result.status, result.json["fit"], os.listdir(run)) == (1, False, [])
    assert "no attribute 'Absent'" in found["absent"]["detail"]
    assert "signal 11" in found["crashes"]["detail"] and "sick_engines.py" in found["crashes"]["log"]
    assert found["flips"]["status"] == "failed" and "Corrupt" in found["flips"]["detail"]
    assert found["needy"]["status"] == "warning" and "needs account" in found["needy"]["detail"]
    assert found["torch"]["status"] == "ok"
    advised = result.json["advice"]["config"]["checkpoint"]
    assert (advised["writer"]["type"], advised["fallback"]) == ("fast", "torch")


@pytest.mark.slow
def test_a_hung_engine_is_ended_with_its_writer(cli, run, only, site, monkeypatch):
    only("hangs")
    monkeypatch.setattr(examination, "_ENGINE_SHARE", 0.02)
    result = cli("doctor", run, "--json", *ROOMY)
    hung = by_check(result)["hangs"]
    assert result.status == 1 and "did not finish" in hung["detail"] and "sick_engines.py" in hung["log"]
    assert gone(int((site / "writer").read_text())) and os.listdir(run) == []


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_an_interruption_leaves_nothing(run, only, site, tmp_path, number):
    only("hangs")
    (tmp_path / "train.yaml").write_text(
        yaml.safe_dump({"checkpoint": {"directory": str(run), "writer": "hangs"}})
    )
    command = [sys.executable, "-m", "engines", "doctor", "--config", tmp_path / "train.yaml", *ROOMY]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as doctor:
        while not (site / "writer").exists() and doctor.poll() is None:
            time.sleep(0.05)
        assert os.listdir(run)
        doctor.send_signal(number)
        assert (doctor.stderr.read(), doctor.wait()) == ("zero-ckpt: interrupted\n", 130)
    assert gone(int((site / "writer").read_text())) and os.listdir(run) == []


def test_a_read_only_folder_and_a_broken_torch_are_findings(cli, run, in_workers, site):
    (site / "torch.py").write_text("raise OSError('libcudart.so.12: cannot open shared object file')")
    in_workers("""
        def refuse(path, *_): raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)
        os.mkdir = refuse
    """)
    result = cli("doctor", run, *ROOMY)
    assert (result.status, result.err) == (1, "") and "Failed: access, torch." in result.out
    assert "Read-only file system" in result.row("storage") and "libcudart" in result.row("devices")
    assert "Traceback" not in result.out and "checkpoint:" not in result.out


@pytest.mark.slow
def test_full_and_plain_storage_gets_little_work_and_advice_to_suit(cli, run, only, in_workers):
    in_workers("""
        def refuse(*_, **__): raise OSError(errno.EPERM, "Operation not permitted")
        def no_direct(path, flags, *more, open=os.open, **keys):
            return refuse() if flags & os.O_DIRECT else open(path, flags, *more, **keys)
        os.link, os.open = refuse, no_direct
        shutil.disk_usage = lambda path: shutil._ntuple_diskusage(10**9, 0, 8_000_000)
    """)
    result = cli("doctor", run, "--json", "--time-limit", "250s")
    found = by_check(result)
    assert result.status == 0
    assert {found[check]["status"] for check in ("access", "hard links", "direct I/O")} == {"warning"}
    assert found["write"]["figures"]["bytes"] <= 1_000_000 and found["fast"]["figures"]["bytes"] <= 510_000
    assert result.json["advice"]["config"]["checkpoint"]["writer"]["direct_io"] is False


@pytest.mark.parametrize("trouble", ["slow", "quota"])
def test_the_measured_file_stays_as_small_as_the_storage_needs(run, monkeypatch, trouble):
    def pwrite(descriptor, data, offset, real=os.pwrite):
        if trouble == "slow":
            time.sleep(len(data) / 2e6)
        elif len(data) > 300_000:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        return real(descriptor, data, offset)

    scratch = choose_scratch(str(run), {})
    scratch.folder.make()
    monkeypatch.setattr(os, "pwrite", pwrite)
    seconds = 0.5 if trouble == "slow" else 100
    rates = storage.measure_rates(scratch, most=10**9, seconds=seconds, tuning=choose(Machine(2), "local"))
    assert rates.nbytes <= 10**6 and rates.full == (trouble == "quota") and scratch.folder.names() == []


@pytest.mark.slow
def test_a_driver_that_cuda_cannot_use_is_a_finding_and_engines_run_on_the_cpu(cli, run, only, site):
    (site / "sitecustomize.py").write_text(
        "import sys, warnings\n"
        "def spoil(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'engines.checkpointer.front':\n"
        "        sys.modules['torch'].cuda.is_available = lambda: warnings.warn('The driver is too old')\n"
        "sys.addaudithook(spoil)"
    )
    result = cli("doctor", run, "--json", *ROOMY)
    found = by_check(result)
    assert result.status == 1 and "driver is too old" in found["GPU"]["detail"]
    assert (found["fast"]["status"], found["fast"]["figures"]["device"]) == ("ok", "cpu")


def test_storage_without_rename_is_not_fit(cli, run, in_workers, site):
    (site / "torch.py").write_text("raise ImportError('not needed here')")
    in_workers("""
        def refuse(*_): raise OSError(errno.ENOSYS, "Function not implemented")
        os.replace = refuse
    """)
    found = by_check(cli("doctor", run, "--json", *ROOMY))
    assert (found["access"]["status"] != "failed", found["rename"]["status"]) == (True, "failed")
    assert "cannot rename files" in found["rename"]["detail"] and os.listdir(run) == []


def test_with_no_time_there_is_no_verdict(cli, run):
    result = cli("doctor", run, "--json", "--time-limit", "0.001")
    assert (result.status, result.json["fit"], os.listdir(run)) == (2, None, [])


@pytest.mark.slow
def test_an_object_store_is_left_empty_and_no_credential_is_shown(cli, s3, only, tmp_path, monkeypatch):
    only("quotes", "pinned")
    monkeypatch.setenv("VENDOR_TOKEN", "token-from-the-environment")
    config = tmp_path / "train.json"
    config.write_text(json.dumps({"checkpoint": {"storage_options": s3.options}}))
    url = s3.url.replace("://", f"://{KEY}:{SECRET}@")
    result = cli("doctor", url, "--storage-from", config, "--json", *ROOMY)
    found = by_check(result)
    assert [check for check, finding in found.items() if finding["status"] != "ok"] == ["quotes"]
    assert "cannot log in" in found["quotes"]["detail"]
    assert not any(secret in result.out + result.err for secret in (KEY, SECRET, "from-the-environment"))
    assert result.json["advice"]["config"]["checkpoint"]["directory"] == s3.url
    assert (s3.keys(), s3.uploads()) == ([], [])


def test_a_url_with_real_folders_keeps_those_that_were_there(cli, run, only):
    result = cli("doctor", f"local://{run}/not/yet", *ROOMY)
    assert (result.status, os.listdir(run)) == (0, [])


def test_versions_are_judged_by_the_packages_own_requirements(monkeypatch):
    def version(name, real=metadata.version):
        if name == "xxhash":
            raise metadata.PackageNotFoundError(name)
        return "0.0.1" if name in ("torch", "peft") else real(name)

    monkeypatch.setattr(metadata, "version", version)
    unusual = {
        finding.check: finding.status for finding in versions.check_versions() if finding.status != "ok"
    }
    assert unusual == {"torch": "failed", "xxhash": "failed", "peft": "warning"}


@pytest.mark.parametrize("flags", ["--device tpu", "--time-limit soon", "--max-size 0", "-o key=hunter2"])
def test_a_mistaken_flag_is_an_error(cli, run, flags):
    result = cli("doctor", run, *flags.split())
    assert (result.status, result.out, os.listdir(run)) == (2, "", []) and "hunter2" not in result.err
