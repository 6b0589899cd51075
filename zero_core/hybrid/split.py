"""Which pipeline stage has which module. Nothing here changes the model.

A stage begins at a module, its *cut*. A *unit* is a module that one stage has and the others lack. What lies
in no unit, such as a rotary table or a parameter of the model itself, is on every stage.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from zero_core.errors import ZeroError
from zero_core.torch_private import child_table


class Split(NamedTuple):
    cuts: list[str]
    """Where each stage after the first begins."""
    units: dict[str, int]
    holders: dict[str, list[int]]
    """For each name of each parameter, the stages that need it under any name."""


def plan_split(model: nn.Module, pipeline: Any, size: int) -> Split:
    modules = dict(model.named_modules(remove_duplicate=False))
    entries = _even(modules, size) if pipeline is None else _entries(pipeline, size)
    named = [[_find(name, modules) for name in entry] for entry in entries]
    cuts = [names[0] for names in named]
    chosen = {name: stage for stage, names in enumerate(named, 1) for name in names}
    found = dict(_units("", model, chosen))
    if len(chosen) < sum(map(len, named)) or not chosen.keys() <= found.keys():
        raise ZeroError(
            f"pipeline must name separate modules that can be called, none inside another; got {named}."
        )
    if cuts != [name for name in found if name in cuts]:
        raise ZeroError(f"pipeline must name the modules in the order that the model has them; got {cuts}.")
    units, stage = {}, 0
    for name, module in found.items():
        stage += name in cuts
        if name in chosen or module.state_dict():
            units[name] = chosen.get(name, stage)
    params = dict(model.named_parameters(remove_duplicate=False))
    stages: dict[nn.Parameter, set[int]] = {param: set() for param in params.values()}
    for name, param in params.items():
        levels = name.split(".")
        unit = next((u for n in range(len(levels)) if (u := ".".join(levels[:n])) in units), None)
        stages[param].update(range(size) if unit is None else [units[unit]])
    if empty := set(range(size)).difference(*stages.values()):
        raise ZeroError(f"split at {', '.join(cuts)}, stage {min(empty)} has no parameters. Split elsewhere.")
    return Split(cuts, units, {name: sorted(stages[param]) for name, param in params.items()})


def _entries(pipeline: Any, size: int) -> list[list[str]]:
    given = [pipeline] if isinstance(pipeline, str) or not isinstance(pipeline, Sequence) else pipeline
    entries = [list(entry) if isinstance(entry, list | tuple) else [entry] for entry in given]
    if not all(entry and all(isinstance(name, str) for name in entry) for entry in entries):
        raise ZeroError(f'pipeline must be a list of module names, as in ["layers.8"], not {pipeline!r}.')
    if len(entries) != size - 1:
        raise ZeroError(
            f"pipeline names the module at which each stage after the first begins, so zero.pp_size of "
            f"{size} takes {size - 1}, not {len(entries)}."
        )
    return entries


def _even(modules: dict[str, nn.Module], size: int) -> list[list[str]]:
    """Equal numbers of the blocks in the list that has the most parameters."""
    lists = {
        name: [key for key, block in module.named_children() if next(block.parameters(), None) is not None]
        for name, module in modules.items()
        if isinstance(module, nn.ModuleList | nn.Sequential)
    }
    name = max(lists, key=lambda name: sum(p.numel() for p in modules[name].parameters()), default="")
    blocks = lists.get(name, [])
    if len(blocks) < size:
        raise ZeroError(
            f"zero.pp_size is {size}, but the model has no list of that many blocks to split. Name the "
            "module at which each stage after the first begins, with configure(..., pipeline=[...])."
        )
    return [[f"{name}.{blocks[stage * len(blocks) // size]}".lstrip(".")] for stage in range(1, size)]


def _find(wanted: str, modules: dict[str, nn.Module]) -> str:
    # By the end of the name too, so that it still holds once PEFT has wrapped the model.
    found = [wanted] if wanted and wanted in modules else [n for n in modules if n.endswith(f".{wanted}")]
    if len(found) != 1:
        raise ZeroError(
            f"pipeline has {wanted!r}, which matches {' and '.join(found[:2]) or 'no module'}. "
            "Give one name from model.named_modules()."
        )
    return found[0]


def _units(prefix: str, module: nn.Module, chosen: dict[str, int]) -> Iterator[tuple[str, nn.Module]]:
    for key, child in child_table(module).items():
        if child is None:
            continue
        name = prefix + key
        if type(child).forward is nn.Module.forward or any(other.startswith(f"{name}.") for other in chosen):
            yield from _units(f"{name}.", child, chosen)
        else:
            yield name, child
