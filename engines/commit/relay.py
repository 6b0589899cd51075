"""A writer in another process reaches the board through its trainer, for as long as that lives.

The socket has a name in Linux's abstract namespace, so nothing is left of it after a kill. Anyone on the
machine can find that name, so a writer first shows a secret from its ticket. Messages are lines of JSON.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import socket
import threading

from engines.commit import lifeline
from engines.commit.board import Board, Operation

_GREETING_SECONDS = 5.0


class Relay:
    """The trainer's end. It serves one writer at a time."""

    def __init__(self, board: Board) -> None:
        self.address, self.secret = f"\0zero-ckpt-{secrets.token_hex(16)}", secrets.token_hex(16)
        self._board = board
        self._sockets = [lifeline.not_inherited(socket.socket(socket.AF_UNIX))]
        with contextlib.suppress(OSError):  # Without such names, the writer uses files.
            self._sockets[0].bind(self.address)
            self._sockets[0].listen()
        threading.Thread(target=self._serve, name="zero-ckpt-relay", daemon=True).start()

    def close(self) -> None:
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _serve(self) -> None:
        with self._sockets[0] as listener, contextlib.suppress(OSError):
            while True:
                self._sockets = [listener, connection := lifeline.not_inherited(listener.accept()[0])]
                with connection, contextlib.suppress(OSError, ValueError):
                    self._answer(connection)

    def _answer(self, connection: socket.socket) -> None:
        connection.settimeout(_GREETING_SECONDS)
        if not secrets.compare_digest(connection.recv(len(self.secret)), self.secret.encode()):
            return
        connection.settimeout(None)
        socket.send_fds(connection, [b"!"], lifeline.descriptors())
        pending = b""
        while received := connection.recv(1 << 16):
            if (pending := pending + received).endswith(b"\n"):
                value, pending = self._board.ask(*json.loads(pending)), b""
                if not self._board.attached:
                    return
                connection.sendall(json.dumps(value).encode() + b"\n")


class RelayedBoard(Board):
    """The writer's end. It waits for a trainer that is paused, and is detached once that has gone."""

    def __init__(self, address: str, secret: str, whole_job: bool) -> None:
        super().__init__(whole_job=whole_job)
        self._address, self._secret = address, secret
        self._socket: socket.socket | None = None
        self._lifelines: list[int] = []

    def ask(self, operation: Operation, key: str, value: str = "") -> str | None:
        with self._lock:
            if not self.attached:
                return None
            try:
                connection, answer = self._socket or self._connect(), b""
                connection.sendall(json.dumps([operation, key, value]).encode() + b"\n")
                while not answer.endswith(b"\n"):
                    if not (received := connection.recv(1 << 16)):
                        raise ConnectionResetError
                    answer += received
            except OSError:
                self.attached, self.lost = False, self._socket is not None
                return None
        found: str | None = json.loads(answer)
        return found

    def _connect(self) -> socket.socket:
        with contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(None)
            connection.connect(self._address)
            connection.sendall(self._secret.encode())
            self._socket = connection
            on_failure.pop_all()
        # Held open, so that other machines do not take this rank for gone if only its trainer is.
        self._lifelines = list(socket.recv_fds(connection, 1, 1)[1])
        return connection

    def close(self) -> None:
        with self._lock:
            self.attached = False
            if self._socket is not None:
                self._socket.close()
            while self._lifelines:
                os.close(self._lifelines.pop())

    def __reduce__(self) -> tuple[type[RelayedBoard], tuple[str, str, bool]]:
        return RelayedBoard, (self._address, self._secret, self.whole_job)
