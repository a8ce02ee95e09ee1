"""Reuse across streams: as soon as it is safe, and never where PyTorch's own would be safer."""

import ctypes
import io
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

import fencepool_torch
import torch
from support import (
    ON_GPU,
    SIZE,
    busy,
    check,
    empty,
    held,
    holds,
    load_kernels,
    overlap,
    raises,
    span,
)
from torch import Tensor, cuda

# For checks in which work that the host does not wait for has to complete.
AT_ONCE = {"STAND_IN_LATE": "0"}


def streams(count: int) -> list[cuda.Stream]:
    load_kernels()
    return [cuda.Stream() for _ in range(count)]


def on(stream: cuda.Stream, value: int, size: int = SIZE) -> Tensor:
    with cuda.stream(stream):
        return empty(size).fill_(value)


def write_slowly(stream: cuda.Stream, tensor: Tensor) -> None:
    with cuda.stream(stream):
        busy()
        tensor.fill_(1)


@check()
def reuse_after_wait_stream() -> None:
    first, second, third = streams(3)
    write_slowly(first, on(first, 0))
    before = held()
    second.wait_stream(first)
    third.wait_event(second.record_event())
    heir = on(third, 2)
    assert held() == before and not first.query()
    assert holds(heir, 2)


@check()
def no_reuse_without_a_wait() -> None:
    first, second = streams(2)
    early = first.record_event()
    write_slowly(first, tensor := on(first, 0))
    freed = span(tensor)
    del tensor
    second.wait_event(early)
    assert not overlap(freed, span(on(second, 2)))


@check()
def reuse_after_a_synchronisation() -> None:
    first, second = streams(2)
    for synchronize in (first.synchronize, cuda.synchronize):
        tensor = on(first, 1)
        synchronize()
        del tensor
        synchronize()
        on(second, 2)
        assert held() == SIZE
        cuda.empty_cache()


@check()
def record_stream_keeps_memory_until_a_wait() -> None:
    home, user = streams(2)
    tensor = on(home, 0)
    user.wait_stream(home)
    write_slowly(user, tensor)
    tensor.record_stream(user)
    freed = span(tensor)
    del tensor
    other = on(home, 2)
    assert not overlap(freed, span(other))
    home.wait_stream(user)
    heir = on(home, 3)
    assert overlap(freed, span(heir)) and holds(heir, 3)


def free_ahead_of_the_wait(home: cuda.Stream, user: cuda.Stream, by_host: bool = False) -> range:
    """Legal in PyTorch, as long as `home` waits for `user` before it allocates again."""
    tensor = on(home, 0)
    home.synchronize() if by_host else user.wait_stream(home)
    write_slowly(user, tensor)
    return span(tensor)


@check()
def ordering_by_hand_is_safe_from_a_third_stream() -> None:
    home, user, third = streams(3)
    for by_host in (False, True):
        freed = free_ahead_of_the_wait(home, user, by_host)
        third.wait_stream(home)
        home.synchronize()
        others = [on(third, 2) for _ in range(3)]
        assert not any(overlap(freed, span(other)) for other in others)
        home.wait_stream(user)
        heir = on(home, 3)
        assert overlap(freed, span(heir)) and holds(heir, 3)
        del others, heir
        cuda.empty_cache()


@check(install={"budget": SIZE})
def ordering_by_hand_is_safe_at_the_budget() -> None:
    home, user, third = streams(3)
    free_ahead_of_the_wait(home, user)
    done = user.record_event()
    heir = on(third, 2)
    assert not done.query(), "the host waited"
    third.synchronize()
    assert done.query() and holds(heir, 2)


@check()
def ordering_by_hand_is_safe_from_empty_cache() -> None:
    home, user = streams(2)
    free_ahead_of_the_wait(home, user)
    cuda.empty_cache()
    assert held() == 0 and user.query()


@check(environment=AT_ONCE)
def held_memory_goes_to_others_once_all_streams_have_passed() -> None:
    home, user, third = streams(3)
    free_ahead_of_the_wait(home, user)
    user.synchronize()
    assert holds(on(third, 2), 2) and held() == SIZE


@check(only="stand-in", environment={"STAND_IN_CAPACITY": str(2 * SIZE)})
def a_full_card_waits_on_the_device() -> None:
    first, second = streams(2)
    write_slowly(first, on(first, 0, 2 * SIZE))
    heir = on(second, 2, 2 * SIZE)
    assert not first.query(), "the host waited"
    second.synchronize()
    assert first.query() and heir.nbytes == held()


@check()
def a_true_shortage_raises_without_waiting() -> None:
    (stream,) = streams(1)
    kept = empty(2 * SIZE)
    write_slowly(stream, on(stream, 0))
    with raises(torch.OutOfMemoryError, "total capacity", "tensors have 128.00 MiB"):
        empty(cuda.mem_get_info()[1] - SIZE)
    assert not stream.query() and held() <= 4 * SIZE
    assert holds(kept.fill_(1), 1)


@contextmanager
def external_stream() -> Iterator[cuda.Stream]:
    """One that is destroyed with no word to the allocator."""
    runtime, handle = ctypes.CDLL("libcudart.so.13" if ON_GPU else None), ctypes.c_void_p()
    assert runtime.cudaStreamCreateWithFlags(ctypes.byref(handle), 1) == 0
    yield cuda.ExternalStream(handle.value)
    assert runtime.cudaStreamDestroy(handle) == 0


@check(install={"budget": 2 * SIZE})
def a_tensor_outlives_its_external_stream() -> None:
    (other,) = streams(1)
    with external_stream() as external:
        assert len({on(external, 0).data_ptr() for _ in range(5)}) == 1
        write_slowly(external, tensor := on(external, 0))
        done = external.record_event()
    del tensor
    heir = on(other, 2, 2 * SIZE)
    other.synchronize()
    assert done.query() and holds(heir, 2)


@check()
def a_new_stream_with_an_old_handle_inherits_nothing() -> None:
    load_kernels()
    with external_stream() as old:
        write_slowly(old, on(old, 0))
        done = old.record_event()
    with external_stream() as new:
        assert ON_GPU or new.cuda_stream == old.cuda_stream
        heir = on(new, 2)
        new.synchronize()
        assert held() > SIZE or done.query()
        assert holds(heir, 2)


@check(install={"budget": SIZE})
def record_stream_covers_an_external_stream() -> None:
    (home,) = streams(1)
    for forget in (False, True):
        with external_stream() as external:
            tensor = on(home, 0)
            external.wait_stream(home)
            write_slowly(external, tensor)
            tensor.record_stream(external)
            done = external.record_event()
            if forget:
                fencepool_torch.forget_stream(external)
            else:
                del tensor
        tensor = None
        tensor = on(home, 2)
        home.synchronize()
        assert done.query() and holds(tensor, 2)
        del tensor


@check(only="stand-in")
def the_per_thread_default_stream_names_the_way_out() -> None:
    with cuda.stream(cuda.ExternalStream(2)), raises(RuntimeError, "create a stream"):
        empty()


def sanitizer_finds_a_race() -> None:
    from torch.cuda._sanitizer import CUDASanitizerErrors

    first, second = cuda.Stream(), cuda.Stream()
    on(first, 0)
    second.wait_stream(first)
    tensor = on(second, 1)
    assert held() == SIZE, "the pool no longer sees waits"
    first.wait_stream(second)
    write_slowly(first, tensor)
    with raises(CUDASanitizerErrors), cuda.stream(second), redirect_stderr(io.StringIO()):
        tensor.fill_(2)


@check()
def the_sanitizer_works_if_it_comes_second() -> None:
    from torch.cuda._sanitizer import enable_cuda_sanitizer

    enable_cuda_sanitizer()
    sanitizer_finds_a_race()


@check(install=None)
def the_sanitizer_works_if_it_comes_first() -> None:
    from torch.cuda._sanitizer import enable_cuda_sanitizer

    enable_cuda_sanitizer()
    fencepool_torch.install()
    sanitizer_finds_a_race()
