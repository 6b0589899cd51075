"""PyTorch Distributed Checkpoint, set up for speed."""

from __future__ import annotations

import os
from concurrent.futures import Future
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType, async_save, save

from engines import torch_private
from engines.bench.harness.disk import fsync


def save_now(state: dict[str, Any], folder: str, threads: int) -> None:
    writer = FileSystemWriter(folder, thread_count=threads, sync_files=True)
    save(state, storage_writer=writer, planner=DefaultSavePlanner(enable_plan_caching=True))
    fsync(folder, os.path.dirname(folder))


def load_into(state: dict[str, Any], folder: str) -> None:
    load(state, storage_reader=FileSystemReader(folder))


class AsyncSaver:
    """`async_save` with a stager that is kept, so that its buffers are reused, and with cached plans.

    On a GPU the buffers are pinned, and all copies are queued before the one wait for them.
    """

    def __init__(
        self, writer: Literal["process", "thread"], device: str, *, background_staging: bool = False
    ) -> None:
        self._type = AsyncCheckpointerType(writer)
        self._stager = DefaultStager(
            StagingOptions(
                use_pinned_memory=device == "cuda",
                use_shared_memory=writer == "process",
                use_async_staging=background_staging,
                use_non_blocking_copy=device == "cuda",
            )
        )
        self._stream = torch_private.dcp_staging_stream(self._stager) if device == "cuda" else None
        # Its thread's collectives must not mix with the trainer's.
        self._group = dist.new_group(backend="gloo")
        self._staged: Future[Any] | None = None
        self._written: Future[Any] | None = None
        self._folder = ""
        self._stderr: int | None = None
        self._noisy = writer == "process"

    def save(self, state: dict[str, Any], folder: str, threads: int) -> None:
        self.wait()  # The stager has one set of buffers.
        if self._noisy:
            # The writer logs three lines a save to the stderr that it is born with. Errors come by a pipe.
            self._noisy, self._stderr = False, os.dup(2)
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), 2)
        if self._stream is not None:
            # DCP's stream waits for nothing by itself, and would read weights that are still being updated.
            self._stream.wait_stream(torch.accelerator.current_stream())
        # With copy-ahead, the writer would wait for the GPU, though the staged tensors are on the host.
        writer = FileSystemWriter(folder, thread_count=threads, sync_files=True, per_thread_copy_ahead=0)
        response: Any = async_save(
            state,
            storage_writer=writer,
            planner=DefaultSavePlanner(enable_plan_caching=True),
            process_group=self._group,
            async_checkpointer_type=self._type,
            async_stager=self._stager,
        )
        self._staged = getattr(response, "staging_completion", None)
        self._written, self._folder = getattr(response, "upload_completion", response), folder

    def wait_staged(self) -> None:
        if self._staged is not None:
            self._staged.result()

    def wait(self) -> None:
        written, self._written = self._written, None
        try:
            if written is not None:
                written.result()
                fsync(self._folder, os.path.dirname(self._folder))
        finally:
            stderr, self._stderr = self._stderr, None
            if stderr is not None:
                os.dup2(stderr, 2)
                os.close(stderr)

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._stager.close()
            if self._type is AsyncCheckpointerType.PROCESS:
                torch_private.end_dcp_writer()
