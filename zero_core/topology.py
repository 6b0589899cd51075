"""The process group, and the one mesh that says which ranks share what."""

from __future__ import annotations

import math
import os
import socket
import weakref
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from zero_core import torch_private
from zero_core.errors import ZeroError
from zero_core.rendezvous import fresh_store

# Tensor-parallel ranks talk the most, so they are neighbours.
_AXES = ("pp", "replicate", "shard", "tp")


class _Gpu(NamedTuple):
    machine: str
    name: str


class Topology:
    """Ranks along `shard` split a model's state between them. Ranks along `replicate` hold the same part.

    Together the two axes are the *data* ranks, which see different batches and average their gradients.
    Ranks along `pp` and `tp` see the same batch, and hold different parts of one replica of the model.
    """

    def __init__(self, replicas: int, tp_size: int = 1, pp_size: int = 1) -> None:
        world = dist.get_world_size()
        _check_sizes(world, extra_dp_size=replicas, tp_size=tp_size, pp_size=pp_size)
        shards = world // (replicas * tp_size * pp_size)
        self.rank: int = dist.get_rank()
        self.device = _device()
        self.mesh = init_device_mesh(
            self.device.type,
            (pp_size, replicas, shards, tp_size),
            mesh_dim_names=_AXES,
            backend_override=_mesh_backends(self.device),  # type: ignore[arg-type]
        )
        self.replica_group, self.shard_group = self.mesh.get_group("replicate"), self.mesh.get_group("shard")
        self.replica_size, self.replica_rank = replicas, self.replica_group.rank()
        self.shard_size, self.shard_rank = shards, self.shard_group.rank()
        self.tp_group, self.pp_group = self.mesh.get_group("tp"), self.mesh.get_group("pp")
        self.tp_size, self.tp_rank = tp_size, self.tp_group.rank()
        self.pp_size, self.pp_rank = pp_size, self.pp_group.rank()
        self.model_groups = [group for group in (self.tp_group, self.pp_group) if group.size() > 1]
        """A reduction over each of these in turn covers one replica. Empty if a rank has all the model."""
        # New groups get PyTorch's default timeout, whatever the user gave to init_process_group.
        self._timeout = timeout = torch_private.default_timeout(self.device)
        for group in self.mesh.get_all_groups():
            group.set_timeout(timeout)
        # Decisions go over gloo, where reading an answer does not make the host wait for the device.
        self._data_ranks = self.mesh.mesh.permute(0, 3, 1, 2).reshape(pp_size * tp_size, -1).tolist()
        self.host_group = self.new_host_group()
        self.data_group: dist.ProcessGroup = (
            self.host_group
            if self.device.type == "cpu"
            else dist.new_subgroups_by_enumeration(self._data_ranks, timeout)[0]
        )
        self.world_group: dist.ProcessGroup = (
            dist.new_group(backend="gloo", timeout=timeout) if self.model_groups else self.host_group
        )
        pipelines = self.mesh.mesh.reshape(pp_size, -1).T.tolist()
        self.pp_host_group: dist.ProcessGroup = (
            dist.new_subgroups_by_enumeration(pipelines, timeout, "gloo")[0] if pp_size > 1 else self.pp_group
        )
        """For whole states, which NCCL would carry through the memory of one GPU."""
        self.data_size: int = self.data_group.size()
        self.data_rank: int = self.data_group.rank()
        if _backends().get(self.device.type) == "nccl" and world > 1:
            _check_own_gpus(self.device, self.world_group)

    def new_host_group(self) -> dist.ProcessGroup:
        """A gloo group of the data ranks. Every rank of the world calls this."""
        group, _ = dist.new_subgroups_by_enumeration(self._data_ranks, self._timeout, "gloo")
        return cast(dist.ProcessGroup, group)

    def group_for(self, tensor: torch.Tensor) -> dist.ProcessGroup:
        """The group of the data ranks that can carry `tensor`."""
        return self.host_group if tensor.device.type == "cpu" else self.data_group

    def highest(self, values: Sequence[int], dtype: torch.dtype = torch.uint8) -> list[int]:
        """For each position, the highest value that any data rank gives."""
        if self.data_size == 1 or not values:
            return list(values)
        tensor = torch.tensor(values, dtype=dtype, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.host_group)
        return tensor.tolist()


def _mesh_backends(device: torch.device) -> dict[str, str] | None:
    # On the CPU, our collectives are tagged messages, which need no group of their own.
    if device.type == "cpu":
        return None
    # Naming a backend makes a new group even for all ranks, so that collectives which the user runs in
    # backward cannot fall between ours.
    backend = _backends()[device.type]
    # DTensors live on these two axes, and a copy of one on the CPU still communicates over its mesh.
    return dict.fromkeys(_AXES, backend) | dict.fromkeys(("shard", "tp"), f"cpu:gloo,{device.type}:{backend}")


def _check_own_gpus(device: torch.device, world_group: dist.ProcessGroup) -> None:
    """NCCL would refuse at its first collective, as "invalid usage". Collective."""
    # An index says nothing where each rank is shown other GPUs, so it is the last resort.
    properties = torch.cuda.get_device_properties(device)
    names = [str(getattr(properties, key)) for key in ("uuid", "pci_bus_id") if hasattr(properties, key)]
    # NCCL takes ranks with different values of NCCL_HOSTID to be on different machines.
    machine = os.environ.get("NCCL_HOSTID") or socket.gethostname()
    own = _Gpu(machine, " ".join(names) or f"{os.environ.get('CUDA_VISIBLE_DEVICES')} {device}")
    gpus = [own] * world_group.size()
    dist.all_gather_object(gpus, own, world_group)
    first_user: dict[_Gpu, int] = {}
    for rank, gpu in enumerate(gpus):
        if (first := first_user.setdefault(gpu, rank)) != rank:
            there = [each for each in gpus if each.machine == gpu.machine]
            raise ZeroError(
                f"ranks {first} and {rank} are on the same GPU, which NCCL does not allow: {gpu.machine} "
                f"runs {len(there)} ranks on {len(set(there))} of its GPUs. Start no more ranks on a machine "
                "than it has GPUs (torchrun --nproc-per-node=gpu), and give each its own, by LOCAL_RANK or "
                "torch.cuda.set_device()."
            )


def _check_sizes(world: int, **sizes: int) -> None:
    if world % (product := math.prod(sizes.values())):
        given = {f"zero.{key}": size for key, size in sizes.items() if size > 1}
        arithmetic = f"{' x '.join(map(str, given.values()))} = " if len(given) > 1 else ""
        fits = ", ".join(str(n) for n in range(1, world + 1) if world % n == 0)
        raise ZeroError(
            f"{' x '.join(given)} is {arithmetic}{product}, which does not divide the world size of {world}. "
            f"Make it one of {fits}, or launch a multiple of {product} ranks."
        )


class _World:
    """What the open plugins of this process share."""

    def __init__(self, owned: bool) -> None:
        self.group = dist.group.WORLD
        self.owned = owned
        self.topologies: dict[tuple[int, ...], Topology] = {}
        self.users: weakref.WeakSet[object] = weakref.WeakSet()


_world: _World | None = None


def join(user: object, replicas: int, tp_size: int = 1, pp_size: int = 1) -> Topology:
    """Start the process group if nobody has, and return the topology. Collective."""
    global _world
    torch_private.check()
    if not dist.is_initialized():
        _start()
        _world = _World(owned=True)
    elif _world is None or _world.group is not dist.group.WORLD:
        _world = _World(owned=False)
    _world.users.add(user)
    if (sizes := (replicas, tp_size, pp_size)) not in _world.topologies:
        try:
            _world.topologies[sizes] = Topology(*sizes)
        except ZeroError:
            leave(user)
            raise
    return _world.topologies[sizes]


def leave(user: object) -> None:
    """Undo `join`. The last to leave ends a process group that `join` started."""
    global _world
    if _world is None or user not in _world.users:
        return
    _world.users.discard(user)
    if _world.owned and not _world.users:
        if dist.is_initialized() and _world.group is dist.group.WORLD:
            dist.destroy_process_group()
        _world = None


def _start() -> None:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    backend = "gloo" if accelerator is None else dist.get_default_backend_for_device(accelerator)
    if backend != "gloo":
        _choose_device()
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    elif missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise ZeroError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but {', '.join(missing)} is not set. "
            "Launch with torchrun, or call torch.distributed.init_process_group() first."
        )
    elif os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store, rank, world = fresh_store()
        dist.init_process_group(backend, store=store, rank=rank, world_size=world)
    else:
        dist.init_process_group(backend)


def _backends() -> dict[str, str]:
    return dict(entry.split(":") for entry in dist.get_backend_config().split(","))


def _device() -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or _backends().get(accelerator.type, "gloo") == "gloo":
        return torch.device("cpu")
    _choose_device()
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def _choose_device() -> None:
    """Go by LOCAL_RANK, unless the user has chosen. A launcher may show each rank only its own device."""
    if "LOCAL_RANK" in os.environ and torch.accelerator.current_device_index() == 0:
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())
