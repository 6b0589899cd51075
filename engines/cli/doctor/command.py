"""From the flags to an examination, and from its findings to text or JSON."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import re
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from pydantic import TypeAdapter, ValidationError

from engines.cli.doctor.advice import Advice, advise
from engines.cli.doctor.examination import Examination, Limits
from engines.cli.doctor.report import Report
from engines.cli.output import FAILED, FOUND, OK, Output, Styled, counted
from engines.cli.places import storage_options
from engines.config import CheckpointConfig, Seconds, Size, load_config
from engines.errors import ConfigError
from engines.storage.remote.credentials import public_url
from engines.storage.resolve import is_url, resolve
from engines.tuning import Machine, this_machine

_STYLES = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": "yellow"}
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run(args: argparse.Namespace, out: Output) -> int:
    started, config = time.monotonic(), _config(args)
    if args.device is not None and not re.fullmatch(r"cpu|cuda(:[0-9]+)?", args.device):
        raise ConfigError(f"--device is {args.device}, but it must be cpu, cuda or cuda:N.")
    limits = Limits(
        seconds=_flag("--time-limit", args.time_limit, Seconds),
        nbytes=_flag("--max-size", args.max_size, Size),
    )
    examination = Examination(config, args.device, limits)
    report, directory = examination.report, public_url(str(config.directory))
    try:
        with _handling(signal.default_int_handler):
            examination.run()
    finally:
        with _handling(signal.SIG_IGN):
            examination.clear_up()
        if report.status("storage", "clearing up"):  # Said here too, since Ctrl-C ends with no report.
            out.warn(report.findings[-1].detail)
    machine, advice = this_machine(), None
    if machine.ranks == 1:  # No launcher has said how many there will be.
        machine = Machine(machine.cores, max(examination.devices.gpus, 1))
    if examination.access is not None:
        logs_in = bool(config.storage_options) or directory != config.directory
        advice = advise(report, directory, machine, examination.access.kind, logs_in=logs_in)
    if out.as_json:
        out.document(
            {
                "fit": report.fit,
                "directory": directory,
                "storage_options": sorted(config.storage_options),
                "device": examination.devices.chosen,
                "simulated": examination.devices.simulated,
                "machine": machine._asdict(),
                "seconds": time.monotonic() - started,
                "findings": [dataclasses.asdict(finding) for finding in report.findings],
                "advice": advice and {"config": {"checkpoint": advice.checkpoint}, "reasons": advice.reasons},
            }
        )
    else:
        _print(report, advice, out)
        out.line(_verdict(report, directory, simulated=examination.devices.simulated))
    return {True: OK, False: FOUND, None: FAILED}[report.fit]


def _config(args: argparse.Namespace) -> CheckpointConfig:
    config = load_config(args.config, training=False).checkpoint
    path = (config.directory or ".") if args.path is None else args.path
    options = storage_options(args, config.storage_options if is_url(path) else None)
    if not is_url(path):  # To resolve a URL may be to connect, which is left to the worker.
        path = resolve(path, options).path()
    return load_config(config, checkpoint={"directory": path, "storage_options": options}).checkpoint


def _flag(name: str, text: str, kind: Any) -> Any:
    try:
        return TypeAdapter(kind).validate_python(text)
    except ValidationError as error:
        raise ConfigError(f"{name} is {text}. {error.errors()[0]['msg']}.") from None


@contextlib.contextmanager
def _handling(handler: Any) -> Iterator[None]:
    """A scheduler's signal, or a closed terminal, is treated as Ctrl-C is. One that is ignored stays so."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in _ENDING_SIGNALS:
                if signal.getsignal(number) is not signal.SIG_IGN:
                    stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _print(report: Report, advice: Advice | None, out: Output) -> None:
    # The many versions that are in order share a row.
    usual = [f for f in report.having("ok") if f.section == "versions"]
    rows: list[list[object]] = [
        ["versions", "", Styled("ok", "green"), ", ".join(f"{f.check} {f.detail}" for f in usual)]
    ]
    rows += [
        [f.section, f.check, Styled(f.status, _STYLES[f.status]), " ".join(f.detail.split())]
        for f in report.findings
        if f not in usual
    ]
    out.table(["SECTION", "CHECK", "STATUS", "DETAIL"], rows)
    out.line()
    if advice is not None:
        print(advice.as_yaml())


def _verdict(report: Report, directory: str, *, simulated: bool) -> str:
    note = " The GPU is simulated, so this says nothing of a real one." if simulated else ""
    if failed := ", ".join(finding.check for finding in report.having("failed")):
        return f"Not fit for checkpoints in {directory}. Failed: {failed}. --json adds the tracebacks.{note}"
    if report.fit is None:
        return f"No verdict on {directory}: nothing failed, but time ran out. Raise --time-limit.{note}"
    warned = len(report.having("warning"))
    return f"Fit for checkpoints in {directory}, with {counted(warned, 'warning')}.{note}"
