"""The default numbers of threads and sizes of blocks, from the cores, the ranks and the storage at hand.

One rank on two cores with a local disk is the case that was measured. The rest follows from two rules.
Threads get no more than the rank's share of the cores, and more of them wait for a network than for a disk.
"""

from __future__ import annotations

import os
import re
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeVar

if TYPE_CHECKING:
    from pydantic import BaseModel

Options = TypeVar("Options", bound="BaseModel")
StorageKind = Literal["local", "network", "object"]

_NETWORK_FILESYSTEMS = re.compile(
    r"nfs4?|cifs|smb3|lustre|gpfs|beegfs|ceph|wekafs|panfs|fuse\.(?!.*overlay).+"
)
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE")
_MIB = 1 << 20


class Machine(NamedTuple):
    cores: int
    """Those that the machine's ranks may run on."""
    ranks: int = 1


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """Each field is the default of the option or the config key of that name."""

    copy_threads: int
    io_threads: int
    io_buffer_size: int
    read_threads: int
    read_block_size: int


def choose(machine: Machine, storage: StorageKind) -> Tuning:
    """The settings for one of the machine's ranks."""
    cores = max(machine.cores // machine.ranks, 1)
    # Half of a thread's time is hashing and half is waiting. The ranks share one disk, or one network link.
    least, most, for_machine = {"local": (2, 8, 32), "network": (4, 16, 64), "object": (4, 16, 64)}[storage]
    threads = max(min(2 * cores, most, for_machine // machine.ranks), least)
    # A request to an object store mostly waits, and one connection is slow however many cores there are.
    # At a disk, half of the threads read while the others verify and copy.
    readers = {"local": 2 * threads, "network": threads, "object": max(min(16, 128 // machine.ranks), 4)}
    return Tuning(
        copy_threads=min(cores, 8),
        io_threads=threads,
        # Each request to a network costs a round trip, so larger ones pay. An upload has parts of its own.
        io_buffer_size=(16 if storage == "network" else 8) * _MIB,
        read_threads=readers[storage],
        read_block_size=(2 if storage == "local" else 8) * _MIB,
    )


def tuned(options: Options, directory: str | None) -> Options:
    """An engine's options, with this machine's value for each field of `Tuning` that the user has not set."""
    chosen = asdict(choose(this_machine(), storage_kind(directory)))
    unset = type(options).model_fields.keys() - options.model_fields_set
    return options.model_copy(update={key: value for key, value in chosen.items() if key in unset})


def this_machine() -> Machine:
    """From the process's affinity, and the count of ranks on this machine that the launcher gives."""
    counts = (re.match(r"[1-9]\d*", os.environ.get(name, "")) for name in _LOCAL_RANKS)
    ranks, all_cores = next((int(count[0]) for count in counts if count), 1), os.cpu_count() or 1
    own = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else all_cores
    # Only Slurm and MPI bind each rank to cores of its own. torchrun's ranks inherit one set, and share it.
    bound = "LOCAL_WORLD_SIZE" not in os.environ and own * ranks <= all_cores
    return Machine(own * ranks if bound else own, ranks)


def storage_kind(path: str | None) -> StorageKind:
    """Of a path or a URL, which need not exist. Where there is no table of mounts, a path counts as local."""
    if path is None:
        return "local"
    if "://" in path and not path.startswith("file://"):
        return "object"
    try:
        with open("/proc/self/mounts", errors="surrogateescape") as mounts:
            kind = filesystem_of(
                os.path.realpath(os.path.expanduser(path.removeprefix("file://"))), mounts.read()
            )
    except OSError:
        return "local"
    return "network" if _NETWORK_FILESYSTEMS.fullmatch(kind) else "local"


def filesystem_of(path: str, mounts: str) -> str:
    """The type of the filesystem that holds an absolute path, given the text of /proc/self/mounts."""
    kind, longest = "", -1
    for _, escaped, mounted, *_ in (line.split(" ") for line in mounts.split("\n") if line):
        point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped).rstrip("/") + "/"
        if f"{path}/".startswith(point) and len(point) >= longest:
            kind, longest = mounted, len(point)
    return kind
