"""Peers that take part where they are installed. Each writes a rank's share to files of its own."""

from __future__ import annotations

import os
from concurrent.futures import Future
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

from engines.bench.contenders.contender import Choices, Contender, Setup
from engines.bench.contenders.peers import Safetensors
from engines.bench.harness.disk import fsync
from engines.bench.harness.states import State, Tensors

_MOST_FILES = 4


class TorchCheckpointing(Contender):
    """Its asynchronous saver, which stages in shared memory and writes from a process, a thread to a file."""

    package = "torch_checkpointing"
    save_choices: ClassVar = {"format": ("safetensors", "torch"), "files": (2, 1, _MOST_FILES)}

    def __init__(self, setup: Setup, options: dict[str, Any]) -> None:
        import torch_checkpointing as library
        from torch_checkpointing import checkpoint_layout as layouts
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        super().__init__(setup, options)
        formats = {"safetensors": layouts.SafetensorsSerialization(), "torch": layouts.TorchSerialization()}
        files = max(_MOST_FILES, options["files"])
        items = {
            f"{name}{index}": library.ItemSpec(
                layout=layouts.LayoutInfo(f"rank{{rank}}-{index}.{name}", kind), required=False
            )
            for name, kind in formats.items()
            for index in range(files)
        }
        saver = library.AsyncCheckpointSaverConfig(
            # It is spared its barrier and its rename, as the other peers have no commit either.
            writer_config=library.CheckpointWriterConfig(
                barrier_config=None, write_to_temp_dir=False, file_write_max_threads=files
            ),
            staging_config=library.CheckpointStagerConfig(
                use_pinned_memory=setup.device == "cuda",
                use_non_blocking_copy=setup.device == "cuda",
                use_async_staging=False,
            ),
        )
        # Its direct writes are not aligned, which ext4 refuses.
        storage = LocalFileSystemStorageConfig(use_direct_io=False)
        config = library.CheckpointManager.Config(items=items, save=saver, storage_config=storage)
        self._manager = config.build()
        self._written: Future[Any] | None = None

    def write(self, state: State) -> None:
        self._written = self._manager.save(self.step_folder, self._items(state.shares))

    def wait(self) -> None:
        written, self._written = self._written, None
        if written is not None:
            written.result()
            own = Path(self.step_folder).glob(f"{os.path.basename(self.rank_file)}-*")
            fsync(*map(str, own), self.step_folder, self.setup.folder)

    def load(self, state: State) -> None:
        self._manager.load(self.step_folder, into=self._items(state.shares), strict=True)

    def close(self) -> None:
        self._manager.close()

    def _items(self, tensors: Tensors) -> dict[str, Tensors]:
        """Dealt out by size, so that the files are about equal."""
        names = sorted(tensors, key=lambda name: tensors[name].nbytes)
        count = min(self.options["files"], len(names))
        return {
            f"{self.options['format']}{index}": {name: tensors[name] for name in names[index::count]}
            for index in range(count)
        }


class RunaiStreamer(Safetensors):
    """It only loads, so safetensors writes its file, and that save is not reported."""

    package = "runai_model_streamer"
    load_choices: ClassVar[Choices] = {
        "strategy": ("io_uring_direct,libaio_direct,sync_buffered", "sync_buffered"),
        "buffer": (256 << 20, 1 << 30),
    }
    tries = 1
    saves = False

    def load(self, state: State) -> None:
        from runai_model_streamer import SafetensorsStreamer

        largest = max(tensor.nbytes for tensor in state.shares.values())
        settings = {
            "RUNAI_STREAMER_FS_STRATEGY": self.options["strategy"],
            "RUNAI_STREAMER_MEMORY_LIMIT": str(max(self.options["buffer"], 2 * largest)),
        }
        with mock.patch.dict(os.environ, settings), SafetensorsStreamer() as streamer:
            streamer.stream_file(self.rank_file, owned=False)
            for name, tensor in streamer.get_tensors():
                state.shares[name].copy_(tensor)


class Tensorizer(Contender):
    """It is the one peer with checksums. Like ours, its loads verify them unless `verify` is false."""

    package = "tensorizer"
    load_choices: ClassVar = {"readers": (4, 2, 8), "verify": (True,)}

    def write(self, state: State) -> None:
        from tensorizer import TensorSerializer

        os.makedirs(self.step_folder, exist_ok=True)
        serializer = TensorSerializer(self.rank_file)
        serializer.write_state_dict(state.shares)
        serializer.close()
        fsync(self.rank_file, self.step_folder, self.setup.folder)

    def load(self, state: State) -> None:
        from tensorizer import TensorDeserializer

        readers, verify = self.options["readers"], self.options["verify"]
        with TensorDeserializer(self.rank_file, "cpu", num_readers=readers, verify_hash=verify) as file:
            for name, tensor in file.items():
                state.shares[name].copy_(tensor.detach())
