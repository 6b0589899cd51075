"""Libraries that know of no ranks, and so write each rank's share to a file of its own."""

from __future__ import annotations

import os
from typing import ClassVar

import safetensors.torch
import torch

from engines.bench.contenders.contender import Choices, Contender
from engines.bench.harness.disk import fsync
from engines.bench.harness.states import State


class TorchSave(Contender):
    save_choices: ClassVar = {"crc32": (False,)}

    def write(self, state: State) -> None:
        os.makedirs(self.step_folder, exist_ok=True)
        before = torch.serialization.get_crc32_options()
        torch.serialization.set_crc32_options(self.options["crc32"])
        try:
            torch.save(state.shares, self.rank_file)
        finally:
            torch.serialization.set_crc32_options(before)
        fsync(self.rank_file, self.step_folder, self.setup.folder)

    def load(self, state: State) -> None:
        for name, tensor in torch.load(self.rank_file, "cpu", mmap=True, weights_only=True).items():
            state.shares[name].copy_(tensor)


class Safetensors(Contender):
    load_choices: ClassVar[Choices] = {"backend": ("mmap", "pread")}
    tries = 2

    def write(self, state: State) -> None:
        os.makedirs(self.step_folder, exist_ok=True)
        safetensors.torch.save_file(state.shares, self.rank_file)
        fsync(self.rank_file, self.step_folder, self.setup.folder)

    def load(self, state: State) -> None:
        with safetensors.safe_open(self.rank_file, "pt", **self.options) as file:
            for name in file.offset_keys():
                state.shares[name].copy_(file.get_tensor(name))
