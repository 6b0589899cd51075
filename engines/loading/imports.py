"""Loading a checkpoint that was imported: the source's own key names, and which gaps are the source's.

An import notes, under the model, where the source kept each entry and whether it lacked weights.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from engines.errors import printable
from engines.state.optimizer_matching import is_optimizer_state
from engines.state.paths import child_name
from engines.state.restore import LoadPlan
from engines.state.stored import Stored
from engines.state.values import loads_itself
from engines.trees import walk


class Import:
    def __init__(self, notes: Mapping[str, Any], saved: dict[Any, Any], state: Mapping[Any, Any]) -> None:
        """`notes` are the model's, and `saved` has all of the checkpoint's entries."""
        self._state, self._saved = state, saved
        # An import of the first release does not say.
        self._lacks_weights = notes.get("lacks_weights", True)
        places = notes.get("source_keys")
        self._places: dict[Any, list[Any]] = {
            key: path
            for key, path in (places.items() if isinstance(places, dict) else ())
            if key in saved
            and isinstance(path, list)
            and path
            and all(type(part) in (str, int) for part in path)
        }
        source = self._as_in_source()
        self.source_keys = [key for key in source if key not in saved]
        named = {
            key for key in self.source_keys if key in state and not _is_displaced(key, state[key], saved)
        }
        self.entries = saved | {key: source[key] for key in named}
        """Under the keys that the live state uses."""
        self._unclaimed = [
            key for key in saved if key not in state and self._places.get(key, [None])[0] not in named
        ]

    def _as_in_source(self) -> dict[Any, Any]:
        tree: dict[Any, Any] = {}
        for key, (*parents, last) in self._places.items():
            value = self._saved[key]
            if type(last) is int and parents:  # A position in a list, which is made at its first item.
                if last:
                    continue
                items = {path[-1]: item for item, path in self._places.items() if path[:-1] == parents}
                value, last = [self._saved.get(items.get(at)) for at in range(len(items))], parents.pop()
            node = tree
            for parent in parents:
                if not isinstance(node := node.setdefault(parent, {}), dict):
                    break
            else:
                node[last] = value
        return tree

    def lacks(self, key: Any) -> bool:
        """Whether the live entry, which the checkpoint does not have, may be left as it is."""
        unclaimed = [self._saved[other] for other in self._unclaimed]
        for _, live in walk(self._state[key], _is_plain):
            if isinstance(live, nn.Module):
                has_weights = next(live.parameters(), None) is not None
                found = has_weights and ("model" not in self._saved or any(map(_may_be_weights, unclaimed)))
            elif isinstance(live, Optimizer):
                found = any(map(is_optimizer_state, unclaimed))
            elif isinstance(live, LRScheduler):
                found = any(isinstance(entry, dict) and "last_epoch" in entry for entry in unclaimed)
            elif loads_itself(live) and not _is_ours(live):
                # It may hold the model or the optimizer, or be an entry under another name.
                own = live.state_dict() if hasattr(live, "state_dict") else None
                found = "model" in self._unclaimed or any(_is_like(own, entry) for entry in unclaimed)
            else:
                found = False
            if found:
                return False
        return True

    def excuses(self, name: str) -> bool:
        """Whether a key that is missing within an entry may be. A weight may only if the import said so."""
        for prefix in self._model_names():
            if name.startswith(f"{prefix}/"):
                lacking = self._lacks_weights
                if isinstance(lacking, list):
                    return name in {child_name(prefix, key) for key in lacking}
                return bool(lacking)
        return "/" in name

    def wants_weights(self, optional: Collection[Any]) -> bool:
        keys = {"model", self._places.get("model", ["model"])[0]} & self._state.keys() - set(optional)
        return any(loads_itself(live) for key in keys for _, live in walk(self._state[key], _is_plain))

    def reads_weights(self, plan: LoadPlan) -> bool:
        weights = {leaf.name for _, leaf in walk(self._saved.get("model")) if isinstance(leaf, Stored)}
        return not weights or any(stored.name in weights for stored, _ in plan.reads)

    def no_weights(self, missing: list[str]) -> str:
        """Why nothing is loaded, if `reads_weights` is false on every rank."""
        some = printable(", ".join(map(str, list(self._saved["model"])[:5])))
        own = f", and the live model has {', '.join(missing[:5])}" if missing else ""
        return f"None of its weights fits the live model. It has such keys as {some}{own}."

    def _model_names(self) -> list[str]:
        name = ""
        for part in self._places.get("model", ["model"]):
            name = child_name(name, part if type(part) is str else str(part))
        return ["model", name]


def _is_plain(node: Any) -> bool:
    return isinstance(node, dict | list | tuple) and not loads_itself(node)


def _may_be_weights(entry: Any) -> bool:
    holds_tensors = any(isinstance(leaf, Stored) and len(leaf.shape) > 0 for _, leaf in walk(entry))
    return holds_tensors and not is_optimizer_state(entry)


def _is_displaced(key: Any, live: Any, saved: Mapping[Any, Any]) -> bool:
    """What a source kept under `rng`, say, is not in the form that `RngState` reads."""
    return f"source_{key}" in saved and (
        _is_ours(live) or isinstance(live, nn.Module | Optimizer | LRScheduler)
    )


def _is_ours(live: Any) -> bool:
    return loads_itself(live) and type(live).__module__.partition(".")[0] in ("engines", "zero_core")


def _is_like(own: Any, entry: Any) -> bool:
    if not isinstance(own, dict) or not isinstance(entry, dict):
        return False
    if is_optimizer_state(entry):
        return any(map(is_optimizer_state, (own, *own.values())))
    return 2 * len(own.keys() & entry.keys()) > len(own)
