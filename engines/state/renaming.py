"""The rules of `rename=`, and the record of them that keeps a restarted job from renaming twice.

Names alone cannot tell whether a swap has been made already, nor a rule that has done its work from one that
is mistyped. So the saves that follow a load list its rules in their notes. A rule that the checkpoint lists
is *spent*: it need not match anything, and it moves no name that fits the live model.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from engines.errors import ConfigError, StateMismatch, printable
from engines.state.objects import SCALARS
from engines.state.paths import child_name
from engines.state.wrappers import unwrap

Rename = Mapping[str, str] | Callable[[str], str]
"""Old prefixes with their new ones, or a function from a saved name to the live one."""

_NOTE = "renamed_by"
FUNCTION = "the function"
_SHOWN = 5


class Rules:
    """Each rule is known by its label, such as `"encoder" -> "backbone"`."""

    def __init__(self, rename: Rename) -> None:
        self._function = None if isinstance(rename, Mapping) else rename
        self._prefixes: dict[str, str] = {}
        if not isinstance(rename, Mapping) and not callable(rename):
            raise ConfigError(
                f"rename must be a dict of prefixes or a function, not a {type(rename).__name__}."
            )
        for old, new in rename.items() if isinstance(rename, Mapping) else ():
            if not isinstance(old, str) or not isinstance(new, str):
                raise ConfigError(f"rename must map strings to strings, but it maps {old!r} to {new!r}.")
            if self._prefixes.setdefault(old.strip("."), new.strip(".")) != new.strip("."):
                raise ConfigError(f"rename has two rules for the prefix {old.strip('.')!r}. Keep one.")
        self.labels = [FUNCTION] if self._function is not None else list(map(self._label, self._prefixes))

    def apply(self, name: str) -> tuple[str, str] | None:
        """The label of the rule for `name`, and the new name. The longest prefix of whole parts wins."""
        if self._function is not None:
            return None if (new := _called(self._function, name)) == name else (FUNCTION, new)
        parts = name.split(".")
        for count in range(len(parts), -1, -1):
            if (old := ".".join(parts[:count])) in self._prefixes:
                new = self._prefixes[old]
                return self._label(old), ".".join([new, *parts[count:]] if new else parts[count:])
        return None

    def _label(self, old: str) -> str:
        return f'"{old}" -> "{self._prefixes[old]}"'


def _called(function: Callable[[str], str], name: str) -> str:
    try:
        new = function(name)
    except Exception as error:
        raise ConfigError(
            f"The rename function raised {error!r} for {printable(name)}. It must return the names that it "
            "does not change as they are."
        ) from error
    if not isinstance(new, str):
        raise ConfigError(
            f"The rename function returned {new!r} for {printable(name)}. It must return the names that it "
            "does not change as they are."
        )
    return new


def rules_in(notes: Iterable[Mapping[str, Any]]) -> set[str]:
    """The labels of the rules that a checkpoint's entries list."""
    listed = [note[_NOTE] for note in notes if isinstance(note.get(_NOTE), list)]
    return {label for labels in listed for label in labels if isinstance(label, str)}


class Renaming:
    """The rules at work on one checkpoint. `notes` are those of the entries that are being loaded."""

    def __init__(self, rules: Rules, notes: Iterable[Mapping[str, Any]]) -> None:
        self._rules = rules
        self.spent = rules_in(notes).intersection(rules.labels)
        self.matched: dict[str, tuple[str, str]] = {}
        """The rules that match a saved name, each with one such name and what it becomes."""
        self.used: set[str] = set()
        """Those that lead to a live name."""
        self.examples: list[str] = []
        """A few of the saved names."""
        self.withheld: set[str] = set()
        """Spent rules that would have moved one live name to another."""

    def new_names(
        self, saved: Collection[str], live: Collection[str], where: str, *, is_model: bool
    ) -> dict[str, str]:
        """The live name for each saved one. A name whose place another has taken is left out."""
        by_rule: dict[str, dict[str, str]] = {}
        for name in saved:
            if found := self._rules.apply(name):
                by_rule.setdefault(found[0], {})[name] = found[1]
        if is_model and not self.examples:
            self.examples = list(saved)[:_SHOWN]
        moved = {old: new for pairs in by_rule.values() for old, new in pairs.items()}
        all_have_a_place = all(name in live or moved.get(name) in live for name in saved)
        for label, pairs in by_rule.items():
            self.matched.setdefault(label, next(iter(pairs.items())))
            if label in self.spent:
                self._withhold(label, pairs, moved, saved, live)
            elif any(new in live for new in pairs.values()):
                self.used.add(label)
            # As for a teacher that has kept the old names. A pipeline stage lacks the other stages' names.
            elif all_have_a_place or not is_model:
                for old in pairs:
                    del moved[old]
        sources: dict[str, str] = {}
        for old, new in moved.items():
            if (first := sources.setdefault(new, old)) != old:
                raise StateMismatch(
                    f"rename gives both {printable(first)} and {printable(old)} of {printable(where)} the "
                    f"name {printable(new)}. Nothing was changed."
                )
        return {name: moved.get(name, name) for name in saved if name in moved or name not in sources}

    def _withhold(
        self,
        label: str,
        pairs: Mapping[str, str],
        moved: dict[str, str],
        saved: Collection[str],
        live: Collection[str],
    ) -> None:
        for old, new in pairs.items():
            if old in live or new in saved or new not in live:
                del moved[old]
            if old != new and old in live and new in saved:
                self.withheld.add(label)


_rules_of: Any = WeakIdKeyDictionary()
"""By module, so that the record also reaches saves that another checkpointer makes."""


class RenameRecord:
    """The rules that a checkpointer's saves list."""

    def __init__(self) -> None:
        self._by_key: dict[Any, list[str]] = {}

    def loaded(self, state: Mapping[Any, Any], rules: Rules | None) -> None:
        """Also after a resume that has found nothing: the saves to come have the new names all the same."""
        if rules is None:
            return
        for key, value in state.items():
            if isinstance(value, nn.Module):
                _rules_of[unwrap(value)] = rules.labels
            elif type(value) not in SCALARS and not isinstance(value, torch.Tensor):
                self._by_key[key] = rules.labels

    def added_to(self, notes: Mapping[str, Mapping[str, Any]], state: Any) -> Mapping[str, Mapping[str, Any]]:
        if not (_rules_of or self._by_key) or not isinstance(state, Mapping):
            return notes
        noted = dict(notes)
        for key, value in state.items():
            labels = _rules_of.get(unwrap(value)) if isinstance(value, nn.Module) else self._by_key.get(key)
            if labels:
                name = child_name("", key)
                noted[name] = {**notes.get(name, {}), _NOTE: labels}
        return noted
