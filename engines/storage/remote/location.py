"""What the locations of all drivers share."""

from __future__ import annotations

import copy
from typing import Generic

from engines.storage.location import Location
from engines.storage.remote.requests import Address
from engines.storage.remote.server import Client, Server


class RemoteLocation(Location, Generic[Client]):
    remote = True

    def __init__(self, server: Server[Client], folder: Address) -> None:
        self.server, self._folder = server, folder

    @property
    def folder(self) -> Address:
        return self._folder._replace(patience=self.patience)

    @property
    def _client(self) -> Client:
        return self.server.client

    def path(self, name: str = "") -> str:
        return self._folder.join(name).url if name else self._folder.url

    def child(self, name: str) -> Location:
        child = copy.copy(self)
        vars(child).update(_folder=self._folder.join(name))
        return child

    def sync(self) -> None:
        """What a server has acknowledged is as durable as a client can make it."""
