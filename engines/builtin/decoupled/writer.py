"""The writer process. It imports no torch, and it ends when its trainer has gone and its save is over."""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import signal
import socket
import threading
import time
from dataclasses import dataclass, field
from functools import partial

from engines.builtin.decoupled.channel import Channel
from engines.sdk import (
    Abandoned,
    Commit,
    Control,
    Failure,
    Sink,
    Ticker,
    Ticket,
    Transaction,
    Watermark,
    Workers,
    map_shared,
)

_REPORT_SECONDS = 0.1


@dataclass
class _Job:
    ticket: Ticket
    block_size: int
    direct: bool
    placed: Watermark = field(default_factory=Watermark)
    filled: Watermark = field(default_factory=Watermark)
    starts: list[int] = field(default_factory=list)
    written: bool = False


class _Writer(logging.Handler):
    """Also hands its log records to the trainer, whose logging is the one that the user set up."""

    def __init__(self, channel: Channel, io_threads: int) -> None:
        super().__init__()
        self._channel, self._workers = channel, Workers(io_threads, "write", background=True)
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._job: _Job | None = None
        self._arena = memoryview(b"")
        self._orphaned = False

    def emit(self, record: logging.LogRecord) -> None:
        self._tell("log", record.levelno, record.getMessage())

    def _tell(self, *message: object) -> None:
        with contextlib.suppress(EOFError):
            self._channel.send(*message)

    def serve(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        self._tell("ready")
        while (job := self._jobs.get()) is not None:
            ticket = job.ticket
            reporter = Ticker(partial(self._report, ticket.control), _REPORT_SECONDS)
            outcome: Commit | Failure
            try:
                outcome = self._write(job)
            except Exception as error:
                outcome = Failure.of(error, ticket.rank, ticket.folder.path())
            reporter.stop()
            self._tell("ended", outcome)

    def _report(self, control: Control) -> None:
        self._tell("progress", control.progress)

    def _write(self, job: _Job) -> Commit:
        def write(block: tuple[Sink, int, int, int], lane: int) -> None:
            sink, start, offset, length = block
            job.filled.wait(start + offset + length)
            sink.write(offset, self._arena[start + offset : start + offset + length])

        with Transaction(job.ticket, on_visible=lambda: self._tell("visible")) as transaction:
            job.placed.wait(1)
            sinks = (transaction.create(spec, direct=job.direct) for spec in job.ticket.files)
            self._workers.each(
                write,
                (
                    (sink, start, *block)
                    for sink, start in zip(sinks, job.starts, strict=True)
                    for block in sink.blocks(job.block_size)
                ),
            )
            job.written = True
            self._free_arena(job)
            return transaction.commit()

    def _free_arena(self, job: _Job) -> None:
        """The wait for the other ranks may be long, and the job that has restarted needs the memory."""
        if self._orphaned and job.written:
            self._arena = memoryview(b"")

    def _listen(self) -> None:
        cause = "the trainer ended before its snapshot was complete"
        try:
            while True:
                self._obey(self._channel.receive())
        except EOFError:
            pass
        except Exception as error:
            cause = f"the writer process could not take a request: {error!r}"
            logging.getLogger("engines").error(cause)
        self._orphaned = True
        if self._job is not None:
            self._free_arena(self._job)
            # A snapshot that is all here is not affected, and goes on to its commit.
            self._stop_filling(
                self._job, Failure(self._job.ticket.rank, cause, self._job.ticket.folder.path())
            )
        self._jobs.put(None)
        if self._job is not None:
            _exit_if_stuck(self._job.ticket)

    def _obey(self, message: tuple[object, ...]) -> None:
        match message, self._job:
            case ("arena", int(size), int(descriptor)), _:
                self._arena = memoryview(b"")
                self._arena = map_shared(descriptor, size)
                os.close(descriptor)
            case ("save", Ticket() as ticket, int(block_size), bool(direct)), _:
                self._job = _Job(ticket, block_size, direct)
                # Before any file is touched, since a save that was never taken goes to a new writer.
                self._tell("taken")
                self._jobs.put(self._job)
            case ("placed", list(starts)), _Job() as job:
                job.starts = starts
                job.placed.rise(1)
            case ("filled", int(level)), _Job() as job:
                job.filled.rise(level)
            case ("abandon", Failure() as failure), _Job() as job:
                job.ticket.control.abandon(failure)
                self._stop_filling(job, failure)

    def _stop_filling(self, job: _Job, failure: Failure) -> None:
        job.placed.fail(Abandoned(failure))
        job.filled.fail(Abandoned(failure))


def _exit_if_stuck(ticket: Ticket) -> None:
    """With the trainer gone, nobody else would end a writer whose storage has stopped answering."""
    progress = None
    while progress != ticket.control.progress:
        progress = ticket.control.progress
        time.sleep(min(ticket.timeout, 1e9))
    os._exit(1)


def main(descriptor: int, io_threads: int) -> None:
    # A scheduler sends these to every process of a job. The trainer may answer with one last save.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    writer = _Writer(Channel(socket.socket(fileno=descriptor)), io_threads)
    logging.getLogger("engines").addHandler(writer)
    writer.serve()
