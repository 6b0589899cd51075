"""Random kills and corruptions over all engines at one to three ranks. Each trial follows from its seed."""

import argparse
import collections
import gc
import itertools
import logging
import random
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch

import engines
from tests.engines.faults.states import ENGINES, make
from tests.soak import corruptions, kills
from tests.soak.ranks import Hung

_JOBS_IN_A_DIRECTORY = 10


def _seeds(text):
    start, _, stop = text.rpartition(":")
    return range(int(start or 0), int(stop))


def _groups(seeds, size):
    return [list(group) for _, group in itertools.groupby(seeds, lambda seed: seed // size)]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--kills", type=_seeds, default="1000", help="a count, or the seeds START:STOP")
    parser.add_argument("--corruptions", type=_seeds, default="1000", help="likewise")
    parser.add_argument("--dir", help="where to write; by default the temporary folder")
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable()
    with tempfile.TemporaryDirectory(dir=args.dir) as home:
        for writer in ENGINES:  # So that no rank has anything left to import.
            engines.save(make(0), home, writer=writer)
    gc.freeze()
    tally, faults, longest, started = collections.Counter(), collections.Counter(), 0.0, time.monotonic()

    def fault(what, error):
        faults[{kills.Lost: "lost", Hung: "hung"}.get(type(error), "wrong")] += 1
        print(f"{what}: {traceback.format_exc()}", flush=True)

    for seeds in _groups(args.kills, _JOBS_IN_A_DIRECTORY):
        size = random.Random(seeds[0] // _JOBS_IN_A_DIRECTORY).choice([50, 70_000])
        with tempfile.TemporaryDirectory(dir=args.dir) as home:
            for seed in seeds:
                try:
                    *words, waited = kills.trial(seed, Path(home), size)
                except Exception as error:
                    fault(f"kill {seed}", error)
                    break
                tally.update(["kills", *(f"kills: {word}" for word in words)])
                longest = max(longest, waited)
    for seeds in _groups(args.corruptions, corruptions.GROUP):
        with tempfile.TemporaryDirectory(dir=args.dir) as home:
            try:
                for words in corruptions.trials(seeds, Path(home)):
                    tally.update(["corruptions", *(f"corruptions: {word}" for word in words)])
            except Exception as error:
                fault(f"corruptions {seeds[0]} to {seeds[-1]}", error)
    for word, count in sorted(tally.items()):
        print(f"{count:6} {word}")
    print(", ".join(f"{faults[kind]} {kind}" for kind in ("lost", "wrong", "hung")), end=". ")
    print(f"Longest restart {longest:.1f} s. Took {time.monotonic() - started:.0f} s.")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
