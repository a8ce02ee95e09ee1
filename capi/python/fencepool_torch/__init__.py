"""fencepool as PyTorch's CUDA allocator. Call `install` before anything uses the GPU."""

import ctypes
from ctypes import byref, c_bool, c_size_t, c_uint64, c_void_p

import torch

from . import _native

__all__ = ["forget_stream", "install", "stats"]

_MOST = 2**64 - 1
# The fields of `fencepool_stats`, in order.
_STATS = (
    *("reserved_bytes", "free_bytes", "pending_bytes", "quarantined_bytes", "committed_bytes"),
    *("peak_committed_bytes", "budget", "reservations", "slabs", "reused", "fresh", "needs_wait"),
    *("exhausted", "over_budget", "commits", "decommits", "events", "waits", "stalls"),
)


def install(budget: float | None = None, *, timeout: float = 60, slabs: bool | None = None) -> None:
    """Makes fencepool the allocator of every CUDA device, for the rest of the process.

    `budget` is the most bytes that it holds on each device. `timeout` is the most seconds that an
    allocation waits for freed memory. `slabs` takes memory that peer devices can reach, and is the
    default where several are visible.
    """
    if budget is not None and not (isinstance(budget, int | float) and 256 <= budget <= _MOST):
        raise ValueError(f"the budget is a number of bytes, such as 8 << 30, not {budget!r}")
    if not (isinstance(timeout, int | float) and timeout >= 0):
        raise ValueError(f"the time-out is a number of seconds, not {timeout!r}")
    if torch.version.cuda is None:
        raise RuntimeError("fencepool: this PyTorch was not built for CUDA")
    if torch.cuda.is_initialized():
        raise RuntimeError("fencepool: call install() before anything uses the GPU")

    _native.library()  # The shim finds it among the libraries that are loaded.
    path = str(_native.shim())
    shim = ctypes.CDLL(path)
    allocator = torch.cuda.memory.CUDAPluggableAllocator(
        path, "fencepool_shim_alloc", "fencepool_shim_free"
    )
    for hook, function in (
        ("set_record_stream_fn", shim.fencepool_shim_record_stream),
        ("set_reset_fn", shim.fencepool_shim_empty_cache),
        ("set_begin_allocate_to_pool", shim.fencepool_shim_begin_private_pool),
    ):
        getattr(allocator.allocator(), hook)(ctypes.cast(function, c_void_p).value)
    _native.call(
        "fencepool_torch_configure",
        c_uint64(int(budget or 0)),
        c_uint64(int(min(timeout * 1e9, _MOST))),
        c_bool(torch.cuda.device_count() > 1 if slabs is None else slabs),
    )
    torch.cuda.memory.change_current_allocator(allocator)


def stats(device: int | None = None) -> dict[str, int]:
    """The fields of `fencepool_stats` for a device, by default the current one."""
    pool, values = c_void_p(), (c_uint64 * len(_STATS))()
    index = torch.cuda.current_device() if device is None else device
    _native.call("fencepool_torch_pool", ctypes.c_int(index), byref(pool))
    try:
        _native.call("fencepool_pool_stats", pool, values, c_size_t(ctypes.sizeof(values)))
    finally:
        _native.library().fencepool_pool_destroy(pool)
    return dict(zip(_STATS, values, strict=True))


def forget_stream(stream: "torch.cuda.Stream") -> None:
    """Call this before the owner of a `torch.cuda.ExternalStream` destroys it."""
    _native.call("fencepool_torch_forget_stream", c_void_p(stream.cuda_stream))
