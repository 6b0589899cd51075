"""The order of the checks, and the time and the room that each may take."""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from engines.cli.doctor import devices, storage
from engines.cli.doctor.devices import Devices
from engines.cli.doctor.report import Finding, Report
from engines.cli.doctor.round_trip import round_trip
from engines.cli.doctor.scratch import Scratch, choose_scratch
from engines.cli.doctor.storage import Access
from engines.cli.doctor.versions import check_versions
from engines.cli.doctor.worker import Answer, ProbeFailed, ProbeHung, Worker
from engines.config import CheckpointConfig, WriterConfig
from engines.registry import engine_packages
from engines.tuning import choose, this_machine

T = TypeVar("T")

# Shares of the time limit. A probe that takes longer than its share has hung.
_STORAGE_SHARE, _DEVICE_SHARE, _ENGINE_SHARE, _CLEARING_SHARE = 0.25, 0.3, 0.15, 0.15
# The work is sized to take these shares at the measured rates.
_RATE_WORK, _ENGINE_WORK = 0.04, 0.01
_LEAST_PATIENCE = 5.0  # Seconds. A tight limit must not turn a healthy probe into a hung one.
_REQUESTS_OF_A_ROUND_TRIP = 200
_ROUND_TRIP_BYTES = range(16 << 10, 32 << 20)
_FIRST_ENGINES = ("decoupled", "fast", "pinned", "torch")
_NO_TIME = "Time ran out. Raise --time-limit to check this too."


@dataclass(frozen=True, kw_only=True)
class Limits:
    seconds: float
    nbytes: int


class Examination:
    """`run` fills the report. However that ends, `clear_up` must follow."""

    def __init__(self, config: CheckpointConfig, device: str | None, limits: Limits) -> None:
        self._config, self._wanted_device, self._limits = config, device, limits
        self._deadline = time.monotonic() + limits.seconds * (1 - _CLEARING_SHARE)
        self._worker: Worker | None = None
        self._torch_is_started = False
        self._scratch: Scratch | None = None
        self._temporaries = contextlib.ExitStack()
        self._bytes_a_second = 0.0
        self.report = Report(config)
        self.access: Access | None = None
        self.devices = Devices("cpu")

    def run(self) -> None:
        self.report.add(*check_versions())
        can_save = self._check_storage()
        has_torch = self._check_devices()
        packages, chosen = engine_packages(), self._config.writer
        for name in dict.fromkeys([chosen.type, *(n for n in _FIRST_ENGINES if n in packages), *packages]):
            if can_save and has_torch:
                self._check_engine(chosen if name == chosen.type else WriterConfig(type=name), packages)
            else:
                cause = "the storage" if has_torch else "torch"
                self.report.add(
                    Finding("engines", name, "skipped", f"It needs {cause}, which has not passed.")
                )

    def clear_up(self) -> None:
        with self._temporaries:
            self._end_worker()
            if self._scratch is None:
                return
            # With time of its own, even if the checks have used more than theirs.
            seconds = max(self._deadline - time.monotonic(), 0) + self._patience(_CLEARING_SHARE)
            try:
                self._ask(self._scratch.remove, seconds)
            except ProbeFailed as failure:
                detail = f"The scratch folder {self._scratch.shown} may be left. {failure.cause}"
                self.report.add(Finding("storage", "clearing up", "failed", detail, log=failure.log))
            self._end_worker()

    def _check_storage(self) -> bool:
        def probe(check: str, function: Callable[[], T]) -> T | None:
            return self._probe("storage", check, function, self._patience(_STORAGE_SHARE))

        config = self._config
        self._scratch = scratch = probe(
            "access", partial(choose_scratch, str(config.directory), config.storage_options)
        )
        if scratch is None:
            return False
        self.access = access = probe("access", partial(storage.check_access, scratch))
        if access is None:
            return False
        self.report.add(access.finding())
        checks = {"rename": storage.check_rename, "hard links": storage.check_links}
        if not scratch.remote:
            checks["direct I/O"] = storage.check_direct_io
        for check, function in checks.items():
            if finding := probe(check, partial(function, scratch)):
                self.report.add(finding)
        measure = partial(
            storage.measure_rates,
            scratch,
            most=max(access.room(self._limits.nbytes), _ROUND_TRIP_BYTES.start),
            seconds=self._limits.seconds * _RATE_WORK,
            tuning=choose(this_machine(), access.kind),
        )
        if rates := probe("write", measure):
            self.report.add(*rates.findings(scratch.remote))
            self._bytes_a_second = rates.there_and_back
            if rates.full:
                self.access = replace(access, free=rates.nbytes)
        return rates is not None and self.report.status("storage", "rename") == "ok"

    def _check_devices(self) -> bool:
        # On a shared filesystem the import alone can take most of a minute, which is no fault.
        finding = self._probe("devices", "torch", devices.start_torch, self._limits.seconds)
        if finding is None:
            return False
        self.report.add(finding)
        self._torch_is_started, seconds = True, self._patience(_DEVICE_SHARE)
        found = self._probe("devices", "GPU", partial(devices.start_device, self._wanted_device), seconds)
        if found is not None:
            self.devices, figures = found, {"count": found.gpus, "simulated": found.simulated}
            self.report.add(Finding("devices", "GPU", "ok", found.detail, figures))
            if found.chosen != "cpu":
                copy = partial(devices.check_copies, found)
                self.report.add(*self._probe("devices", "device to host", copy, seconds) or ())
        return True

    def _check_engine(self, writer: WriterConfig, packages: dict[str, str]) -> None:
        assert self._scratch is not None and self.access is not None
        name, device = writer.type, self.devices.chosen
        if not self._torch_is_started:  # The worker is new, and its start is not this engine's time.
            for start in (devices.start_torch, partial(devices.start_device, device)):
                if self._probe("engines", name, start, self._limits.seconds) is None:
                    return
            self._torch_is_started = True
        # Each engine's checkpoint stays until the end, and a tier holds a second copy.
        room = self.access.room(self._limits.nbytes) // (len(packages) + 1)
        nbytes = min(
            room, int(self._bytes_a_second * self._limits.seconds * _ENGINE_WORK), _ROUND_TRIP_BYTES.stop
        )
        nbytes = max(nbytes, _ROUND_TRIP_BYTES.start)
        trip = partial(round_trip, writer, self._scratch, tiers=self._tiers(), device=device, nbytes=nbytes)
        seconds = self._patience(_ENGINE_SHARE) + _REQUESTS_OF_A_ROUND_TRIP * self.access.request_seconds
        answer = self._answer("engines", name, trip, seconds)
        if answer is not None:
            finding = replace(answer.value, figures=answer.value.figures | {"package": packages.get(name)})
            if answer.warnings:
                finding = replace(finding, status="warning", detail=f"{finding.detail} {answer.warnings[0]}")
            self.report.add(replace(finding, log="\n".join(answer.warnings)))

    def _tiers(self) -> str:
        assert self._scratch is not None
        if self._scratch.remote:
            return self._temporaries.enter_context(tempfile.TemporaryDirectory(prefix="zero-ckpt-doctor-"))
        return self._scratch.address("tiers")

    def _patience(self, share: float) -> float:
        return max(self._limits.seconds * share, _LEAST_PATIENCE)

    def _probe(self, section: str, check: str, function: Callable[[], T], seconds: float) -> T | None:
        answer = self._answer(section, check, function, seconds)
        return None if answer is None else answer.value

    def _answer(
        self, section: str, check: str, function: Callable[[], T], seconds: float
    ) -> Answer[T] | None:
        """`None` if the probe failed, or there was no time for it. The report then says so."""
        left = self._deadline - time.monotonic()
        try:
            if left <= 0:
                raise ProbeHung(_NO_TIME)
            return self._ask(function, min(seconds, left))
        except ProbeFailed as failure:
            if isinstance(failure, ProbeHung) and left < seconds:
                self.report.add(Finding(section, check, "skipped", _NO_TIME, log=failure.log))
            else:
                self.report.add(Finding(section, check, "failed", failure.cause, log=failure.log))
            return None

    def _ask(self, function: Callable[[], T], seconds: float) -> Answer[T]:
        self._worker = self._worker or Worker()
        try:
            return self._worker.run(function, seconds)
        except ProbeFailed:
            self._end_worker()
            raise

    def _end_worker(self) -> None:
        if self._worker is not None:
            self._worker.end()
        self._worker, self._torch_is_started = None, False
