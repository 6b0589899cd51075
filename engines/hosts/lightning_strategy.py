"""Lightning's sharded strategies, which save and load without a `CheckpointIO`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from engines.errors import ConfigError, StateMismatch
from engines.hosts.extras import needs
from engines.hosts.lightning_folders import LightningFolders, Source, source_for
from engines.hosts.lightning_values import restored, storable, user_classes
from engines.reader.checkpoint import open_checkpoint
from engines.state.optimizers import numbered_parameters
from engines.state.restore import LoadContext
from engines.state.sharded import Sharded, Spread, is_dtensor
from engines.state.wrappers import plain_key
from engines.trees import walk

with needs("lightning", "lightning"):
    from lightning.pytorch.core.optimizer import LightningOptimizer
    from lightning.pytorch.strategies import ModelParallelStrategy
    from lightning.pytorch.trainer.states import TrainerFn

_SHARED = ("state_dict", "optimizer_states")


class EngineModelParallelStrategy(ModelParallelStrategy):
    """`ModelParallelStrategy`, with the further argument `checkpoint={"writer": ...}`.

    `checkpoint` holds keys of the `checkpoint` section, and `in_flight` is as for `EngineCheckpointIO`.
    """

    def __init__(
        self, *args: Any, checkpoint: Mapping[str, Any] | None = None, in_flight: int = 2, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        if not self._save_distributed_checkpoint:
            raise ConfigError(
                "EngineModelParallelStrategy has every rank write its share, so leave out "
                "save_distributed_checkpoint=False. For one file, run `zero-ckpt export --to torch`."
            )
        self._folders = LightningFolders(checkpoint or {}, in_flight, collective=True)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """The live shards. Lightning would copy them to the CPU first, which is the engine's work."""
        module = self._module()
        return {plain_key(module, key): value for key, value in module.state_dict().items()}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """By parameter name, as Lightning's own, which would also step an optimizer that has no state."""
        optimizer = optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
        module, packed = self._module(), optimizer.state_dict()
        if (parameters := numbered_parameters(optimizer, packed)) is None:
            return packed
        known = {id(parameter): plain_key(module, key) for key, parameter in module.named_parameters()}
        names = {number: known.get(id(parameter), number) for number, parameter in parameters.items()}
        return packed | {
            "state": {names.get(number, number): entry for number, entry in packed["state"].items()},
            "param_groups": [
                group | {"params": [names[number] for number in group["params"]]}
                for group in packed["param_groups"]
            ],
        }

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | os.PathLike[str], storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise ConfigError(
                "Give storage_options in the strategy's checkpoint=, and not to save_checkpoint."
            )
        # As with Lightning's own, rank 0's loop, callback and logged values are used, and its buffers.
        state = Spread(
            (key, value)
            for key, value in storable(checkpoint).items()
            if self.is_global_zero or key in _SHARED or any(is_dtensor(leaf) for _, leaf in walk(value))
        )
        if "state_dict" in state:
            module = self._module()
            buffers = {plain_key(module, key) for key, _ in module.named_buffers(remove_duplicate=False)}
            state["state_dict"] = {
                key: Sharded.of(value, first_holder=True) if key in buffers and _is_plain(value) else value
                for key, value in state["state_dict"].items()
            }
        self._folders.save(state, os.fspath(filepath), checkpoint.get("global_step"))

    def load_checkpoint(
        self, checkpoint_path: str | os.PathLike[str], weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Loads the module and the optimizers in place, and returns the rest, as Lightning's own does."""
        self.wait()
        writers, path = self._folders.writers, os.fspath(checkpoint_path)
        team, options, module = writers.team(), writers.options_for(path), self.lightning_module
        assert module is not None
        source = team.on_rank_zero("a load", lambda: source_for(path, options, team.timeout), Source)
        if not source.is_ours:
            return super().load_checkpoint(source.path, weights_only)

        def entries() -> list[str | int]:
            with open_checkpoint(
                source.path, options, follow_links=writers.config.follow_links
            ) as checkpoint:
                return list(checkpoint.tree())

        keys = team.on_rank_zero("a load", entries, list[str | int])
        rest = {key: _Received() for key in keys if key not in _SHARED}
        state: dict[Any, Any] = {"state_dict": self._module(), **rest}
        if "optimizer_states" in keys and module.trainer.state.fn == TrainerFn.FITTING:
            state["optimizer_states"] = list(self.optimizers)
        result = writers.load(state, source.path, strict=module.strict_loading)
        if result.mismatched:  # strict_loading=False excuses keys, and not shapes.
            raise StateMismatch(
                f"{source.path} was loaded in part, since this does not fit: {'; '.join(result.mismatched)}",
                mismatched=result.mismatched,
            )
        return restored(dict[Any, Any]((key, received.value) for key, received in rest.items()))

    def remove_checkpoint(self, filepath: str | os.PathLike[str]) -> None:
        if self.is_global_zero:
            self._folders.remove(os.fspath(filepath))

    def wait(self) -> None:
        """Block until every save so far is committed. Call it on every rank."""
        with self._folders.writers.team().exchange("wait()"):
            self._folders.wait()

    def teardown(self) -> None:
        try:
            self._folders.close()
        finally:
            super().teardown()

    def _module(self) -> nn.Module:
        assert self.model is not None
        return self.model


class _Received:
    """Takes whatever was saved under its key, for Lightning to hand on."""

    value: Any = None

    def restore_state(self, saved: Any, context: LoadContext) -> None:
        for owner in user_classes():
            context.classes.add_owner(owner)
        self.value = context.adopt(None, saved)


def _is_plain(value: object) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided
