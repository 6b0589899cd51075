"""Ranks of one machine that play a node each, for engines that keep replicas on other nodes."""

from __future__ import annotations

import os
import shutil
from typing import Any

from engines.bench.harness.settings import Settings
from engines.registry import load_engine


def keeps_replicas(name: str) -> bool:
    return "replicas" in load_engine(name, key="--engines").Options.model_fields


def writer_on(node: int, settings: Settings, name: str, label: str) -> dict[str, Any]:
    """The `writer` of that node. Its `{ram}` and `{disk}` are its own, as is `local_path` if there is one."""
    fields, own = load_engine(name, key="--engines").Options.model_fields, f"{label}-node{node}"
    defaults = {"replicas": 1, "local_path": _folders(settings, own)[0]}
    offered = {key: value for key, value in defaults.items() if key in fields}
    return {"type": name, **offered, **settings.options_of(name, own)}


def wipe(node: int, settings: Settings, label: str) -> None:
    for folder in _folders(settings, f"{label}-node{node}"):
        shutil.rmtree(folder, ignore_errors=True)


def _folders(settings: Settings, label: str) -> list[str]:
    return [os.path.join(parent, f"{label}.tier") for parent in (settings.ram, settings.disk)]
