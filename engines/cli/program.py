"""Runs a command, and turns what goes wrong into a message and an exit status."""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from types import ModuleType

from engines.cli.arguments import parse
from engines.cli.output import FAILED, FOUND, Output
from engines.errors import CheckpointError, CheckpointWarning, CorruptCheckpoint
from engines.runtime.gc_pause import gc_paused


def main(argv: Sequence[str] | None = None) -> int:
    """Run `zero-ckpt` with these arguments, and return its exit status."""
    try:
        args = parse(argv)
    except SystemExit as ending:
        return int(ending.code or 0)
    try:
        status = _run(args, Output(as_json=args.json), own_process=argv is None)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("zero-ckpt: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Or the flush at exit fails as well, with a message.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status


def _run(args: argparse.Namespace, out: Output, *, own_process: bool) -> int:
    module, _, function = args.run.partition(":")
    try:
        with _warnings_to(out):
            status: int = getattr(_imported(f"engines.cli.{module}", own_process), function)(args, out)
    except BrokenPipeError:
        raise
    except (CheckpointError, OSError) as error:
        out.error(error)
        # From diff, 1 means that both were read to the end and differ.
        return FOUND if isinstance(error, CorruptCheckpoint) and args.command != "diff" else FAILED
    return status


def _imported(name: str, own_process: bool) -> ModuleType:
    if not own_process:
        return importlib.import_module(name)
    # Searching torch's objects for garbage, during the import and again at exit, takes about a second.
    with gc_paused():
        module = importlib.import_module(name)
        gc.freeze()
    return module


@contextlib.contextmanager
def _warnings_to(out: Output) -> Iterator[None]:
    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.levelno == logging.WARNING:  # What is logged as an error is also raised.
                out.warn(record.getMessage())

    log, handler = logging.getLogger("engines"), Handler()
    log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", CheckpointWarning)
            warnings.showwarning = lambda message, *_, **__: out.warn(str(message))
            yield
    finally:
        log.removeHandler(handler)
