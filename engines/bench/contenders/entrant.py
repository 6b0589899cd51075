"""Contenders by name, and the entry that the suites which save and load build on."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable
from typing import Any

from engines.bench.contenders import dcp, limits, optional, peers, stand_in
from engines.bench.contenders.contender import Choices, Contender, Setup
from engines.bench.contenders.ours import Ours
from engines.bench.harness.disk import remove
from engines.bench.harness.job import together
from engines.bench.harness.report import Row
from engines.bench.harness.rounds import Entrant
from engines.bench.harness.settings import Settings

PEERS: dict[str, type[Contender]] = {
    "stand-in": stand_in.StandIn,
    "torch.save": peers.TorchSave,
    "safetensors": peers.Safetensors,
    "dcp": dcp.Dcp,
    "dcp-process": dcp.DcpProcess,
    "dcp-thread": dcp.DcpThread,
    "dcp-overlap": dcp.DcpOverlap,
    "dcp-s3": dcp.DcpS3,
    "torch_checkpointing": optional.TorchCheckpointing,
    "runai": optional.RunaiStreamer,
    "tensorizer": optional.Tensorizer,
    "memcpy": limits.MemoryCopy,
    "direct-io": limits.DirectIo,
}
_GPU_PEERS = PEERS | {"memcpy": limits.PinnedCopy}


def missing_package(peer: str) -> str | None:
    package = PEERS[peer].package
    return package if package and importlib.util.find_spec(package) is None else None


class ContenderEntrant(Entrant):
    """The row's options are the contender's own, so tuning shows in the report and outlasts a reopening."""

    contender: Contender

    def __init__(
        self,
        settings: Settings,
        name: str,
        label: str,
        *,
        folder: str | None = None,
        rate: int = 0,
        **checkpoint: Any,
    ) -> None:
        self.settings, self.name = settings, name
        self.given = settings.options_of(name, label)
        if name in settings.engines:
            self._class: type[Contender] = Ours
            self.given["type"] = name
        else:
            self._class = (_GPU_PEERS if settings.device == "cuda" else PEERS)[name]
        super().__init__(Row(label, self._class.kind, options=dict(self.given)))
        folder = folder or os.path.join(settings.disk, label.replace("/", "-"))
        self.setup = Setup(folder, settings.device, checkpoint, rate)

    def open(self) -> None:
        """Make a new contender, which is closed with the entry."""

        def start() -> None:
            self.row.options = self._class.with_defaults(self.row.options)
            self.contender = self._class(self.setup, self.row.options)
            # Dropped too, or its buffers would be freed while its successor is being weighed.
            self.opened.callback(delattr, self, "contender")
            self.opened.callback(self.contender.close)

        together(start)

    def close(self) -> None:
        super().close()
        together(lambda: remove(self.setup.folder))

    def tune(self, choices: Choices, trial: Callable[[], float]) -> bool:
        """Give each option that the user did not set the value with the shortest trial. Were there any?"""
        if not self.settings.tuning or self.setup.rate:  # At a set rate, all values take equally long.
            return False
        keys = [key for key, values in choices.items() if key not in self.given and len(values) > 1]
        for key in keys:
            times = []
            for value in [*choices[key]] * self._class.tries:
                self.row.options[key] = value
                times.append((trial(), value))
            self.row.options[key] = min(times)[1]
        return bool(keys)
