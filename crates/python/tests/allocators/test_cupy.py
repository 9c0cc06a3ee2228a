"""The stand-in driver needs CuPy 12. Later ones have a runtime built in, which it cannot replace."""

import gc

import numpy as np
import pytest
import streambox

cupy = pytest.importorskip("cupy")
MIB = 1 << 20


def live():
    return streambox.cupy.stats().live_bytes


def total():
    return cupy.cuda.runtime.memGetInfo()[1]


def test_arrays_come_from_the_pool():
    streambox.cupy.install()
    array, nothing = cupy.empty(1000, int), cupy.empty(0)
    array.set(np.arange(1000))
    tail = array[997:]
    del array, nothing
    assert live() == 8000 and tail.get().tolist() == [997, 998, 999]
    assert cupy.get_default_memory_pool().total_bytes() == 0
    del tail
    streambox.cupy.trim()
    assert streambox.cupy.stats()[:3] == (0, 8000, 0)


def test_lack_of_memory_is_cupys_error_once_garbage_is_collected():
    streambox.cupy.install()
    gc.disable()
    cycle = [cupy.empty(total() * 3 // 5, np.uint8)]
    cycle.append(cycle)
    del cycle
    kept = cupy.empty(total() * 3 // 5, np.uint8)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty_like(kept)


def test_array_outlives_its_stream_and_streams_do_not_pile_up(stand_in):
    streambox.cupy.install()
    with cupy.cuda.Stream():
        first = cupy.empty(MIB, np.uint8)
    for _ in range(500):
        with cupy.cuda.Stream():
            cupy.empty(4 * MIB, np.uint8)
    assert stand_in.stand_in_streams() < 80
    assert streambox.cupy.stats().peak_reserved_bytes < 32 * MIB
    del first
    streambox.cupy.trim()
    assert streambox.cupy.stats().reserved_bytes == 0


def test_memory_is_not_reused_under_another_streams_kernel(kernels):
    write_late = cupy.ElementwiseKernel(
        "", "int64 x", "for (int n = 0; n < 200; ++n) __nanosleep(1000000); x = 1"
    )
    streambox.cupy.install()
    with cupy.cuda.Stream(non_blocking=True):
        write_late(cupy.empty(1, np.int64))
    with cupy.cuda.Stream(non_blocking=True):
        heir = cupy.asarray([2])
    cupy.cuda.runtime.deviceSynchronize()
    assert heir.get()[0] == 2


def test_external_stream_can_be_destroyed_after_its_arrays():
    streambox.cupy.install()
    handle = cupy.cuda.runtime.streamCreate()
    with cupy.cuda.ExternalStream(handle):
        cupy.empty(4 * MIB, np.uint8)
    cupy.cuda.runtime.streamDestroy(handle)
    cupy.empty(64 * MIB, np.uint8)
    streambox.cupy.trim()
    assert streambox.cupy.stats().reserved_bytes == 0


def test_capture_is_refused_even_a_cached_block():
    streambox.cupy.install()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.empty(1)
        stream.begin_capture()
        with pytest.raises(RuntimeError, match="capturing"):
            cupy.empty(1)
        cupy.cuda.runtime.streamEndCapture(stream.ptr)
        assert cupy.empty(1).data.ptr


def test_suspended_pool_refuses_even_a_cached_block():
    pytest.importorskip("torch")
    streambox.torch.install(suspendable=True)
    streambox.cupy.install()
    kept = cupy.asarray([7])
    cupy.empty(1)
    streambox.torch.suspend()
    with pytest.raises(RuntimeError, match="suspended"):
        cupy.empty(1)
    streambox.torch.resume()
    assert kept.get()[0] == 7


def test_per_thread_stream_is_refused():
    streambox.cupy.install()
    with cupy.cuda.Stream.ptds, pytest.raises(RuntimeError, match="per-thread default stream"):
        cupy.empty(1)


def test_takes_turns_with_pytorch():
    torch = pytest.importorskip("torch")
    streambox.torch.install()
    streambox.cupy.install()
    size = total() * 3 // 5
    for _ in range(2):
        torch.empty(size, dtype=torch.uint8, device="cuda")
        cupy.empty(size, np.uint8)
    assert size <= streambox.torch.stats().peak_reserved_bytes < size + 64 * MIB
