"""Reads a DeepSpeed config block by block, so that every key is translated, reported or refused."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import create_model

from engines.config.deepspeed_auto import KEYWORDS, is_auto
from engines.config.deepspeed_keys import CHANGE_RESULTS, NO_EFFECT
from engines.config.fields import Section
from engines.config.problems import nearest, shown, suggestion, validate
from engines.errors import ConfigError, printable

_MOST_KEYS = 500


@dataclass
class Findings:
    keywords: Mapping[str, Any]
    """The caller's keywords of both sections, which settle what the file leaves open."""
    errors: list[str] = field(default_factory=list)
    needed: dict[str, Any] = field(default_factory=dict)
    """The keywords that would settle errors, each with the value to suggest."""
    idle: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Block:
    def __init__(self, values: Any, path: str, findings: Findings) -> None:
        self._path, self._findings = path, findings
        if values is not None and not isinstance(values, Mapping):
            findings.errors.append(f"{path} is {shown(values)}, but it must be a mapping of keys to values.")
        self.values: Mapping[Any, Any] = values if isinstance(values, Mapping) else {}
        self._handled: set[str] = set()

    def name(self, key: object) -> str:
        return printable(f"{self._path}.{key}" if self._path else key)

    def raw(self, key: str) -> Any:
        self._handled.add(key)
        return self.values.get(key)

    def block(self, key: str) -> Block:
        return Block(self.raw(key), self.name(key), self._findings)

    def take(self, key: str, kind: Any, *, keyword: str | None = None, tuning: bool = False) -> Any:
        """The value, or `None` if it is absent or wrong, or if `keyword` was given in its place.

        Hugging Face's Trainer fills in "auto". For a key that is mere `tuning`, our default will do.
        """
        value = self.raw(key)
        if value is None or keyword in self._findings.keywords:
            return None
        if is_auto(value):
            if tuning:
                self.idle(key)
            else:
                self._fail(key, 'is "auto", which is left for a Trainer to fill in. Write the value', keyword)
            return None
        fields: dict[str, Any] = {key: (kind, ...)}
        model = create_model("Value", __base__=Section, **fields)
        try:
            return getattr(validate(model, {key: value}, self._path, lambda key: None), key)
        except ConfigError as error:
            self._findings.errors.append(str(error))
            return None

    def idle(self, *keys: str) -> None:
        self._handled.update(keys)
        self._findings.idle += [self.name(key) for key in keys if key in self.values]

    def refuse(self, key: str, reason: str, keyword: str | None = None) -> None:
        if keyword in self._findings.keywords:
            self.idle(key)
            return
        self._handled.add(key)
        self._fail(key, f"{reason}. Remove it", keyword)

    def _fail(self, key: str, problem: str, keyword: str | None) -> None:
        advice = f", or pass the keyword {keyword}" if keyword else ""
        self._findings.errors.append(f"{self.name(key)} {problem}{advice}.")
        if keyword:
            self._findings.needed.setdefault(keyword, KEYWORDS[keyword])

    def close(self, *, strict: bool = True) -> None:
        """Account for the keys that were not taken. Unless `strict`, only a near miss is an error."""
        harmless, changing = NO_EFFECT.get(self._path, ()), CHANGE_RESULTS.get(self._path, {})
        known = sorted({*self._handled, *harmless, *changing})
        if len(self.values) > _MOST_KEYS:
            self._findings.errors.append(
                f"{self._path or 'The file'} has more than the limit of {_MOST_KEYS} keys."
            )
            return
        for key in [key for key in self.values if key not in self._handled]:
            if key in changing:
                if _switched_on(self.values[key]):
                    self.refuse(key, "would change results, and has no counterpart here", changing[key])
            elif key not in harmless and (strict or nearest(key, known, cutoff=0.83, prefixes=False)):
                problem = f"{self.name(key)} is not a key of DeepSpeed's that is known here."
                self._findings.errors.append(problem + suggestion(key, known))
            else:
                self.idle(key)


def _switched_on(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return value not in (None, False, "false")
    if "enabled" in value:
        return _switched_on(value["enabled"])
    inner = [item for item in value.values() if isinstance(item, Mapping)]
    # Compression has a switch for each of its techniques, beside groups that have none.
    switches = [item for item in inner if "enabled" in item] or inner
    return any(map(_switched_on, switches)) if inner else bool(value)
