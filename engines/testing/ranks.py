"""Run a function on real gloo ranks, forked from a server that has torch imported already."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

_PRELOAD = [
    "torch",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "engines.checkpointer.front",
    "zero_core.plugin",
]


class RankError(Exception):
    """A rank raised, died or ran out of time."""


def run_ranks(
    function: Callable[..., Any],
    world_size: int,
    *args: Any,
    timeout: float = 120,
    killed: bool = False,
    backend: str = "gloo",
    **kwargs: Any,
) -> list[Any]:
    """Call a module-level `function` on each of `world_size` new processes, and return their results.

    With `killed`, ranks are expected to die by SIGKILL, and each that does gives `None`.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOAD)
    call = pickle.dumps((function, args, kwargs))
    with tempfile.TemporaryDirectory(prefix="ranks-") as folder:
        processes = [
            context.Process(target=_rank, args=(call, rank, world_size, backend, folder, dict(os.environ)))
            for rank in range(world_size)
        ]
        try:
            for process in processes:
                process.start()
            allowed = (None, 0, -signal.SIGKILL) if killed else (None, 0)
            deadline = time.monotonic() + timeout
            while time.monotonic() < deadline:
                codes = [process.exitcode for process in processes]
                if None not in codes:
                    break
                if any(code not in allowed for code in codes):
                    # The others get a moment to report errors of their own.
                    deadline = min(deadline, time.monotonic() + 2)
                time.sleep(0.005)
            codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                if process.pid is not None:
                    process.kill()
                    process.join()
                process.close()
        if any(code is None or code not in allowed for code in codes):
            raise RankError("\n".join(_describe(folder, rank, code) for rank, code in enumerate(codes)))
        return [
            pickle.loads(Path(folder, f"result-{rank}").read_bytes()) if code == 0 else None
            for rank, code in enumerate(codes)
        ]


def _describe(folder: str, rank: int, code: int | None) -> str:
    error = Path(folder, f"error-{rank}")
    ending = "was still running" if code is None else f"exited with {code}"
    return f"rank {rank} {ending}\n{error.read_text() if error.exists() else ''}"


def _rank(call: bytes, rank: int, world_size: int, backend: str, folder: str, env: dict[str, str]) -> None:
    import torch
    import torch.distributed as dist

    os.environ.clear()
    os.environ.update(env, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    try:
        if backend == "nccl":
            torch.cuda.set_device(rank)
        store = dist.FileStore(os.path.join(folder, "store"), -1)  # type: ignore[attr-defined]
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=120)
        )
        # A rank that is done at once must not close its sockets while another is still connecting.
        store.set(f"connected-{rank}", "")
        store.wait([f"connected-{other}" for other in range(world_size)])
        function, args, kwargs = pickle.loads(call)
        Path(folder, f"result-{rank}").write_bytes(pickle.dumps(function(*args, **kwargs)))
    except BaseException:
        Path(folder, f"error-{rank}").write_text(traceback.format_exc())
        raise SystemExit(1) from None
