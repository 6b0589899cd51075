"""Cuts DeepSpeed's flat vectors back into parameters.

Stages 1 and 2 flatten each optimizer group into one vector and give each rank a stretch of it. Stage 3 gives
each rank an equal part of every parameter, and flattens those parts by sub-group. Stage 0 does not partition,
and under half precision keeps masters that have no names.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from engines.convert.containers.lazy import Lazy, Run, joined
from engines.convert.errors import ConversionError

# Takes one parameter out of the ranks' flat vectors.
_Cut = Callable[[Sequence[Lazy]], Lazy]


class Merged(NamedTuple):
    masters: dict[str, Lazy]
    optimizer: dict[str, Any] | None


def stage0(first: dict[str, Any], remarks: list[str]) -> Merged:
    wrapper = first["optimizer"]
    if wrapper is None or "param_groups" in wrapper:
        return Merged({}, wrapper)
    inner = wrapper["optimizer_state_dict"]
    vectors = wrapper.get("fp32_groups") or [[flat] for flat in wrapper["fp32_groups_flat"]]
    unnamed = _UnnamedMasters(first)
    masters, state, groups = {}, {}, []
    for group, flats in zip(inner["param_groups"], vectors, strict=True):
        names: list[str] = []
        for index, flat in zip(group["params"], flats, strict=True):
            at = 0
            while at < flat.numel:
                name, shape = unnamed.identify(flat, at, names, alone="fp32_groups" in wrapper)
                cut = _stretch(shape, at)
                masters[name] = cut([flat])
                if index in inner["state"]:
                    state[name] = _cut_state([inner["state"][index]], [flat], cut)
                names.append(name)
                at += math.prod(shape)
        groups.append({**group, "params": names})
    if unnamed.guessed:
        remarks.append(
            "Stage 0 saves no parameter names, so masters were matched to weights by value. Where weights "
            f"are equal, as {unnamed.guessed[0]} is to another, the model's order was assumed."
        )
    return Merged(masters, {"state": state, "param_groups": groups})


class _UnnamedMasters:
    """Finds the weight that a master belongs to: the one that it rounds to."""

    def __init__(self, first: dict[str, Any]) -> None:
        buffers, names = set(first["buffer_names"]), dict[Lazy, str]()
        for name, weight in first["module"].items():
            if isinstance(weight, Lazy) and weight.numel and name not in buffers:
                names.setdefault(weight, name)
        self._order = {name: position for position, name in enumerate(names.values())}
        self._free = {
            name: (weight, _range(weight, 0, min(weight.numel, 8))) for weight, name in names.items()
        }
        self.guessed: list[str] = []

    def identify(self, flat: Lazy, at: int, before: list[str], alone: bool) -> tuple[str, tuple[int, ...]]:
        start = _range(flat, at, min(flat.numel - at, 8))
        matches = [
            name
            for name, (weight, head) in self._free.items()
            if (weight.shape == flat.shape if alone else weight.numel <= flat.numel - at)
            and torch.equal(head, start[: len(head)].to(weight.dtype))
            and torch.equal(weight.compute().view(-1), _range(flat, at, weight.numel).to(weight.dtype))
        ]
        if not matches:
            raise ConversionError(
                "This stage 0 checkpoint has an fp32 master that matches none of its weights, and no names "
                "to go by. To import the half-precision weights alone, give its mp_rank_00_model_states.pt "
                "as the source, with weights_only (--weights-only)."
            )
        last = self._order[before[-1]] if before else -1
        name = next((name for name in matches if self._order[name] > last), matches[0])
        if len(matches) > 1:
            self.guessed.append(name)
        return name, self._free.pop(name)[0].shape


def _range(tensor: Lazy, start: int, count: int) -> torch.Tensor:
    return joined((count,), [Run(tensor, start, count)]).compute()


def stage1_or_2(first: dict[str, Any], ranks: list[Any], with_state: bool, remarks: list[str]) -> Merged:
    inner = [_inner_optimizer(rank) for rank in ranks]
    if with_state and isinstance(ranks[0]["base_optimizer_state"], list):
        remarks.append("It is an elastic checkpoint, which has no learning rates or other group settings.")
    # Round-robin gradients shuffle each group. An unwrapped optimizer matches its state by order.
    shuffled = "'round_robin_gradients': True" in str(first.get("ds_config"))
    order = {name: position for position, name in enumerate(first["module"])}
    masters, state, groups = {}, {}, []
    for index, (group, shapes) in enumerate(
        zip(inner[0]["param_groups"], first["param_shapes"], strict=True)
    ):
        flats = [rank["single_partition_of_fp32_groups"][index] for rank in ranks]
        gaps = (ranks[0].get("param_alignment_paddings") or [[0] * len(shapes)] * (index + 1))[index]
        states = [each["state"].get(group["params"][0]) for each in inner]
        at = 0
        for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
            cut = _stretch(shape, at)
            masters[name] = cut(flats)
            if with_state and states[0]:
                state[name] = _cut_state(states, flats, cut)
            at += math.prod(shape) + gap
        # A vector is padded to a multiple of twice the world size, and no further.
        if sum(flat.numel for flat in flats) >= at + 2 * len(ranks):
            raise ValueError(f"the partitions of group {index} are longer than its parameters")
        names = sorted(shapes, key=lambda name: order.get(name, 0)) if shuffled else list(shapes)
        groups.append({**group, "params": names})
    return Merged(masters, {"state": state, "param_groups": groups})


def stage3(first: dict[str, Any], ranks: list[Any], with_state: bool, remarks: list[str]) -> Merged:
    inner = [_inner_optimizer(rank) for rank in ranks]
    sub_groups = first["param_shapes"]
    masters, state = {}, {}
    for index, shapes in enumerate(sub_groups):
        flats = [rank["fp32_flat_groups"][index] for rank in ranks]
        states = [each["state"].get(index) for each in inner]
        at = 0
        for name, shape in shapes.items():

            def cut(parts: Sequence[Lazy], shape: Sequence[int] = shape, at: int = at) -> Lazy:
                return interleaved(shape, parts, at)

            masters[name] = cut(flats)
            if with_state and states[0]:
                state[name] = _cut_state(states, flats, cut)
            at += -(-math.prod(shape) // len(ranks))
        if any(flat.numel != at for flat in flats):
            raise ValueError(f"the partitions of sub-group {index} do not fit its parameters")
    groups = [
        {**group, "params": [name for index in group["params"] for name in sub_groups[index]]}
        for group in inner[0]["param_groups"]
    ]
    return Merged(masters, {"state": state, "param_groups": groups})


def interleaved(shape: Sequence[int], flats: Sequence[Lazy], at: int) -> Lazy:
    """A stage 3 parameter, whose equal parts start at `at` on every rank."""
    numel = math.prod(shape)
    share = -(-numel // len(flats))
    return joined(
        shape, [Run(flat, at, max(min(share, numel - r * share), 0)) for r, flat in enumerate(flats)]
    )


def _stretch(shape: Sequence[int], at: int) -> _Cut:
    def cut(flats: Sequence[Lazy]) -> Lazy:
        parts, start, stop = [], at, at + math.prod(shape)
        for flat in flats:
            parts.append(Run(flat, max(start, 0), max(min(stop, flat.numel) - max(start, 0), 0)))
            start, stop = start - flat.numel, stop - flat.numel
        return joined(shape, parts)

    return cut


def _cut_state(states: list[Any], masters: list[Lazy], cut: _Cut) -> dict[str, Any]:
    """One parameter's share of what has an element for each of the masters', and a copy of the rest."""
    result = {}
    for key, value in states[0].items():
        if not isinstance(value, Lazy):
            result[key] = value
        elif value.shape == () and (key == "step" or masters[0].shape != ()):
            result[key] = Lazy((), value.dtype, value.compute)
        # Masters are saved without the padding at their tail, and moments with it.
        elif value.dtype.is_floating_point and value.numel >= masters[0].numel:
            result[key] = cut([state[key] for state in states])
        else:
            raise ConversionError(
                f"The optimizer's state {key!r} is quantized or has no element for each weight, so it cannot "
                "be cut into parameters. Import the weights alone with weights_only (--weights-only)."
            )
    return result


def _inner_optimizer(saved: dict[str, Any]) -> Any:
    inner = (
        saved["base_optimizer_state"] if "base_optimizer_state" in saved else saved["optimizer_state_dict"]
    )
    if not isinstance(inner, list):
        return inner
    shared = {"step": saved["base_optimizer_state_step"]} if "base_optimizer_state_step" in saved else {}
    return {
        "state": dict(enumerate(inner)),
        "param_groups": [{**shared, "params": [i]} for i in range(len(inner))],
    }


def step_counts(saved: dict[str, Any]) -> list[float]:
    """Equal on all ranks of one save, and so a way to tell files that were mixed up."""
    steps = [state.get("step", 0) for state in _inner_optimizer(saved)["state"].values()]
    return [float(step.compute() if isinstance(step, Lazy) else step) for step in steps]
