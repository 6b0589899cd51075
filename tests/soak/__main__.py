"""Random hiccups, kills and corruptions, over all engines at one to three ranks, on three storages. Then
lost nodes and flipped bits, for replicas on three or four nodes.

Each trial follows from its seed, so a range of seeds repeats or splits a run. The mount needs what
`make test-storage` does.
"""

import argparse
import collections
import contextlib
import functools
import gc
import itertools
import logging
import multiprocessing.connection
import os
import random
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist

import engines
import engines.entry_points
from engines.compression.codec import Codec
from engines.compression.registry import check_setting
from engines.registry import load_engine
from tests import s3
from tests.engines.faults.states import ENGINES, blank, make
from tests.soak import corruptions, flips, hiccups, kills, lost_nodes
from tests.soak.ranks import Hung
from tests.soak.storages import STORAGES

_KINDS = {
    "hiccups": hiccups,
    "kills": kills,
    "corruptions": corruptions,
    "losses": lost_nodes,
    "flips": flips,
}
_FAULTS = {hiccups.Failed: "failed", kills.Lost: "lost", AssertionError: "wrong", Hung: "hung"}
# The storages take turns by group. A kill on S3 costs several times as much as one on a disk.
_TURNS = {
    "hiccups": ("mount", "s3", "mount", "s3", "disk"),
    "kills": ("disk", "mount", "s3", *("disk", "mount") * 3),
    "corruptions": ("disk", "mount", "s3"),
}


def _seeds(text):
    start, _, stop = text.rpartition(":")
    return range(int(start or 0), int(stop))


def _run_group(args, kind, number, seeds):
    # Replicas lie in tiers, whatever the directory is on.
    name = (args.storage or _TURNS[kind][number % len(_TURNS[kind])]) if kind in _TURNS else "disk"
    tally, rng = collections.Counter(), random.Random(f"{kind} {number}")
    random.seed(number)
    with tempfile.TemporaryDirectory(dir=args.dir) as home:
        try:
            with STORAGES[name](Path(home)).running(rng, cached_sizes=kind != "corruptions") as storage:
                for words in _KINDS[kind].trials(seeds, storage, rng):
                    tally.update([kind, f"{kind}: on {name}", *(f"{kind}: {word}" for word in words)])
        except Exception as error:
            tally[_FAULTS.get(type(error), "wrong")] += 1
            print(f"--{kind} {seeds[0]}:{seeds[-1] + 1} on {name}: {traceback.format_exc()}", flush=True)
    tally[f"seconds of CPU: {kind} on {name}"] = sum(os.times()[:4])
    return tally


def _in_parallel(calls, count):
    """Each in a process of its own, forked from this one. Yields what they return."""
    context, running, calls = multiprocessing.get_context("fork"), {}, list(calls)
    while calls or running:
        while calls and len(running) < count:
            (receiving, sending), call = context.Pipe(duplex=False), calls.pop(0)
            process = context.Process(target=lambda: sending.send(call()))  # noqa: B023
            process.start()
            running[process.sentinel] = process, receiving
        for sentinel in multiprocessing.connection.wait(running):
            process, receiving = running.pop(sentinel)
            process.join()
            yield receiving.recv() if process.exitcode == 0 else collections.Counter(["wrong"])


def _warm_up(folder):
    """So that no rank has anything left to import, look up or parse."""
    import botocore.session

    def job(directory, options, writer, group):
        settings = {"storage_options": options, "writer": writer, "process_group": group, "keep_last": 1}
        with engines.Checkpointer(directory, **settings) as ckpt:
            for step in (1, 2):
                ckpt.save(step, make(step))
            if not options:  # On S3 the ranks would share their reads, which takes a backend.
                ckpt.resume(blank())

    def two_ranks(*arguments):
        store = dist.HashStore()
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(lambda rank: job(*arguments, dist.ProcessGroup(store, rank, 2)), range(2)))

    engines.entry_points.entry_points = functools.cache(engines.entry_points.entry_points)
    load_engine("nebula")
    Codec(check_setting("zstd"))
    for writer in ENGINES:
        with tempfile.TemporaryDirectory(dir=folder) as home:
            two_ranks(home, {}, writer)
    with contextlib.closing(s3.Server()) as server:
        bucket = s3.Bucket(server)
        # Only now that moto has its own copy of S3's description, since a client edits what it loads.
        botocore.session.create_loader = functools.cache(botocore.session.create_loader)
        two_ranks(bucket.url, bucket.options, "fast")
    gc.freeze()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--hiccups", type=_seeds, default="1000", help="a count, or the seeds START:STOP")
    parser.add_argument("--kills", type=_seeds, default="2000", help="likewise")
    parser.add_argument("--corruptions", type=_seeds, default="1000", help="likewise")
    parser.add_argument("--losses", type=_seeds, default="200", help="likewise; half on 3 nodes, half on 4")
    parser.add_argument("--flips", type=_seeds, default="200", help="likewise")
    parser.add_argument("--storage", choices=STORAGES, help="only this one; by default they take turns")
    parser.add_argument(
        "--jobs", type=int, default=6 * os.cpu_count(), help="groups at once; they mostly wait"
    )
    parser.add_argument("--dir", help="where to write; by default the temporary folder")
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable()
    groups = [
        [
            functools.partial(_run_group, args, kind, number, list(seeds))
            for number, seeds in itertools.groupby(getattr(args, kind), lambda seed: seed // module.GROUP)  # noqa: B023
        ]
        for kind, module in _KINDS.items()
    ]
    # Mixed, so that the trials that compute fill the time of those that wait.
    mixed = sorted(
        ((index / len(calls), call) for calls in groups for index, call in enumerate(calls)),
        key=lambda item: item[0],
    )
    tally, started = collections.Counter(), time.monotonic()
    with s3.on_loopback():
        _warm_up(args.dir)
        for done, result in enumerate(_in_parallel((call for _, call in mixed), args.jobs), 1):
            tally += result
            if done % 25 == 0:
                print(f"{done} of {len(mixed)} groups in {time.monotonic() - started:.0f} s", flush=True)
    faults = {kind: tally.pop(kind, 0) for kind in _FAULTS.values()}
    for word, count in sorted(tally.items()):
        print(f"{count:6.0f} {word}")
    print(", ".join(f"{count} {kind}" for kind, count in faults.items()), end=". ")
    print(f"Took {time.monotonic() - started:.0f} s, and {sum(os.times()[:4]):.0f} s of CPU.")
    return any(faults.values())


if __name__ == "__main__":
    sys.exit(main())
