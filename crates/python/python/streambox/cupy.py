"""Puts the pool under CuPy's arrays: `streambox.cupy.install()`."""

import cupy

from . import streambox_py as native
from ._pool import Stats, allocate_after_collecting, stats, trim

__all__ = ["Stats", "install", "stats", "trim"]


def install() -> None:
    """Has CuPy allocate from the pool from now on. Arrays that exist stay where they are.

    An `ExternalStream` must outlive the arrays that are made on it.
    """
    native._configure(None, False)
    cupy.cuda.set_allocator(_allocator.allocate)


def _retry(allocator: native._Allocator, size: int, device: int) -> native._Block:
    # CuPy's own pool may hold what it allocated before `install`.
    cupy.get_default_memory_pool().free_all_blocks()
    try:
        return allocate_after_collecting(allocator, size)
    except MemoryError as error:
        raise cupy.cuda.memory.OutOfMemoryError(size, stats(device).reserved_bytes) from error


# From CuPy 13 on it can be told the device, and need not ask for that again.
_get_stream = cupy.cuda.get_current_stream
if int(cupy.__version__.partition(".")[0]) < 13:
    _get_stream = lambda _device: cupy.cuda.get_current_stream()

_allocator = native._CuPyAllocator(cupy.cuda, _get_stream, _retry)
