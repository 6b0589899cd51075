"""Fills in the parts of torch._C that a CUDA build has, so that torch.cuda's own Python runs unchanged."""

import os
import time
from types import SimpleNamespace

import torch
from torch import _C, cuda

from simcuda.library import counts, native

_MOST_DEVICES = 8
_OUT_OF_MEMORY = 2


def _ids(stream):
    return stream.stream_id, stream.device_index, stream.device_type


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **ids):
        if not ids:
            cuda._lazy_init()
            made = torch.Stream(torch.device("cuda", cuda._get_device_index(device, optional=True)))
            ids = dict(zip(("stream_id", "device_index", "device_type"), _ids(made), strict=True))
        return super().__new__(cls, **ids)


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, "cuda")

    def record(self, stream=None):
        super().record(cuda.current_stream() if stream is None else stream)
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end):
        """Kernels run when they are launched, so the host's clock is the device's."""
        return (end._recorded_at - self._recorded_at) * 1000


def _current_device():
    return native.sim_device(-1)


def _set_device(index):
    """Returns the device that was current. A negative index changes nothing."""
    if index >= native.sim_device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    return native.sim_device(index)


def _start():
    if not native.sim_device_count():
        raise RuntimeError("No CUDA GPUs are available")
    torch.ops.aten.empty.memory_format([1], pin_memory=True)  # Starts ATen's side.


def _properties(device=None):
    index = cuda._get_device_index(device, optional=True)
    return SimpleNamespace(
        name="Simulated GPU",
        major=9,
        minor=0,
        total_memory=counts()["capacity"],
        multi_processor_count=132,
        uuid=_names()[index],
    )


def _names():
    return [f"GPU-{name}" for name in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",")]


def _install_devices():
    _C._cuda_getDeviceCount = cuda.device_count = lambda: native.sim_device_count()
    _C._cuda_init = _start
    _C._cuda_getDevice = _current_device
    _C._cuda_setDevice = cuda._exchange_device = cuda._maybe_exchange_device = _set_device
    _C._cuda_hasPrimaryContext = lambda index: native.sim_has_context(index)  # dynamo must hash it.
    cuda.get_device_properties = _properties
    cuda.is_bf16_supported = lambda including_emulation=True: True
    cuda._queued_calls.clear()  # Checks of the real hardware.


def _install_streams():
    _C._cuda_getCurrentStream = lambda index: _ids(_C._accelerator_getStream(index))
    _C._cuda_getCurrentRawStream = lambda index: _C._accelerator_getStream(index).stream_id
    _C._cuda_getDefaultStream = lambda index: (0, index, 1)
    _C._cuda_setStream = lambda **ids: _C._accelerator_setStream(torch.Stream(**ids))
    _C._cuda_synchronize = lambda: _C._accelerator_synchronizeDevice(_current_device())
    _C._cuda_sleep = lambda cycles: None
    cuda.Stream = cuda.streams.Stream = Stream
    cuda.Event = cuda.streams.Event = Event
    cuda.is_current_stream_capturing = cuda.graphs.is_current_stream_capturing = lambda: False


def _new_storage(cls, *args, device=None, **kwargs):
    if device is None or torch.device(device).type != "cuda":
        return _C.StorageBase.__new__(cls, *args, device=device, **kwargs)
    return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()


def _resize(storage, size, original=torch.UntypedStorage.resize_):
    if storage.device.type != "cuda":
        return original(storage, size)
    holder = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    torch.ops.simcuda.resize_storage(holder, size)
    return storage


def _memory_stats(device):
    """All devices of the process count as one, and nothing is cached, so reserved equals allocated."""
    now = counts()
    sizes = {"all": {"current": now["device bytes"], "peak": now["max allocated"]}}
    return {"allocated_bytes": sizes, "reserved_bytes": sizes, "active_bytes": sizes}


def _free_and_total(device):
    now = counts()
    return now["capacity"] - now["device bytes"], now["capacity"]


def _register(address, size, flags):
    return _OUT_OF_MEMORY if os.environ.get("SIMCUDA_NO_PINNING") else native.sim_register(address, size)


def _install_memory():
    _C._cuda_emptyCache = _C._host_emptyCache = _C._cuda_clearCublasWorkspaces = lambda: None
    _C._cuda_memoryStats = _memory_stats
    _C._cuda_resetPeakMemoryStats = lambda device: native.sim_reset_max_allocated()
    cuda._cudart = SimpleNamespace(
        cudaHostRegister=_register, cudaHostUnregister=native.sim_unregister, cudaMemGetInfo=_free_and_total
    )
    torch.UntypedStorage.__new__ = _new_storage
    torch.UntypedStorage.resize_ = _resize


def _install_generators():
    cuda._initialized = True  # Only so that making the generators does not count as starting the device.
    devices = [torch.device("cuda", index) for index in range(_MOST_DEVICES)]
    cuda.default_generators = tuple(torch.Generator(device) for device in devices)
    cuda._initialized = False


def install():
    _install_devices()
    _install_streams()
    _install_memory()
    _install_generators()
