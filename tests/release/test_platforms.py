"""Systems and builds of Python that lack something."""

import errno
import os
import resource
import subprocess
import sys

import pytest
import torch

import engines
from engines.runtime.memory import create_shared
from zero_core import ZeroPlugin


@pytest.mark.parametrize("package", ["engines", "zero_core"])
def test_windows_is_refused_in_one_sentence(package):
    script = f"import sys; sys.platform = 'win32'; import {package}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr.splitlines()[-1] == (
        "ImportError: zero-ckpt needs POSIX files and processes, so on Windows it runs only inside WSL 2."
    )


@pytest.mark.filterwarnings("error::engines.CheckpointWarning")
def test_decoupled_needs_no_memfd_create_from_python(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with engines.Checkpointer(tmp_path, writer="decoupled") as ckpt:
        handle = ckpt.save(1, {"w": torch.arange(3)})
    assert engines.load(handle.path)["w"].tolist() == [0, 1, 2]


def test_shared_memory_is_not_inherited_and_its_failure_has_an_errno():
    with open(create_shared(4096), "rb") as memory:
        assert not os.get_inheritable(memory.fileno())
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(OSError) as failure:
            create_shared(4096)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert failure.value.errno == errno.EMFILE


@pytest.mark.parametrize(("version", "warned"), [((3, 12, 2), True), ((3, 12, 3), False)])
def test_a_python_that_starts_no_thread_at_exit_brings_a_warning(version, warned):
    script = f"from engines.runtime import exit; exit.sys.version_info = {version}; exit.at_exit(bool)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert ("Call close()" in done.stderr) == warned


class _Parents:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return os.getppid()


def test_loader_workers_are_forked_if_they_must_outlive_a_signal(tmp_path):
    with ZeroPlugin(checkpoint={"directory": tmp_path, "save_on_signal": True}) as zero:
        assert [batch.item() for batch in zero.prepare_dataloader(_Parents(), num_workers=1)] == [os.getpid()]
