"""Where a Hugging Face model lies on this machine. Nothing is downloaded."""

from __future__ import annotations

import importlib
from pathlib import Path


def local_folder(name: str, telling_file: str) -> Path | None:
    """The folder of that name, or else the cached copy of the Hub's model, if that has `telling_file`."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    try:
        cached = importlib.import_module("huggingface_hub").try_to_load_from_cache(name, telling_file)
    except (ImportError, ValueError):
        return None
    return Path(cached).parent if isinstance(cached, str) else None
