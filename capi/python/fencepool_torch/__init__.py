"""fencepool as PyTorch's CUDA allocator. Call `install` before anything uses the GPU.

Importing this does not import PyTorch, so that a script can still set its environment first.
"""

import ctypes
import warnings
from ctypes import byref, c_bool, c_size_t, c_uint64, c_void_p
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

__all__ = ["forget_stream", "install", "stats"]

_MOST = 2**64 - 1
_OLDEST, _NEWEST = (2, 11), (2, 16)
# The fields of `fencepool_stats`, in order.
_STATS = (
    *("reserved_bytes", "free_bytes", "pending_bytes", "quarantined_bytes", "committed_bytes"),
    *("peak_committed_bytes", "budget", "reservations", "slabs", "reused", "fresh", "needs_wait"),
    *("exhausted", "over_budget", "commits", "decommits", "events", "waits", "stalls"),
)
_installed = False


def install(budget: float | None = None, *, timeout: float = 60, slabs: bool | None = None) -> None:
    """Makes fencepool the allocator of every CUDA device, for the rest of the process.

    `budget` is the most bytes that it holds on each device. `timeout` is the most seconds that an
    allocation waits for freed memory. `slabs` takes memory from `cudaMalloc`, and not in pages.
    """
    global _installed
    _check(budget, timeout)
    import torch

    from . import _native

    if _installed:
        raise RuntimeError(
            "fencepool: the allocator is configured already, "
            "by an earlier install() or by `python -m fencepool_torch`"
        )
    if torch.version.cuda is None:
        raise RuntimeError("fencepool: this PyTorch was not built for CUDA")
    if torch.cuda.is_initialized():
        raise RuntimeError("fencepool: call install() before anything uses the GPU")

    obstacle = _obstacle()
    if obstacle:
        warnings.warn(
            f"fencepool: {obstacle}, so it is installed as a pluggable allocator. That sees no "
            "waits between streams, and has no statistics, snapshots, CUDA graphs or MemPool.",
            stacklevel=2,
        )
    path = str(_native.pluggable_shim() if obstacle else _native.full_shim())
    shim = ctypes.CDLL(path)
    if slabs is None:
        # A pluggable allocator is not told when a peer device needs access to its pages.
        slabs = bool(obstacle) and torch.cuda.device_count() > 1
    _native.call(
        "fencepool_torch_configure",
        c_uint64(int(budget or 0)),
        c_uint64(int(min(timeout * 1e9, _MOST))),
        c_bool(slabs),
    )
    _installed = True
    if obstacle:
        _plug_in(shim, path)
    else:
        _take_over(shim)


def _check(budget: object, timeout: object) -> None:
    if budget is not None and not (isinstance(budget, int | float) and 256 <= budget <= _MOST):
        raise ValueError(f"the budget is a number of bytes, such as 8 << 30, not {budget!r}")
    if not (isinstance(timeout, int | float) and timeout >= 0):
        raise ValueError(f"the time-out is a number of seconds, not {timeout!r}")


def _obstacle() -> str | None:
    """What keeps the full allocator from being installed."""
    import torch

    major, minor = str(torch.__version__).split(".")[:2]
    if not _OLDEST <= (int(major), int(minor)) <= _NEWEST:
        supported = "{}.{} to {}.{}".format(*_OLDEST, *_NEWEST)
        return f"PyTorch {torch.__version__} is not among the supported versions, {supported}"
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        return f"PyTorch's allocator is {backend}, and not its native one"
    return None


def _take_over(shim: ctypes.CDLL) -> None:
    import torch

    shim.fencepool_shim_install()
    activate = torch._C._activate_gpu_trace

    def activate_behind_ours() -> None:
        """The stream sanitizer calls this, and would push our hooks out of their one slot."""
        activate()
        shim.fencepool_shim_take_hooks()

    torch._C._activate_gpu_trace = activate_behind_ours


def _plug_in(shim: ctypes.CDLL, path: str) -> None:
    import torch

    allocator = torch.cuda.memory.CUDAPluggableAllocator(
        path, "fencepool_shim_alloc", "fencepool_shim_free"
    )
    for hook, function in (
        ("set_record_stream_fn", shim.fencepool_shim_record_stream),
        ("set_reset_fn", shim.fencepool_shim_empty_cache),
        ("set_begin_allocate_to_pool", shim.fencepool_shim_begin_private_pool),
    ):
        getattr(allocator.allocator(), hook)(ctypes.cast(function, c_void_p).value)
    torch.cuda.memory.change_current_allocator(allocator)


def stats(device: "int | str | torch.device | None" = None) -> dict[str, int]:
    """The fields of `fencepool_stats` for a device, by default the current one."""
    import torch

    from . import _native

    if not _installed:
        raise RuntimeError("fencepool: call install() first")
    pool, values = c_void_p(), (c_uint64 * len(_STATS))()
    number = torch.cuda._get_device_index(device, optional=True)
    if (index := ctypes.c_int(number)).value != number:
        raise ValueError(f"there is no CUDA device {number}")
    _native.call("fencepool_torch_pool", index, byref(pool))
    try:
        _native.call("fencepool_pool_stats", pool, values, c_size_t(ctypes.sizeof(values)))
    finally:
        _native.library().fencepool_pool_destroy(pool)
    fields = dict(zip(_STATS, values, strict=True))
    held = _native.library().fencepool_plugin_held(index)
    # Another thread may have freed more since the pool was asked.
    freed = min(held.bytes, fields["reserved_bytes"])
    fields["reservations"] -= min(held.count, fields["reservations"])
    fields["reserved_bytes"] -= freed
    fields["free_bytes"] += freed
    fields["pending_bytes"] += freed
    return fields


def forget_stream(stream: "torch.cuda.Stream") -> None:
    """Call this before the owner of a `torch.cuda.ExternalStream` destroys it."""
    from . import _native

    _native.call("fencepool_torch_forget_stream", c_void_p(stream.cuda_stream))
