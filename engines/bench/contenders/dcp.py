"""PyTorch Distributed Checkpoint, set up for speed."""

from __future__ import annotations

import contextlib
import os
import shutil
from concurrent.futures import Future
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType, async_save, save

from engines import torch_private
from engines.bench.contenders.contender import Contender, Setup
from engines.bench.harness.disk import fsync
from engines.bench.harness.job import redirected
from engines.bench.harness.states import State
from engines.runtime.workers import Workers

# The settings that zero-ckpt gives its own S3 client, so that DCP has them too.
_S3_CLIENT = {"s3": {"payload_signing_enabled": False}, "response_checksum_validation": "when_required"}


class Dcp(Contender):
    save_choices: ClassVar = {"threads": (2, 1, 4, 8)}

    def write(self, state: State) -> None:
        writer = FileSystemWriter(self.step_folder, thread_count=self.options["threads"], sync_files=True)
        save(state.whole, storage_writer=writer, planner=DefaultSavePlanner(enable_plan_caching=True))
        fsync(self.step_folder, self.setup.folder)

    def load(self, state: State) -> None:
        load(state.whole, storage_reader=FileSystemReader(self.step_folder))


class DcpS3(Contender):
    save_choices: ClassVar = {"threads": (4, 1)}

    def write(self, state: State) -> None:
        writer = torch_private.dcp_fsspec_writer()(
            self.step_folder, thread_count=self.options["threads"], sync_files=False, **self._client()
        )
        save(state.whole, storage_writer=writer)

    def load(self, state: State) -> None:
        load(
            state.whole, storage_reader=torch_private.dcp_fsspec_reader()(self.step_folder, **self._client())
        )

    def _client(self) -> dict[str, Any]:
        return {**self.setup.checkpoint["storage_options"], "config_kwargs": _S3_CLIENT}


class DcpThread(Dcp):
    """`async_save` with cached plans, and with a stager that is kept so that its buffers are reused.

    On a GPU the buffers are pinned, and all copies are queued before the one wait for them.
    """

    writer: ClassVar = AsyncCheckpointerType.THREAD
    stages_in_background: ClassVar[bool] = False

    def __init__(self, setup: Setup, options: dict[str, Any]) -> None:
        super().__init__(setup, options)
        self._stager = DefaultStager(
            StagingOptions(
                use_pinned_memory=setup.device == "cuda",
                use_shared_memory=self.writer is AsyncCheckpointerType.PROCESS,
                use_async_staging=self.stages_in_background,
                use_non_blocking_copy=setup.device == "cuda",
            )
        )
        self._stream = torch_private.dcp_staging_stream(self._stager) if setup.device == "cuda" else None
        # Its thread's collectives must not mix with the trainer's.
        self._group = dist.new_group(backend="gloo")
        self._staged: Future[Any] | None = None
        self._written: Future[Any] | None = None
        self._kept: list[str] = []
        self._remover, self._removals = Workers(1, "remove"), list[Future[Any]]()

    def write(self, state: State) -> None:
        if self._written is not None:
            self.wait()  # The stager has one set of buffers.
        if self._stream is not None:
            # DCP's stream waits for nothing by itself, and would read weights that are still being updated.
            self._stream.wait_stream(torch.accelerator.current_stream())
        # With copy-ahead, the writer would wait for the GPU, though the staged tensors are on the host.
        writer = FileSystemWriter(
            self.step_folder, thread_count=self.options["threads"], sync_files=True, per_thread_copy_ahead=0
        )
        response: Any = async_save(
            state.whole,
            storage_writer=writer,
            planner=DefaultSavePlanner(enable_plan_caching=True),
            process_group=self._group,
            async_checkpointer_type=self.writer,
            async_stager=self._stager,
        )
        self._staged = getattr(response, "staging_completion", None)
        self._written = getattr(response, "upload_completion", response)
        # DCP has no retention. This gives it the engines', off the trainer's thread.
        if len(self._kept) > self.setup.checkpoint.get("keep_last", len(self._kept)) and dist.get_rank() == 0:
            self._removals.append(self._remover.submit(shutil.rmtree, self._kept.pop(0)))
        self._kept.append(self.step_folder)

    @property
    def writing(self) -> bool:
        return self._written is not None and not self._written.done()

    def wait_staged(self) -> None:
        if self._staged is not None:
            self._staged.result()

    def wait(self) -> None:
        written, self._written = self._written, None
        if written is not None:
            written.result()
            fsync(self._kept[-1], self.setup.folder)

    def settle(self) -> None:
        self.wait()
        while self._removals:
            self._removals.pop().result()

    def clear(self) -> None:
        super().clear()
        self._kept = []

    def close(self) -> None:
        with contextlib.closing(self._stager), self._remover:
            self.wait()


class DcpProcess(DcpThread):
    writer: ClassVar = AsyncCheckpointerType.PROCESS

    def __init__(self, setup: Setup, options: dict[str, Any]) -> None:
        super().__init__(setup, options)
        self._silence = contextlib.ExitStack()

    def write(self, state: State) -> None:
        if self.step == 1:
            # The writer logs three lines a save to the stderr that it is born with. Errors come by a pipe.
            with open(os.devnull, "wb") as nowhere:
                self._silence.enter_context(redirected(2, to=nowhere.fileno()))
        super().write(state)

    def wait(self) -> None:
        with self._silence:
            super().wait()

    def close(self) -> None:
        try:
            super().close()
        finally:
            torch_private.end_dcp_writer()


class DcpOverlap(DcpProcess):
    stages_in_background = True
