"""A sharded model's state under the plain model's keys: for checkpoints, and whole.

A weight is stored once, from its master where it has one, with any edits that the user has made to it.
"""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from engines.sharding_api import (
    LoadContext,
    Memo,
    ModuleLoad,
    ModuleParts,
    OwnCode,
    Piece,
    Recurring,
    SaveContext,
    Sharded,
    Spread,
    Stored,
    as_tensor,
    can_resize,
    changes_only_in_step,
    check_loadable,
    describe_module,
    glance,
    is_dense,
    is_dtensor,
    is_module_state,
    model_configs,
    module_with_new_names,
    note_metadata,
    plain_key,
    saves_itself,
    wrapped_key,
)
from zero_core import collectives, precision
from zero_core.checkpointing.whole_weights import Loading, Saving, Whole, best_values
from zero_core.errors import ZeroError
from zero_core.layout import join_stages
from zero_core.sharding.base import Sharding, have_nan
from zero_core.sharding.slot import Slot
from zero_core.torch_private import copy_versions


def sharded(slot: Slot, part: torch.Tensor, **options: Any) -> Sharded:
    """Describe a tensor of the parameter's shape, of which this rank has `part`."""
    box = None if slot.share is None else slot.share.box
    pieces = [Piece(part, box, slot.span.start)] if slot.is_mine and (box is None or slot.span) else []
    return Sharded(tuple(slot.whole_shape), part.dtype, pieces, **options)


class _Saved(NamedTuple):
    """How a save takes one slot's weight."""

    deferred: bool
    watched: bool
    frozen: bool


class ModelState:
    def __init__(self, sharding: Sharding, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._sharding, self._module, self._optimizers = sharding, sharding.module, optimizers

    @torch.no_grad()
    def describe(self, context: SaveContext, memo: Memo | None = None) -> Spread | Recurring:
        sharding = self._sharding
        if sharding.unfilled and any(
            have_nan([slot.weight for slot in sharding.slots], sharding.topology.device)
        ):
            raise ZeroError("the model was made on the meta device and has no values yet. Load some first.")
        parts = ModuleParts(self._module)
        live = self._live(parts.saves_itself)
        outline = sharding.layout.outline or live
        note_metadata(self._module, outline, context.notes, context.name, memo=memo, parts=parts)
        if parts.saves_itself:
            check_loadable(self._module, {key: value for key, (_, value) in self._entries(live).items()})
        for slot in sharding.slots:
            if slot.param.requires_grad:
                slot.trained = True
        # A model with nothing to train, such as a moving average, changes in ways that we cannot see.
        trained = sharding.layout.trained | {slot.name: slot.trained for slot in sharding.slots}
        trains = any(trained.values())
        context.notes.update(model_configs(self._module))
        context.notes["untrained"] = [name for name, is_trained in trained.items() if not is_trained]
        values, saved = self._weights(context, trains, parts)
        copies = {slot: as_tensor(slot.param.detach()) for slot in sharding.slots if self._has_copy(slot)}

        def make() -> Spread:
            weights = {
                slot: sharded(
                    slot,
                    part,
                    fence=sharding.fence if how.deferred else None,
                    watch=slot.param if how.watched else None,
                    frozen=how.frozen,
                    working_copy=copies.get(slot),
                )
                for slot, part, how in zip(sharding.slots, values, saved, strict=True)
            }
            plain = {key: value for key, (_, value) in self._entries(live).items()}
            quantized = self._quantized_prefixes()
            return describe_module(
                plain,
                lambda key, _: {"first_holder": True, "frozen": trains and key.startswith(quantized)},
                {key: weights[own] for key, value in plain.items() if (own := sharding.slot_of(value))},
            )

        if memo is None or parts.saves_itself:
            return make()
        slots = list(map(sharding.slot_of, live.values()))
        others = [value for value, slot in zip(live.values(), slots, strict=True) if slot is None]
        # Not detached: `before_copy` may point these very objects at merged values.
        own, rest = glance([*values, *copies.values()]), glance(others)
        if own is None or rest is None:
            return make()
        signature = (
            (sharding.fence, parts.signature, list(live), [slot and slot.name for slot in slots]),
            (trains, saved, [slot.name for slot in copies], own.signature, rest.signature),
        )
        data = [*values, *copies.values(), *rest.data]
        return Recurring(signature, data, [slot.param for slot in sharding.slots], make)

    def restore(self, saved: Any, context: LoadContext) -> None:
        if not is_module_state(saved, context):
            return
        sharding = self._sharding
        live = self._live(saves_itself(self._module), blank=True)
        entries = self._entries(live)
        sharding.fence.wait()
        slots = {key: slot for key, (_, value) in entries.items() if (slot := sharding.slot_of(value))}
        if context.plan.adaptation.renaming:
            parameters = [(key, slot.param) for key, slot in slots.items()]
            saved = module_with_new_names(saved, {*entries, *sharding.layout.keys}, parameters, context)
        # Other pipeline stages' keys are not for this one's code to judge.
        found = copy.copy(saved)
        for key in (sharding.layout.keys.keys() - entries.keys()) & saved.keys():
            del found[key]
        load = ModuleLoad(self._module, live, found, context)
        stored = {
            slot: found[key] for key, slot in reversed(slots.items()) if isinstance(found.get(key), Stored)
        }
        direct = {slot for key, slot in slots.items() if key not in load.handed}
        kept = [slot for slot in sharding.slots if slot not in stored or stored[slot].omitted is None]
        loaded = [s for s in kept if s in direct and s in stored and stored[s].shape == s.whole_shape]
        resized = []
        if context.plan.adaptation.changes.resize:
            resized = [s for s in kept if s in direct and can_resize(s.whole_shape, stored.get(s))]
            loaded += resized
        by_code = [
            s for s in kept if s not in direct and s.name.startswith(load.code.saves + load.code.loads)
        ]
        trained = self._trained_before(loaded + by_code, found, context)
        # A layer that an earlier run trained gets its master back, even if it is frozen now.
        masters = {
            slot: master
            for slot in trained
            if slot.master is None
            and self._optimizers
            and (master := sharding.master_for(slot.weight, slot.weight.dtype)) is not None
        }
        # The new part keeps what the script has written to the weight, which its master has yet to take up.
        merged = {slot: best_values(slot).clone() for slot in resized if slot.master is not None}
        targets = {}
        for slot in sharding.slots:
            compared = slot in stored and stored[slot].omitted and stored[slot].dtype == slot.weight.dtype
            part = slot.weight if compared else merged.get(slot, masters.get(slot, slot.values))
            targets[slot] = self._weight(slot, part, identity=slot)

        def apply() -> None:
            for slot in trained:
                slot.trained = True
            if isinstance(untrained := context.notes.get("untrained"), list):
                everywhere = sharding.layout.trained
                everywhere |= dict.fromkeys(everywhere.keys() - set(map(str, untrained)), True)
            for slot, master in masters.items():
                slot.set_master(master)
            for slot, values in merged.items():
                slot.values.copy_(values)
            sharding.publish(loaded)
            sharding.wait_for_weights()

        context.after(apply)
        pieces = {key: targets[slot] for key, slot in slots.items()}
        load.plan(pieces, _Handed(sharding, slots, context) if any(load.code) else None)

    @torch.no_grad()
    def gather(self) -> dict[str, Any]:
        sharding = self._sharding
        sharding.check_filled()
        live = self._live(saves_itself(self._module))
        entries = self._entries(live)
        shown = {sharding.slot_of(value) for _, value in entries.values()}
        whole = {slot: sharding.whole(slot, best_values(slot)) for slot in sharding.slots if slot in shown}
        state, copies = {}, []
        for key, (_, value) in entries.items():
            if (slot := sharding.slot_of(value)) is not None:
                state[key] = whole[slot]
            elif is_dense(value):
                copies.append(as_tensor(value).detach().to("cpu", copy=True))
                state[key] = copies[-1]
            else:
                state[key] = precision.to_host(value)
        collectives.broadcast(copies, sharding.topology)
        joined = OrderedDict(join_stages(state, sharding.layout, sharding.topology))
        copy_versions(
            sharding.layout.outline or live, joined, lambda path: plain_key(self._module, f"{path}.")[:-1]
        )
        return joined

    @torch.no_grad()
    def scatter(self, state: Mapping[str, Any], strict: bool) -> Any:
        sharding, module, code = self._sharding, self._module, OwnCode.of(self._module)
        entries = self._entries(self._live(bool(code.saves), blank=True))
        sharding.fence.wait()
        renamed = OrderedDict(
            (entries[key][0] if key in entries else wrapped_key(module, key), value)
            for key, value in state.items()
            if key in entries or key not in sharding.layout.keys
        )
        copy_versions(state, renamed, lambda path: wrapped_key(module, path and f"{path}.")[:-1])
        if any(code):
            with Loading(sharding, exact=False).running():
                return module.load_state_dict(renamed, **{} if strict else {"strict": False})
        renamed.update(
            (own, self._share_of(key, value, state[key]))
            for key, (own, value) in entries.items()
            if key in state
        )
        result = module.load_state_dict(renamed, strict=strict)
        for key, (_, value) in entries.items():
            slot, source = sharding.slot_of(value), state.get(key)
            if slot is None or slot.master is None or not isinstance(source, torch.Tensor):
                continue
            # A source no wider than the weight has no bits for the master, which keeps its own where it can.
            if source.dtype != slot.weight.dtype and source.shape == slot.whole_shape:
                part = cast(Any, source).to_local() if is_dtensor(source) else slot.part_of(source)
                slot.master.copy_(part.reshape(-1))
                slot.weight.copy_(slot.master)
        return result

    def _share_of(self, key: str, live: Any, value: Any) -> Any:
        slot = self._sharding.slot_of(live)
        if slot is None or slot.share is None or not isinstance(value, torch.Tensor):
            return value
        if value.shape != slot.whole_shape:
            raise ZeroError(f"{key} has shape {tuple(value.shape)}, not {tuple(slot.whole_shape)}.")
        return slot.share.of(value)

    def _live(self, own_code: bool, *, blank: bool = False) -> dict[str, Any]:
        """The state dict, with the parameters themselves. With `own_code` and not `blank`, collective."""
        self._sharding.ready()
        if own_code:
            return Saving(self._sharding, blank=blank).state_dict()
        return self._module.state_dict(keep_vars=True)

    def _entries(self, state: Mapping[str, Any]) -> dict[str, tuple[str, Any]]:
        """By plain key: the module's own key, and the live value."""
        entries = {plain_key(self._module, key): (key, value) for key, value in state.items()}
        return self._sharding.layout.with_aliases(entries)

    def _quantized_prefixes(self) -> tuple[str, ...]:
        """The keys of quantized weights, and of the scales that come with them, begin with one of these."""
        prefixes: list[str] = []
        for name, param in self._module.named_parameters():
            if self._sharding.slot_of(param) is None and type(param) is not nn.Parameter:
                prefixes.append(plain_key(self._module, name).rpartition(".")[0] + ".")
        return tuple(prefixes)

    def _trained_before(self, loaded: list[Slot], saved: dict[str, Any], context: LoadContext) -> list[Slot]:
        untrained = context.notes.get("untrained")
        if isinstance(untrained, list):
            names = set(map(str, untrained))
            return [slot for slot in loaded if slot.name not in names]
        # Not ZeRO's checkpoint. If it left weights out, then those that it kept were trained.
        return loaded if any(isinstance(value, Stored) and value.omitted for value in saved.values()) else []

    def _weights(
        self, context: SaveContext, trains: bool, parts: ModuleParts
    ) -> tuple[list[torch.Tensor], list[_Saved]]:
        """For each slot: this rank's part at its best precision, and how that is to be taken."""
        sharding = self._sharding
        defer = context.snapshot != "eager" and all(map(changes_only_in_step, self._optimizers))
        lazy = defer and context.snapshot == "lazy" and bool(self._optimizers)
        unchanging = (
            set(sharding.slots).difference(map(sharding.slot_of, parts.renormalised)) if lazy else set()
        )
        if defer:
            masters = sharding.masters.values_deferred(sharding.slots, context.before_copy, unchanging)
        else:
            masters = sharding.masters.values_now(sharding.slots)
        saved = [
            _Saved(defer, slot in unchanging, False)
            if slot in masters
            else _Saved(slot in unchanging, slot in unchanging, trains and not slot.trained)
            for slot in sharding.slots
        ]
        return [masters.get(slot, slot.weight) for slot in sharding.slots], saved

    def _weight(self, slot: Slot, part: torch.Tensor, **options: Any) -> Sharded:
        if self._has_copy(slot):
            options["working_copy"] = as_tensor(slot.param.detach())
        return sharded(slot, part, **options)

    def _has_copy(self, slot: Slot) -> bool:
        """Below stage 3 a rank computes with all of a weight, though it saves a part of it, or its master."""
        saves_other = slot.bounds is not None or slot.master is not None
        return self._sharding.config.stage < 3 and saves_other and slot.share is None


@dataclass
class _Handed:
    """The weights that a load gives to the module's own code. A rank reads only its part of each."""

    sharding: Sharding
    slots: Mapping[str, Slot]
    context: LoadContext

    def source(self, key: str, saved: Stored) -> torch.Tensor:
        slot = self.slots[key]
        part = torch.empty(len(slot.span), dtype=saved.dtype, device="cpu")
        self.context.at(key).fill(sharded(slot, part), saved)
        return Whole(self.sharding, slot, saved.dtype, lambda: part).stand_in()

    def loading(self) -> AbstractContextManager[None]:
        return Loading(self.sharding, exact=True).running()
