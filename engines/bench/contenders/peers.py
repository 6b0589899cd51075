"""Other libraries as contenders. Those that know of no ranks write each rank's share to a file of its own."""

from __future__ import annotations

import inspect
import os
from typing import Any, ClassVar, Literal

import safetensors.torch
import torch

from engines.bench.contenders import dcp
from engines.bench.contenders.contender import Contender
from engines.bench.harness.disk import fsync
from engines.bench.harness.states import Workload


class TorchSave(Contender):
    kind = "peer"
    save_choices: ClassVar = {"crc32": (False,)}

    def save(self) -> None:
        os.makedirs(self.step_folder, exist_ok=True)
        before = torch.serialization.get_crc32_options()
        torch.serialization.set_crc32_options(self.options["crc32"])
        try:
            torch.save(self.work.tensors, self.rank_file)
        finally:
            torch.serialization.set_crc32_options(before)
        fsync(self.rank_file, self.step_folder, self.folder)

    def load(self) -> None:
        for name, tensor in torch.load(
            self.rank_file, map_location="cpu", mmap=True, weights_only=True
        ).items():
            self.work.targets[name].copy_(tensor)


class Safetensors(Contender):
    kind = "peer"
    load_choices: ClassVar = (
        {"backend": ("mmap", "pread")}
        if "backend" in inspect.signature(safetensors.torch.load_file).parameters
        else {}
    )
    tries = 2

    def save(self) -> None:
        os.makedirs(self.step_folder, exist_ok=True)
        safetensors.torch.save_file(self.work.tensors, self.rank_file)
        fsync(self.rank_file, self.step_folder, self.folder)

    def load(self) -> None:
        with safetensors.safe_open(self.rank_file, "pt", **self.options) as file:
            for name in file.offset_keys():
                self.work.targets[name].copy_(file.get_tensor(name))


class Dcp(Contender):
    kind = "peer"
    save_choices: ClassVar = {"threads": (2, 1, 4, 8)}

    def save(self) -> None:
        dcp.save_now(self.work.whole, self.step_folder, self.options["threads"])

    def load(self) -> None:
        dcp.load_into(self.work.whole_targets, self.step_folder)


class DcpProcess(Dcp):
    writer: ClassVar[Literal["process", "thread"]] = "process"

    def __init__(self, work: Workload, folder: str, options: dict[str, Any]) -> None:
        super().__init__(work, folder, options)
        self._saver = dcp.AsyncSaver(self.writer, work.device)

    def save(self) -> None:
        self._saver.save(self.work.whole, self.step_folder, self.options["threads"])

    def wait(self) -> None:
        self._saver.wait()

    def close(self) -> None:
        self._saver.close()


class DcpThread(DcpProcess):
    writer = "thread"
