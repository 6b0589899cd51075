"""`python -m tests.sweep [PART_OF_A_NAME ...]`: real architectures train, resume and reshard under ZeRO."""

import collections
import multiprocessing.forkserver
import os
import sys
import tempfile
from pathlib import Path


def main(wanted):
    os.environ["HF_HUB_OFFLINE"] = "1"
    # Each rank is then a fork that has all the libraries imported.
    multiprocessing.set_forkserver_preload(["tests.sweep.checks", "zero_core.sharding.fsdp.sharding"])
    multiprocessing.forkserver.ensure_running()
    from engines.testing.ranks import RankError, run_ranks
    from tests.sweep import checks

    outcomes = collections.Counter()
    for name, architecture in checks.ARCHITECTURES.items():
        if wanted and not any(part.lower() in name.lower() for part in wanted):
            continue
        with tempfile.TemporaryDirectory() as root:
            try:
                refusal = run_ranks(checks.resumes, 2, name, Path(root))[0]
                if refusal is None:
                    run_ranks(checks.reshards, 3, name, Path(root))
                outcome, detail = ("passed", "") if refusal is None else ("refused", refusal)
            except RankError as error:
                outcome, detail = "FAILED", f"\n{error}"
        outcomes[outcome] += 1
        print(f"{outcome:8}{architecture.kind:12}{name} {detail}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()) or "No name matches.")
    return not outcomes or "FAILED" in outcomes


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
