"""LoRA through PEFT, and getting new adapters into an optimizer that was built before them."""

from __future__ import annotations

import copy
import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zero_core import collectives
from zero_core.errors import ZeroError
from zero_core.quantization import Quantization
from zero_core.topology import Topology


@dataclass
class _Change:
    origins: dict[nn.Parameter, nn.Parameter | None]
    """For each new trainable parameter, the one whose optimizer group it should join."""
    removed: set[nn.Parameter]
    """The weights that quantized ones replaced."""


class Adapters:
    def __init__(self) -> None:
        self._changes: weakref.WeakKeyDictionary[nn.Module, _Change] = weakref.WeakKeyDictionary()

    def add(
        self,
        model: nn.Module,
        lora_config: Any,
        pretrained_dir: str | os.PathLike[str] | None,
        quantization: Any,
        precision: str,
        topology: Topology,
    ) -> nn.Module:
        try:
            import peft
        except ImportError as error:
            raise ZeroError("enable_lora() needs PEFT: pip install 'zero-ckpt[lora]'") from error
        from engines.sharding_api import is_saved_module

        if isinstance(model, peft.PeftModel):
            raise ZeroError("this model has adapters already. Give it straight to configure().")
        config = _config(lora_config, pretrained_dir)
        before = dict(model.named_parameters(remove_duplicate=False))
        if quantization is not None:
            method = Quantization.of(quantization, precision)
            # Once quantized, weights can no longer be synchronised at configure().
            collectives.broadcast(model.parameters(), topology)
            settings = config.to_dict()
            trained = [name for name, _ in model.named_modules() if is_saved_module(name, settings)]
            method.apply(model, trained, topology.device)
        base = set(model.parameters())
        try:
            adapted: nn.Module = (
                peft.get_peft_model(model, config)
                if pretrained_dir is None
                else peft.PeftModel.from_pretrained(model, os.fspath(pretrained_dir), is_trainable=True)
            )
        except ValueError as error:
            raise ZeroError(f"PEFT could not add the adapters: {error}") from error
        origins = {
            param: _origin(name, before)
            for name, param in model.named_parameters()
            if param.requires_grad and param not in base
        }
        self._changes[adapted] = _Change(origins, set(before.values()) - base)
        return adapted

    def hand_to(self, model: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        """Put each adapter in the group of the weight that it adapts, in optimizers that have no adapter."""
        for change in filter(None, map(self._changes.get, model.modules())):
            held = {
                p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]
            }
            # An optimizer built afterwards has the adapters that the user chose for it.
            if optimizers and held.isdisjoint(change.origins):
                _append(change.origins, {p: name for name, p in model.named_parameters()}, optimizers)
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    kept = [at for at, param in enumerate(group["params"]) if param not in change.removed]
                    for key in ("params", "param_names"):
                        if key in group:
                            group[key][:] = [group[key][at] for at in kept]
                for param in change.removed:
                    optimizer.state.pop(param, None)
            change.origins, change.removed = {}, set()


def _config(lora_config: Any, pretrained_dir: str | os.PathLike[str] | None) -> Any:
    import peft

    if (lora_config is None) == (pretrained_dir is None):
        raise ZeroError("enable_lora() takes either lora_config, for new adapters, or pretrained_dir.")
    if pretrained_dir is not None:
        if not Path(pretrained_dir, "adapter_config.json").is_file():
            raise ZeroError(
                f"pretrained_dir must be a PEFT folder, but {pretrained_dir} has no adapter_config.json."
            )
        return peft.PeftConfig.from_pretrained(os.fspath(pretrained_dir))
    if isinstance(lora_config, Mapping):
        try:
            return peft.LoraConfig(**lora_config)
        except (TypeError, ValueError) as error:
            raise ZeroError(f"lora_config is not a valid peft.LoraConfig: {error}") from error
    if not isinstance(lora_config, peft.PeftConfig):
        raise ZeroError(
            f"lora_config must be a peft.LoraConfig or a dict, not a {type(lora_config).__name__}."
        )
    # PEFT writes what it infers from the model into the config.
    return copy.deepcopy(lora_config)


def _origin(name: str, before: Mapping[str, nn.Parameter]) -> nn.Parameter | None:
    path, copied, rest = name.partition(".modules_to_save.")
    if copied:
        return before.get(f"{path}.{rest.partition('.')[2]}")
    while path:
        path = path.rpartition(".")[0]
        if f"{path}.weight" in before:
            return before[f"{path}.weight"]
    return None


def _append(
    origins: Mapping[nn.Parameter, nn.Parameter | None],
    names: Mapping[nn.Parameter, str],
    optimizers: Sequence[torch.optim.Optimizer],
) -> None:
    places = [(optimizer, group) for optimizer in optimizers for group in optimizer.param_groups]
    homes = {param: place for place in places for param in place[1]["params"]}
    for param, origin in origins.items():
        choices = [homes[origin], *places] if origin in homes else places
        group = next((g for o, g in choices if param.ndim == 2 or not isinstance(o, torch.optim.Muon)), None)
        if group is None:
            raise ZeroError(
                f"Muon cannot train {names[param]}, which is no matrix. Add an AdamW to the list."
            )
        group["params"].append(param)
        if "param_names" in group:
            group["param_names"].append(names[param])
