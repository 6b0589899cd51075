"""Save and load on an S3 server, beside torch.distributed.checkpoint's fsspec writer and reader.

    python benchmarks/object_store.py s3://bucket/scratch --endpoint http://127.0.0.1:8333

Credentials come from the environment. Contenders take turns in each round, every load is compared with
what was saved, and all that was written is removed.
"""

from __future__ import annotations

import argparse
import statistics
import time
import uuid
import warnings
from collections.abc import Callable
from typing import Any

import fsspec
import torch
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

import engines

State = dict[str, torch.Tensor]
Step = Callable[[int, State], object]

# The settings that zero-ckpt gives its own client, so that DCP has them too.
TUNED = {"s3": {"payload_signing_enabled": False}, "response_checksum_validation": "when_required"}


def make_state(megabytes: int) -> State:
    """Blocks with the shapes of GPT-2's."""
    shapes = [(768, 2304), (2304,), (768, 768), (768,), (768, 3072), (3072,), (3072, 768), (768,)]
    blocks = max(round(megabytes / 28.3), 1)
    return {f"{block}.{i}": torch.randn(shape) for block in range(blocks) for i, shape in enumerate(shapes)}


def ours(checkpointer: engines.Checkpointer) -> tuple[Step, Step]:
    return (
        lambda step, state: checkpointer.save(step, state).wait(),
        lambda step, state: checkpointer.load(state, step),
    )


def theirs(url: str, threads: int, options: dict[str, Any]) -> tuple[Step, Step]:
    def save(step: int, state: State) -> None:
        writer = FsspecWriter(f"{url}/{step}", thread_count=threads, sync_files=False, **options)
        state_dict_saver.save(state, storage_writer=writer, no_dist=True)

    def load(step: int, state: State) -> None:
        state_dict_loader.load(state, storage_reader=FsspecReader(f"{url}/{step}", **options), no_dist=True)

    return save, load


def measure(
    contenders: dict[str, tuple[Step, Step]], state: State, rounds: int
) -> dict[str, list[list[float]]]:
    target = {key: torch.empty_like(tensor) for key, tensor in state.items()}
    seconds: dict[str, list[list[float]]] = {name: [[], []] for name in contenders}
    names = list(contenders)
    for step in range(rounds + 1):
        for name in names[step % len(names) :] + names[: step % len(names)]:
            for tensor in target.values():
                tensor.zero_()
            for run, tensors, times in zip(contenders[name], (state, target), seconds[name], strict=True):
                started = time.perf_counter()
                run(step, tensors)
                if step:  # The first round warms up.
                    times.append(time.perf_counter() - started)
            if not all(torch.equal(state[key], target[key]) for key in state):
                raise SystemExit(f"{name} loaded other values than it saved")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url", help="a prefix in a bucket that exists")
    parser.add_argument("--endpoint", required=True)
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--engines", nargs="+", default=["fast", "pinned", "decoupled", "torch"])
    parser.add_argument("--dcp-threads", nargs="*", type=int, default=[1, 4])
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch.distributed")

    root = f"{arguments.url.rstrip('/')}/{uuid.uuid4().hex[:8]}"
    options = {"endpoint_url": arguments.endpoint}
    state = make_state(arguments.megabytes)
    checkpointers = {
        name: engines.Checkpointer(f"{root}/{name}", storage_options=options, writer=name)
        for name in arguments.engines
    }
    contenders = {name: ours(checkpointer) for name, checkpointer in checkpointers.items()}
    for threads in arguments.dcp_threads:
        tuned = options | {"config_kwargs": TUNED}
        contenders[f"DCP, {threads} thread(s)"] = theirs(f"{root}/dcp-{threads}", threads, tuned)
    try:
        seconds = measure(contenders, state, arguments.rounds)
    finally:
        for checkpointer in checkpointers.values():
            checkpointer.close()
        filesystem = fsspec.filesystem("s3", skip_instance_cache=True, **options)
        if written := filesystem.find(root):
            filesystem.rm(written)

    size = sum(tensor.nbytes for tensor in state.values())
    print(
        f"{size / 1e6:.0f} MB in {len(state)} tensors; seconds, median (range) of {arguments.rounds} rounds"
    )
    print(f"{'':20}{'save':>22}{'load':>22}")
    for name, both in seconds.items():
        cells = (f"{statistics.median(times):.2f} ({min(times):.2f}-{max(times):.2f})" for times in both)
        print(f"{name:20}" + "".join(f"{cell:>22}" for cell in cells))


if __name__ == "__main__":
    main()
