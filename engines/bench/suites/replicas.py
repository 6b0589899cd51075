"""Engines with replicas on other nodes: what do they add to the stall, and how soon is a lost node back?"""

from __future__ import annotations

import os
import statistics
import time

import torch.distributed as dist

from engines.bench.harness import devices, nodes
from engines.bench.harness.disk import evict, remove
from engines.bench.harness.job import together, worst
from engines.bench.harness.report import Column, Report, Row, counted, ratio, sized
from engines.bench.harness.rounds import Entrant, run_rounds
from engines.bench.harness.settings import BenchError, Settings
from engines.bench.harness.slow_disk import slowed
from engines.bench.harness.states import Workload, gpt2_with_adam
from engines.bench.harness.suite import Suite
from engines.checkpointer.front import Checkpointer
from engines.saving.handle import SaveHandle

_SAVES = 5
# Until the tiers are full, a save takes memory that the machine has never handed out, which is slower.
_UNTIMED_SAVES = 3
_PAUSE_SECONDS = 0.2
_COLUMNS = [
    Column("stall", "Stall", "s"),
    Column("committed", "Committed\nlocally", "s"),
    Column("replicated", "Replicated", "s"),
    Column("restart", "Restart after\na lost node", "s"),
]


class _Nodes(Entrant):
    """Without replicas, a lost node leaves only the store to restart from."""

    def __init__(self, settings: Settings, name: str, work: Workload, *, replicas: bool) -> None:
        label = name if replicas else f"{name} (no replicas)"
        self._settings, self._work, self._replicas = settings, work, replicas
        self._store = os.path.join(settings.disk, label)
        self._writer = nodes.writer_on(dist.get_rank(), settings, name, label)
        if not replicas:
            self._writer["replicas"] = 0
        super().__init__(Row(label, "engine", options={"replicas": self._writer["replicas"]}))

    def measure(self) -> dict[str, float]:
        figures = self._save()
        together(self._lose_a_node)
        figures |= worst(together(self._restart))
        together(lambda: nodes.wipe(dist.get_rank(), self._settings, self.row.name))
        together(lambda: remove(self._store))
        return figures

    def _save(self) -> dict[str, float]:
        """The store is not slowed here, and is idle while saves are timed."""
        with Checkpointer(self._store, writer=self._writer, snapshot="eager", keep_last=1) as checkpointer:

            def save(step: int) -> tuple[SaveHandle, dict[str, float]]:
                began = devices.clock(self._settings.device)
                handle = checkpointer.save(step, self._work.saved.objects)
                figures = {"stall": time.perf_counter() - began}
                handle.wait()
                figures["committed"] = time.perf_counter() - began
                if self._replicas:
                    if not handle.wait_replicated():
                        raise BenchError(f"step {step} was not replicated")
                    figures["replicated"] = time.perf_counter() - began
                return handle, figures

            together(lambda: save(1)[0].wait_persisted())
            saves = []
            for step in range(2, _UNTIMED_SAVES + _SAVES + 1):
                self._work.advance()
                time.sleep(_PAUSE_SECONDS)  # For a training step, in which old copies are removed.
                saves.append(worst(together(lambda: save(step)[1])))  # noqa: B023
        return {key: statistics.median(figures[key] for figures in saves[-_SAVES:]) for key in saves[0]}

    def _lose_a_node(self) -> None:
        self._work.blank()
        evict(self._store)
        # With no replicas the other tiers go too, so that all of the state comes from the store.
        if dist.get_rank() == dist.get_world_size() - 1 or not self._replicas:
            nodes.wipe(dist.get_rank(), self._settings, self.row.name)

    def _restart(self) -> dict[str, float]:
        began = devices.clock(self._settings.device)
        with slowed(self._settings.rate // dist.get_world_size()):
            checkpointer = Checkpointer(self._store, writer=self._writer)
        with checkpointer:
            checkpointer.resume(self._work.loaded.objects)
            seconds = devices.clock(self._settings.device) - began
            dist.barrier()  # Closing and checking are not to slow a rank that is still loading.
        self._work.check()
        return {"restart": seconds}


def _run(settings: Settings) -> Report:
    names = [name for name in settings.engines if nodes.keeps_replicas(name)]
    if not names:
        raise BenchError(
            f"--replicas is for engines with that option, and {', '.join(settings.engines)} have none. "
            "Install an add-on that has, such as zero-ckpt-nebula."
        )
    os.environ["GROUP_RANK"] = str(dist.get_rank())
    work = Workload(gpt2_with_adam(settings.size), settings.device)
    entries = [_Nodes(settings, name, work, replicas=on) for name in names for on in (True, False)]
    rows = run_rounds(entries, settings)
    title = (
        f"{sized(work.nbytes)} on {settings.ranks} nodes, with a store of {sized(settings.rate)}/s; "
        f"median of {counted(settings.rounds, 'round')} of {_SAVES} saves"
    )
    report = Report("replicas", title, _COLUMNS, rows, ("stall", "restart"))
    for name, copied, plain in zip(names, rows[::2], rows[1::2], strict=True):
        report.at_most(
            f"{name}: stall, with replicas / without", ratio(copied.get("stall"), plain.get("stall")), 1.1
        )
        sooner = ratio(plain.get("restart"), copied.get("restart"))
        report.at_least(f"{name}: restart, from the store / from replicas", sooner, 10)
    report.notes.append(
        "The nodes are simulated: each is a process with a tier of its own, and they talk over loopback. The "
        "store is a local folder that sleeps in reads to keep to the rate. Without replicas the restart "
        "reads everything from it. Every restart was compared with what was saved."
    )
    return report


def _check(settings: Settings) -> None:
    if settings.ranks < 2:
        raise BenchError("--replicas needs --ranks 2 or more, since each rank plays a node.")


REPLICAS = Suite(
    _run,
    "engines with replicas on other nodes: their stall, and a restart after a lost node",
    "size dir device ranks engines options rate",
    defaults={"size": 400_000_000, "ranks": 2, "rounds": 3},
    check=_check,
    disk_factor=3,
)
