"""Compare many random jobs with plain PyTorch: each seed under `Checkpointer` and at every stage."""

import argparse
import sys
import tempfile
from pathlib import Path

from engines.testing.ranks import RankError, run_ranks
from tests.resume.compare import SETTINGS, check


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200, help="how many")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--ranks", type=int, default=2)
    options, failed = parser.parse_args(), []
    for seed in range(options.first, options.first + options.seeds):
        with tempfile.TemporaryDirectory() as folder:
            try:
                run_ranks(check, options.ranks, Path(folder), [(seed, *setting) for setting in SETTINGS])
            except RankError as error:
                failed.append(seed)
                print(error, file=sys.stderr, flush=True)
    print(f"{options.seeds - len(failed)} of {options.seeds} seeds agree in {len(SETTINGS)} settings each.")
    return f"These do not: {failed}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
