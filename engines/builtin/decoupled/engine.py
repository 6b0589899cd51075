from __future__ import annotations

import contextlib
import json
import logging
import math
import socket
import subprocess
import sys
import time

from engines.builtin.decoupled.channel import Channel
from engines.builtin.options import ArenaOptions
from engines.errors import EngineNotFound
from engines.sdk import (
    Abandoned,
    Arena,
    CheckpointConfig,
    Commit,
    Control,
    Engine,
    Failure,
    Snapshot,
    Ticket,
    Transaction,
    tuned,
)

log = logging.getLogger("engines")

# Not multiprocessing, which would import the user's script again.
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from engines.builtin.decoupled.writer import main; main(int(sys.argv[2]), int(sys.argv[3]))"
)
_START_SECONDS = 120.0
_GIVE_UP_SECONDS = 2.0
_PACED_MARKER_SECONDS = 0.05


class DecoupledEngine(Engine):
    """Returns once the snapshot is in shared memory. A process writes it, even if the trainer dies."""

    api_version = 1
    Options = ArenaOptions
    options: ArenaOptions
    asynchronous = True

    def __init__(self, options: ArenaOptions, config: CheckpointConfig) -> None:
        options = tuned(options, config.directory)
        super().__init__(options, config)
        self._writer = _WriterProcess(options.io_threads, config.timeout, Control())
        self._arena = Arena(options.copy_threads, shared=True)

    def prepare(self, snapshot: Snapshot) -> None:
        self._arena.warm(snapshot)
        with contextlib.suppress(EOFError):
            self._writer.share(self._arena)

    def write(self, snapshot: Snapshot, ticket: Ticket) -> Commit:
        try:
            with snapshot.hold():
                outcome = self._hand_over(ticket) or self._stage(snapshot, ticket)
            outcome = outcome or self._writer.follow(ticket, until="ended")
        except EOFError:
            cause = f"its writer process {self._writer.end(patience=0.2)}"
            if commit := Transaction(ticket).salvage():
                log.warning("%s is committed, although %s.", ticket.folder.path(), cause)
                return commit
            raise Abandoned(
                ticket.control.failure or Failure(ticket.rank, cause, ticket.folder.path())
            ) from None
        if isinstance(outcome, Commit):
            return outcome
        ticket.control.begun = True  # The writer has cleared up.
        raise Abandoned(outcome or Failure(ticket.rank, "its writer gave no answer"))

    def _hand_over(self, ticket: Ticket) -> Commit | Failure | None:
        """Only its answer shows that the writer lives: a killed process takes a while to count as ended."""
        try:
            return self._writer.offer(ticket, self.options)
        except EOFError:
            if ticket.control.failure is not None:
                raise
        log.warning("The writer process %s. Starting another.", self._writer.end())
        self._writer = _WriterProcess(self.options.io_threads, self.config.timeout, ticket.control)
        return self._writer.offer(ticket, self.options)

    def _stage(self, snapshot: Snapshot, ticket: Ticket) -> Commit | Failure | None:
        writer = self._writer
        try:
            starts = self._arena.reserve(snapshot)
            writer.share(self._arena)
            writer.channel.send("placed", starts)
            self._arena.fill(snapshot, starts, lambda level: writer.channel.send("filled", level))
        except EOFError:
            raise
        except Exception as error:
            ticket.control.abandon(Failure.of(error, ticket.rank, ticket.folder.path()))
        # Staged only once a restarted job would see this save in the directory, and wait for it.
        # A paced job would rather do without that than stand still for as long as storage does.
        patience = math.inf if self.config.max_overhead is None else _PACED_MARKER_SECONDS
        return writer.follow(ticket, until="visible", patience=patience)

    def close(self) -> None:
        self._writer.end()
        self._arena.close()


class _WriterProcess:
    def __init__(self, io_threads: int, timeout: float, control: Control) -> None:
        ours, theirs = socket.socketpair()
        ours.settimeout(min(timeout + 1, 1e9))  # A frozen writer takes no messages either.
        theirs.setblocking(True)
        self.channel, self._arena_generation = Channel(ours), 0
        path = json.dumps([entry for entry in sys.path if isinstance(entry, str)])
        with theirs:
            # In a session of its own, since torchrun and terminals signal a trainer's whole process group.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, path, str(theirs.fileno()), str(io_threads)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        deadline = time.monotonic() + _START_SECONDS
        with contextlib.suppress(EOFError):
            while not self.channel.ready(0.05) and time.monotonic() < deadline:
                control.progress += 1  # A save that waits for a new writer is not stalled.
            if self.channel.ready(0) and self.channel.receive() == ("ready",):
                return
        raise EngineNotFound(f"The writer process did not start: it {self.end()}.")

    def offer(self, ticket: Ticket, options: ArenaOptions) -> Commit | Failure | None:
        self.channel.send("save", ticket, options.io_buffer_size, options.direct_io)
        return self.follow(ticket, until="taken")

    def share(self, arena: Arena) -> None:
        if arena.generation != self._arena_generation:
            self.channel.send("arena", len(arena.view), descriptor=arena.descriptor)
            self._arena_generation = arena.generation

    def follow(self, ticket: Ticket, until: str, patience: float = math.inf) -> Commit | Failure | None:
        """Relay between the writer and the ticket until it says `until`, or that the save has ended.

        After `patience` seconds it returns as if the writer had said `until`.
        """
        control, progress, told = ticket.control, None, None
        deadline = time.monotonic() + patience
        while True:
            if control.failure is not None and told is None:
                told = time.monotonic()
                self.channel.send("abandon", control.failure)
            if told is not None and time.monotonic() - told > _GIVE_UP_SECONDS:
                raise EOFError
            if told is None and time.monotonic() >= deadline:
                return None
            if not self.channel.ready(0.05):
                continue
            match self.channel.receive():
                case ("ended", Commit() | Failure() as outcome):
                    return outcome
                case ("progress", count) if count != progress:
                    progress = count
                    control.progress += 1
                    told = told and time.monotonic()
                case ("log", level, message):
                    log.log(level, "%s", message)
                case (kind,) if kind == until and told is None:
                    return None

    def end(self, patience: float = 1) -> str:
        """Make sure that the process is gone, and say how it went."""
        self.channel.close()
        try:
            code = self.process.wait(patience)
        except subprocess.TimeoutExpired:
            self.process.kill()
            code = self.process.wait()
        return f"(pid {self.process.pid}) " + (
            f"died of signal {-code}" if code < 0 else f"exited with status {code}"
        )
