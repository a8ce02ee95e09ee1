"""What the checks share. They run on a GPU, or on the stand-in of tests/gpu/doubles/torch."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, cuda

MIB = 1 << 20
SIZE = 64 * MIB
# About half a second, on a GPU.
BUSY_CYCLES = 10**9

_PROCESS = ctypes.CDLL(None)
ON_GPU = not hasattr(_PROCESS, "stand_in_driver_calls")
Body = Callable[[], None]


@dataclass
class Check:
    body: Body
    only: Literal["gpu", "stand-in"] | None = None
    # The arguments of `install`, or None if the check calls that itself.
    install: dict[str, Any] | None = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)


CHECKS: dict[str, Check] = {}


def check(**options: Any) -> Callable[[Body], Body]:  # noqa: ANN401
    """Registers a function, which runs in a process of its own."""

    def register(body: Body) -> Body:
        CHECKS[body.__name__] = Check(body, **options)
        return body

    return register


def count(name: str) -> int:
    """One of the stand-in's counts."""
    function = getattr(_PROCESS, f"stand_in_{name}")
    function.restype = ctypes.c_uint64
    return int(function())


def held() -> int:
    """What the allocator has taken from the device. Only the stand-in can say so independently."""
    return int(cuda.memory_reserved()) if ON_GPU else count("device_bytes")


def empty(size: int = SIZE, device: str = "cuda") -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def span(tensor: Tensor) -> range:
    return range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)


def overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop


def busy() -> None:
    """Gives the current stream work that outlasts the next few calls."""
    cuda._sleep(BUSY_CYCLES)


def load_kernels() -> None:
    """A kernel's first launch may wait for the whole device."""
    empty(16).fill_(1).add_(1).clone().min().item()
    cuda._sleep(1)
    cuda.synchronize()
    cuda.empty_cache()


def holds(tensor: Tensor, value: int) -> bool:
    """Whether every byte is `value`. The stand-in computes nothing."""
    cuda.synchronize()
    return not ON_GPU or bool((tensor.cpu() == value).all())


def is_close(one: Tensor, other: Tensor) -> bool:
    return not ON_GPU or torch.allclose(one, other, atol=1e-4)


@contextmanager
def raises(kind: type[BaseException], *words: str) -> Iterator[None]:
    try:
        yield
    except kind as error:
        assert all(word in str(error) for word in words), f"{words} are not all in: {error}"
    else:
        raise AssertionError(f"no {kind.__name__} was raised")
