"""Replicas among real hosts: network namespaces, each with its own torchrun agent, host name and tier."""

import json
import os
import subprocess
import sys

import pytest
import torch

import engines
from tests.engines.tiers import elastic_job, three_hosts


def in_namespaces(*arguments):
    as_root = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    unshare = ["unshare", *as_root, "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return [*unshare, sys.executable, three_hosts.__file__, *map(str, arguments)]


@pytest.mark.slow
def test_an_elastic_job_goes_on_from_the_last_replicated_step_without_a_host_that_is_cut_off(tmp_path):
    environment = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    try:
        subprocess.run(
            in_namespaces(tmp_path, "--wire-only"), env=environment, capture_output=True, check=True
        )
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", b"").decode().partition("\n")[0] or error
        pytest.skip(f"needs `unshare`, `ip` and the right to make network namespaces: {reason}")

    subprocess.run(in_namespaces(tmp_path), env=environment, check=True, timeout=280)

    assert json.loads((tmp_path / "cut").read_text()) == ["step-00000001"]
    for host in ("node0", "node1"):
        assert json.loads((tmp_path / f"resumed-{host}-of-2").read_text()) == elastic_job.CUT_AT
    weights = torch.arange(float(elastic_job.SIZE))
    for step in range(1, elastic_job.STEPS + 1):
        elastic_job.update(weights, step)
        if step in (elastic_job.CUT_AT, elastic_job.STEPS):
            assert torch.equal(engines.load(tmp_path / f"run/step-{step:08d}")["weights"], weights)
