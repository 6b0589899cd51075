"""The names of a checkpoint's folder and files. Each file of a save starts with that save's id."""

from __future__ import annotations

import re

MANIFEST = "manifest.json"
SAVE_ID = r"[0-9]{6,18}-[0-9a-f]{8}"
EXTENSION = r"[a-z0-9]{1,16}"
DATA_FILE = rf"{SAVE_ID}-rank[0-9]{{5,7}}(?:-[0-9]{{1,6}})?\.{EXTENSION}"
FRAMES = "frames"
"""The extension of a compressed data file."""
COMPRESSOR = r"[a-z0-9_.-]{1,64}"

_STEP_FOLDER = re.compile(r"step-([0-9]{8,19})(?:\.again-[0-9]{1,18})?")
_MARKER = r"pending|failed|(?:beat|receipt|left)-[0-9]{1,7}"
_OURS = re.compile(
    rf"(?P<id>{SAVE_ID})(?:-rank[0-9-]{{5,14}}\.[a-z0-9]{{1,16}}|\.damaged|\.(?P<marker>{_MARKER}))"
)


def step_folder(step: int, again: int | None = None) -> str:
    """`again` sets a repeated step apart, on node-local disks, where no one rename can replace it."""
    return f"step-{step:08d}" + ("" if again is None else f".again-{again}")


def folder_step(name: str) -> int | None:
    match = _STEP_FOLDER.fullmatch(name)
    return int(match[1]) if match else None


def save_id(sequence: int, job: str) -> str:
    return f"{sequence:06d}-{job}"


def sequence_of(save: str) -> int:
    return int(save.partition("-")[0])


def job_of(save: str) -> str:
    return save.partition("-")[2]


def data_file(save: str, rank: int, slot: int, extension: str) -> str:
    return f"{save}-rank{rank:05d}{f'-{slot}' if slot else ''}.{extension}"


def slot_of(data_file: str) -> int:
    return int(data_file.partition("-rank")[2].partition(".")[0].partition("-")[2] or 0)


def extension_of(data_file: str) -> str:
    return data_file.rpartition(".")[2]


def with_extension(data_file: str, extension: str) -> str:
    return f"{data_file.rpartition('.')[0]}.{extension}"


def table_file(save: str, rank: int) -> str:
    return data_file(save, rank, 0, "json")


def marker(save: str, kind: str, rank: int | None = None) -> str:
    return f"{save}.{kind}" if rank is None else f"{save}.{kind}-{rank}"


def is_our_temporary(name: str) -> bool:
    """For the name of a temporary. Version 0.1 did not put a save's id before that of the manifest."""
    return re.match(rf"{SAVE_ID}[.-]|{re.escape(MANIFEST)}\.", name) is not None


def parse(name: str) -> tuple[str, bool] | None:
    """For a file of ours: its save's id, and whether it marks that save as unfinished."""
    match = _OURS.fullmatch(name)
    return (match["id"], match["marker"] is not None) if match else None
