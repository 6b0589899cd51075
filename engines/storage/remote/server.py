"""How a location reaches its server from whichever process it finds itself in."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from engines.errors import ConfigError, printable
from engines.runtime.workers import Workers
from engines.storage.remote.credentials import public_url, scrub, secrets_in

Client = TypeVar("Client")

_SETTINGS = ("AWS_", "AZURE_", "GOOGLE_", "STORAGE_EMULATOR_HOST")


class _Loop(asyncio.SelectorEventLoop):
    """An event loop for asynchronous drivers that keeps working while the interpreter exits.

    fsspec's own loop looks host names up on a `ThreadPoolExecutor`, which refuses work before exit handlers
    run, and so would lose the last save of a script that ends without waiting.
    """

    def __init__(self, owner: object) -> None:
        """It keeps `owner` alive to the very end, since clients complain when they are collected open."""
        super().__init__()
        self._owner = owner
        self._helpers = Workers(2, "remote-helper")
        threading.Thread(target=self.run_forever, name="zero-ckpt-remote", daemon=True).start()

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        return super().run_in_executor(executor or self._helpers, func, *args)


class _Process:
    """One process's clients, which locations share because each takes a while to make."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.clients: dict[str, Any] = {}
        self.loop: _Loop | None = None


# A forked child keeps its parent's entry untouched: closing those sockets would disturb the parent.
_processes: dict[int, _Process] = {}


@dataclass(eq=False, repr=False)
class Server(Generic[Client]):
    """It can be pickled, and connects anew in each process."""

    url: str
    options: Mapping[str, Any]
    name: str
    """Servers with the same name and options share a client."""
    make_client: Callable[[Server[Client], asyncio.AbstractEventLoop], Client]
    only_here: Callable[[], str | None] | None = None
    """Tells why no other process can reach it, if none can."""
    reached: bool = False
    """Whether it is known to have answered, as it has by the time that a writer process is sent to it."""
    _connected: tuple[int, Client] | None = field(default=None, init=False)

    def __getstate__(self) -> dict[str, Any]:
        if self.only_here is not None and (reason := self.only_here()):
            raise ConfigError(f"A writer process cannot write to {public_url(self.url)}: {reason}")
        return self.__dict__ | {"_connected": None, "reached": True, "only_here": None}

    @property
    def secrets(self) -> list[str]:
        return secrets_in(self.url, self.options)

    @property
    def client(self) -> Client:
        if self._connected is None or self._connected[0] != os.getpid():
            self._connected = os.getpid(), self._connect()
        return self._connected[1]

    def _connect(self) -> Client:
        from fsspec.utils import tokenize

        settings = sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
        key = tokenize(self.name, self.options, settings)
        process = _processes.setdefault(os.getpid(), _Process())
        with process.lock:
            process.loop = process.loop or _Loop(process)
            try:
                client: Client = process.clients.get(key) or self.make_client(self, process.loop)
                process.clients[key] = client
                return client
            except Exception as error:
                problem = printable(scrub(f"{type(error).__name__}: {error}", self.secrets), 500)
        raise ConfigError(
            f"{public_url(self.url)} cannot be opened: {problem}. Check the URL and the storage_options "
            f"(given: {', '.join(map(str, self.options)) or 'none'})."
        )
