"""The manual's Slurm script, under bash, with stand-ins for Slurm's commands."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.engines.faults.disk import until

PAGE = (Path(__file__).parents[2] / "docs" / "multi-node.md").read_text()
SCRIPT = re.search(r"```sh\n(#!/bin/bash\n.*?)```", PAGE, re.DOTALL)[1]
STAND_INS = {
    "scontrol": '[ "$1" = show ] && echo node1 || echo "scontrol $*" >> log',
    "scancel": '[ "$*" = "--signal=TERM 77" ] && kill -TERM "$(cat step)"',
    # As torchrun does, it fails after a signal, however well the last save went.
    "srun": """
        trap 'sleep 0.2; echo saved >> log; exit 1' TERM
        echo $$ > step.new; mv step.new step
        until [ -e status ]; do sleep 0.02; done
        exit "$(cat status)"
    """,
}


@pytest.mark.parametrize("status", [None, 0, 3], ids=["time limit", "finished", "failed"])
def test_it_requeues_after_the_last_save_and_only_at_the_time_limit(tmp_path, status):
    for name, text in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "log").touch()
    if status is not None:
        (tmp_path / "status").write_text(str(status))
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "77"}
    with subprocess.Popen(["bash", "-c", SCRIPT], cwd=tmp_path, env=env) as job:
        try:
            if status is None:
                until((tmp_path / "step").exists)
                job.send_signal(signal.Signals["SIG" + re.search(r"#SBATCH --signal=B:(\w+)@", SCRIPT)[1]])
            assert job.wait(30) == (status or 0)
        finally:
            (tmp_path / "status").write_text("0")
    assert (tmp_path / "log").read_text() == ("saved\nscontrol requeue 77\n" if status is None else "")
