"""Feed mutated checkpoints to every reader. Each must succeed or raise a CheckpointError, and cheaply."""

import argparse
import collections
import contextlib
import faulthandler
import gc
import os
import random
import resource
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch

import engines
from engines.config import CheckpointConfig
from engines.loading.loader import StateLoader
from engines.ranks.team import Team
from engines.reader.session import Session
from engines.reader.source import SavedFiles
from engines.reader.transfer import ReadOptions
from engines.storage.resolve import resolve
from tests.engines.faults.forgery import Forgery
from tests.fuzz import corpus
from tests.fuzz.mutations import write_mutant

_MOST_SECONDS, _MOST_GROWTH = 2.0, 128 << 20


def _verify(folder, ckpt, rng):
    with engines.open_checkpoint(folder) as checkpoint:
        checkpoint.verify()


def _load(folder, ckpt, rng):
    engines.load(folder)


def _load_in_place(folder, ckpt, rng):
    ckpt.load(corpus.live_state(stepped=rng.random() < 0.3), strict=rng.random() < 0.5, optional="objects")


def _match_as_second_rank(folder, ckpt, rng):
    """Only at the world size that saved is a rank's own state taken from its piece table."""
    team = Team(1)
    team.rank, team.size = 1, 2
    loader = StateLoader(team, CheckpointConfig(), corpus.live_state(), strict=False, optional=())
    with contextlib.closing(Session(SavedFiles([resolve(folder)]), ReadOptions())) as session:
        match = loader.match(session)
        match.view.fall_back(match.plan, match.view.displaced(match.plan))
        session.read(session.plan(match.plan.reads))


def _outcome(reader, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", engines.CheckpointWarning)
        try:
            reader(*args)
            outcome, said = "success", ""
        except engines.CheckpointError as error:
            outcome, said = type(error).__name__, str(error)
    for text in [said, *(str(w.message) for w in caught if w.category is engines.CheckpointWarning)]:
        if not text.replace("\n", "").isprintable():
            raise ValueError(f"the message is not plain text: {text!r:.600}")
    return outcome


def _peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="how long to run; at least one case runs")
    parser.add_argument("--seed", type=int, default=0, help="the first case's; each follows from its own")
    args = parser.parse_args()
    torch.set_num_threads(1)
    faulthandler.enable()
    warnings.simplefilter("ignore")
    tally, slowest, seed = collections.Counter(), 0.0, args.seed
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as home:
        corpus.live_state(stepped=True)
        samples = [Forgery.read(folder) for folder in corpus.build(Path(home))]
        folder = Path(home, "mutant", "step-00000001")
        ckpt = engines.Checkpointer(folder.parent)
        gc.freeze()
        first_peak, started, cpu = _peak(), time.monotonic(), time.process_time()
        while seed == args.seed or time.monotonic() - started < args.seconds:
            rng = random.Random(seed)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            write_mutant(rng, rng.choice(samples), folder)
            Path(home, "seed").write_text(str(seed))  # For a case that takes the interpreter with it.
            faulthandler.dump_traceback_later(120, exit=True)
            for reader in (_verify, _load, _load_in_place, _match_as_second_rank):
                peak, before = _peak(), time.process_time()
                try:
                    outcome = _outcome(reader, folder, ckpt, rng)
                    slowest = max(slowest, spent := time.process_time() - before)
                    if spent > _MOST_SECONDS or _peak() - peak > _MOST_GROWTH:
                        raise OverflowError(f"it took {spent:.1f} s and {_peak() - peak:,} more bytes")
                except Exception:
                    outcome = "FAULT"
                    print(f"seed {seed}, {reader.__name__}: {traceback.format_exc(-3)[-1500:]}", flush=True)
                tally[outcome] += 1
            seed += 1
        faulthandler.cancel_dump_traceback_later()
    wall, cpu = time.monotonic() - started, time.process_time() - cpu
    print(f"Seeds {args.seed}:{seed} in {wall:.0f} s, {cpu:.0f} s of CPU.")
    print(", ".join(f"{count} {outcome}" for outcome, count in tally.most_common()))
    print(f"Slowest read {slowest:.2f} s of CPU. Peak memory grew by {(_peak() - first_peak) >> 20} MiB.")
    return "FAULT" in tally


if __name__ == "__main__":
    sys.exit(main())
