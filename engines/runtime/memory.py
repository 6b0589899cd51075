"""Host memory that suits direct I/O, and copies that release the GIL."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import sys
import tempfile
import weakref

HUGE_PAGE = 2 << 20
_MADV_POPULATE_WRITE, _MADV_COLLAPSE = 23, 25
_MFD_CLOEXEC = 1
_SMALL_COPY = 32 << 10

_COPY_ARGUMENTS = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
_copy_with_gil = ctypes.PYFUNCTYPE(None, *_COPY_ARGUMENTS)(("memmove", ctypes.CDLL(None)))
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)
_unforked: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def copy_bytes(target: int, source: int, count: int) -> None:
    # Giving the GIL up and winning it back costs far more than a small copy.
    if count < _SMALL_COPY:
        _copy_with_gil(target, source, count)
    else:
        ctypes.memmove(target, source, count)


def address_of(buffer: memoryview) -> int:
    """The address of a writable, non-empty buffer."""
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def allocate(size: int) -> memoryview:
    """Private, page-aligned memory, in huge pages where the system has them: they double direct I/O."""
    spare = HUGE_PAGE if size >= HUGE_PAGE else 0
    memory = mmap.mmap(-1, max(size, 1) + spare, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    view = memoryview(memory)
    _advise(memory)
    skip = -address_of(view) % HUGE_PAGE if spare else 0
    return view[skip : skip + size]


def create_shared(size: int) -> int:
    """A descriptor of `size` bytes that another process can map.

    The memory has no name, so it goes when its holders do, and on Linux it is not part of /dev/shm.
    It is reserved here, so that a shortage is an `OSError` now and not a bus error later.
    """
    if sys.platform == "linux":
        descriptor = _create_memory_file(b"zero-ckpt-arena")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    try:
        os.ftruncate(descriptor, size)
        if sys.platform == "linux":
            _gather_huge_pages(descriptor, size)
            os.posix_fallocate(descriptor, 0, size)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def map_shared(descriptor: int, size: int) -> memoryview:
    """Map the shared memory behind `descriptor`, in huge pages where the system allows."""
    memory = mmap.mmap(descriptor, size)
    _advise(memory)
    view = memoryview(memory)
    # Shared memory that is mapped in small pages is slow to copy into, and to write from.
    _advise_range(view, _MADV_COLLAPSE)
    return view


def touch(view: memoryview) -> None:
    """Fault the pages in now, so that the first copy into them does not have to."""
    _advise_range(view, _MADV_POPULATE_WRITE)


def _create_memory_file(name: bytes) -> int:
    # From the C library, since a Python built for old systems, such as conda-forge's, has no os.memfd_create.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name, _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _gather_huge_pages(descriptor: int, size: int) -> None:
    """Most systems give shared memory huge pages only on request, and only for ranges with a page in them."""
    for offset in range(0, size, HUGE_PAGE):
        os.posix_fallocate(descriptor, offset, 1)
    map_shared(descriptor, size)


def _advise_range(view: memoryview, advice: int) -> None:
    # A hint that old kernels refuse, at no harm. Through ctypes, since `mmap.madvise` keeps the GIL.
    if sys.platform == "linux" and len(view):
        _madvise(address_of(view), len(view), advice)


def _advise(memory: mmap.mmap) -> None:
    # Forked data-loader workers must neither pin the memory nor turn each later write into a page copy.
    for name in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
        with contextlib.suppress(OSError, AttributeError):
            memory.madvise(getattr(mmap, name))
    _unforked.add(memory)


def _never_unmap() -> None:
    """A forked child has holes there, and reuses them. Freeing a parent's object would unmap its own data."""
    for memory in _unforked:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))
    _unforked.clear()


os.register_at_fork(after_in_child=_never_unmap)
