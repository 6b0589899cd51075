from __future__ import annotations

import errno
import logging
import warnings

from engines import CheckpointError, CheckpointWarning, SaveFailed
from engines.sdk import CheckpointConfig, Commit, Engine, Replica, Ring, Snapshot, Ticket, Tier
from zero_ckpt_nebula.folders import tier_folder
from zero_ckpt_nebula.options import NebulaOptions
from zero_ckpt_nebula.persister import Persister

log = logging.getLogger("engines")


class NebulaEngine(Engine):
    """Commits every save to a fast local tier, and persists the newest in the background."""

    api_version = 1
    Options = NebulaOptions
    options: NebulaOptions
    asynchronous = True

    def __init__(self, options: NebulaOptions, config: CheckpointConfig) -> None:
        super().__init__(options, config)
        versions = options.num_of_version_in_retention
        self._tier = None
        if config.directory is not None:
            self._tier = Tier(str(tier_folder(options.local_path, config)), versions, options.replicas)
        elif options.replicas:
            message = "replicas has no effect here: a save to a folder that the caller names has no tier."
            warnings.warn(f"{message} Use a Checkpointer.", CheckpointWarning, stacklevel=2)
        self._ring = Ring()
        self._persister = Persister(options.persistent_time_interval, versions, config)

    def tier(self) -> Tier | None:
        return self._tier

    def propose(self) -> list[str]:
        return self._persister.pause()

    def decide(self, proposals: list[list[str]]) -> list[str]:
        return sorted({save for saves in proposals for save in saves})

    def write(self, snapshot: Snapshot, ticket: Ticket) -> Commit:
        ticket.spare = ticket.agreed
        self._persister.join_in(ticket.agreed)
        with ticket.begin() as transaction:
            try:
                self._ring.write(snapshot, transaction)
                self._persister.make_room(ticket)
                return transaction.commit()
            except OSError as error:
                if ticket.replica is None or error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                replicas = 2 * self.options.replicas
                beside = f", and for {replicas} replicas of other nodes' parts" if replicas else ""
                raise SaveFailed(
                    f"the local tier is full ({error.strerror}). It needs room for "
                    f"{self.options.num_of_version_in_retention + 1} checkpoints, each with "
                    f"{snapshot.size:,} bytes from this rank{beside}. Choose a larger local_path, or "
                    "lower num_of_version_in_retention",
                    path=error.filename,
                    errno=error.errno,
                ) from error

    def ended(self, replica: Replica | None) -> None:
        self._persister.offer(replica)

    def flush(self) -> None:
        self._persister.flush()

    def close(self) -> None:
        self._persister.close()
        self._ring.close()
        # Nobody would think to free the RAM behind a folder that they never named.
        if self.options.local_path is None and self._persister.last is not None:
            try:
                self._persister.last.clear_tier()
            except (OSError, CheckpointError) as error:
                log.warning("The local tier was not emptied: %s", error)
