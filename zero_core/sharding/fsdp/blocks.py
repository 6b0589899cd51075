"""Stage 3: which modules are gathered as one."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from zero_core.errors import ZeroError, ZeroWarning
from zero_core.torch_private import child_table

_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.Sequential


def find_units(model: nn.Module, wrap: Sequence[str] | None) -> tuple[list[nn.Module], list[nn.Module]]:
    """The blocks, children before parents, and the roots, which take the parameters outside every block."""
    roots = list(dict.fromkeys(_callable_parts(model)))
    blocks = [block for root in roots for block in _repeated(root)] if wrap is None else _named(model, wrap)
    candidates = [block for block in dict.fromkeys(blocks) if block not in roots]
    owners: dict[nn.Parameter, set[nn.Module]] = {}
    for module in model.modules():
        for param in module.parameters(recurse=False):
            owners.setdefault(param, set()).add(module)
    parents: dict[nn.Module, set[nn.Module]] = {}
    for module in model.modules():
        for child in module.children():
            parents.setdefault(child, set()).add(module)

    def self_contained(unit: nn.Module) -> bool:
        inside = set(unit.modules())
        return all(owners[p] <= inside for p in unit.parameters()) and all(
            parents[module] <= inside for module in inside - {unit} if _has_parameters(module)
        )

    names = {module: name for name, module in model.named_modules()}
    kept = set(filter(self_contained, candidates))
    if wrap is not None and (tied := [names[block] for block in candidates if block not in kept]):
        warnings.warn(
            f"zero.wrap names {', '.join(tied)}, whose weights are shared with other modules. "
            "They are gathered with the module around them instead.",
            ZeroWarning,
            stacklevel=5,
        )
    if len(roots) > 1 and (tied := [names[root] for root in roots if not self_contained(root)]):
        raise ZeroError(
            f"{' and '.join(tied)} share weights, and the model around them has no forward in which stage 3 "
            "could gather those. Give it a forward that calls them, or use stage 2."
        )
    return [module for module in reversed(list(model.modules())) if module in kept], roots


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    """`module`, or if it is only a holder, such as a ModuleList, the modules in it that can be called."""
    if not _has_parameters(module) or isinstance(module, nn.ParameterList | nn.ParameterDict):
        return
    if type(module).forward is not nn.Module.forward or "forward" in vars(module):
        yield module
    else:
        for child in module.children():
            yield from _callable_parts(child)


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that have a sibling of their own class."""
    parts = [(part, part is not child) for child in module.children() for part in _callable_parts(child)]
    # Two bare layers side by side, such as embeddings of tokens and of positions, are no blocks.
    eligible = [part for part, held in parts if held or isinstance(module, _CONTAINERS) or child_table(part)]
    counts = Counter(map(type, eligible))
    for part, _ in parts:
        if part in eligible and counts[type(part)] > 1 and not _holds_a_stack(part):
            yield part
        else:
            yield from list(_repeated(part)) or (
                [part] if part in eligible and counts[type(part)] > 1 else []
            )


def _holds_a_stack(module: nn.Module) -> bool:
    """Whether `module` is an encoder, say, beside a decoder of its class: mostly a list of blocks itself."""
    stacked = sum(
        p.numel()
        for child in module.children()
        if isinstance(child, nn.ModuleList) and len({type(item) for item in child}) == 1 and len(child) > 1
        for p in child.parameters()
    )
    return stacked > sum(p.numel() for p in module.parameters()) / 2


def _named(model: nn.Module, wrap: Sequence[str]) -> list[nn.Module]:
    blocks = []
    for pattern in wrap:
        found = [
            part
            for name, module in model.named_modules()
            if type(module).__name__ == pattern or matches(name, pattern)
            for part in _callable_parts(module)
        ]
        if not found:
            classes = sorted({type(m).__name__ for m in model.modules() if _has_parameters(m)})
            raise ZeroError(
                f"zero.wrap has {pattern!r}, which matches no module with parameters. Give a module name, in "
                f"which * stands for one level, or one of the classes {', '.join(classes)}."
            )
        blocks += found
    return blocks


def matches(name: str, pattern: str) -> bool:
    # By the end of the name, so that a pattern still holds once PEFT or torch.compile has wrapped the model.
    levels, wanted = name.split("."), pattern.split(".")
    return bool(name) and len(levels) >= len(wanted) and all(map(fnmatchcase, levels[-len(wanted) :], wanted))
