"""A checkpoint manager for torchtitan 0.4.

It is torchtitan's own, with the calls to DCP replaced. So the names of folders, `keep_latest_k`, the initial
load and the Hugging Face export stay as they are there.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from engines.catalog.entries import look_at
from engines.catalog.pins import is_pinned
from engines.errors import ConfigError
from engines.hosts import dcp
from engines.hosts.dcp.folders import Folder
from engines.hosts.dcp.writers import writers
from engines.hosts.extras import needs
from engines.loading.recovery import settled

with needs("torchtitan", "torchtitan"):
    from torchtitan.components.checkpointer import MODEL, AsyncMode, CheckpointManager
    from torchtitan.tools.garbage_collector import GarbageCollector

__all__ = ["EngineCheckpointManager"]

_PRIVATE = (
    "_close",
    "_flattened_model_states_sd",
    "_is_purge_exempt",
    "_is_resumable_checkpoint",
    "_load_checkpoint",
)


class EngineCheckpointManager(CheckpointManager):  # type: ignore[misc]
    """In a recipe: `config.checkpointer = EngineCheckpointManager.Config(interval=500)`."""

    @dataclass(kw_only=True, slots=True)
    class Config(CheckpointManager.Config):  # type: ignore[misc]
        async_mode: str = "async"
        checkpoint: dict[str, Any] = field(default_factory=dict)
        """Keys of zero-ckpt's `checkpoint` section, such as `writer`."""

    def __init__(self, config: Config, **objects: Any) -> None:
        if lacking := [name for name in _PRIVATE if not hasattr(CheckpointManager, name)]:
            raise ConfigError(
                f"This torchtitan's CheckpointManager has no {', '.join(lacking)}. Install torchtitan 0.4."
            )
        dcp.configure(**config.checkpoint)
        super().__init__(config, **objects)

    def dcp_save(
        self,
        state_dict: dict[str, Any],
        checkpoint_id: str,
        async_mode: AsyncMode,
        enable_garbage_collection: bool = False,
        to_hf: bool = False,
    ) -> Any:
        if to_hf:
            return super().dcp_save(state_dict, checkpoint_id, async_mode, enable_garbage_collection, to_hf)
        pending = None
        if async_mode == AsyncMode.DISABLED:
            dcp.save(state_dict, checkpoint_id=checkpoint_id)
        elif async_mode == AsyncMode.ASYNC:
            pending = dcp.async_save(state_dict, checkpoint_id=checkpoint_id)
        else:
            pending = dcp.async_save(
                state_dict,
                checkpoint_id=checkpoint_id,
                async_checkpointer_type=AsyncCheckpointerType.PROCESS,
                async_stager=self.stager,
            )
        if enable_garbage_collection:
            GarbageCollector.collect("After a checkpoint.")
        return pending

    def _load_checkpoint(
        self, states: dict[str, Any], checkpoint_id: str, *, from_hf: bool, from_quantized: bool
    ) -> None:
        if from_hf:
            super()._load_checkpoint(states, checkpoint_id, from_hf=True, from_quantized=from_quantized)
            return
        dcp.load(state := self._flattened_model_states_sd(states), checkpoint_id=checkpoint_id)
        if MODEL in states:
            states[MODEL].load_state_dict(state)

    def _is_resumable_checkpoint(self, checkpoint_dir: str) -> bool:
        """A damaged one counts, so that it is reported at the load, and never purged as an abandoned one."""
        config = writers().config
        folder = Folder.at(checkpoint_dir, config.storage_options).location
        return settled(folder, config.timeout) is not None or super()._is_resumable_checkpoint(checkpoint_dir)

    def _is_purge_exempt(self, step: int) -> bool:
        if super()._is_purge_exempt(step):
            return True
        directory = Folder.at(self.folder, writers().config.storage_options).location
        entry = look_at(directory.child(f"step-{step}"))
        return entry is not None and entry.id is not None and is_pinned(directory, entry.id)

    def _close(self) -> None:
        super()._close()
        dcp.close()
