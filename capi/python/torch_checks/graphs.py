"""CUDA graphs and `MemPool`, whose memory comes from the pool too."""

import contextlib
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from support import (
    MIB,
    SIZE,
    busy,
    check,
    empty,
    held,
    holds,
    is_close,
    load_kernels,
    overlap,
    raises,
    span,
)
from torch import cuda


@check()
def mem_pool() -> None:
    pool = cuda.MemPool()
    with cuda.use_mem_pool(pool):
        inside = span(empty())
    outside = empty()
    assert not overlap(inside, span(outside))
    assert sum(segment["total_size"] for segment in pool.snapshot()) == SIZE
    assert cuda.memory_allocated() == SIZE and cuda.memory_reserved() == held() == 2 * SIZE
    del pool
    assert cuda.memory_reserved() == held() == SIZE


@check()
def mem_pool_reuses_after_record_stream() -> None:
    pool, user = cuda.MemPool(), cuda.Stream()
    for _ in range(4):
        with cuda.use_mem_pool(pool):
            empty().record_stream(user)
        cuda.synchronize()
    assert held() == SIZE


@check(install={"budget": 2 * SIZE})
def mem_pool_is_a_last_resort_if_it_offers_that() -> None:
    pool = cuda.MemPool(use_on_oom=True)
    with cuda.use_mem_pool(pool):
        inside = span(empty(2 * SIZE))
    kept = empty()
    assert overlap(inside, span(kept)) and not cuda.memory_stats()["num_ooms"]
    with raises(torch.OutOfMemoryError):
        empty(2 * SIZE)


@check(install={"budget": 3 * SIZE})
def a_shortage_in_a_mem_pool_counts_the_tensors_outside() -> None:
    kept, pool = empty(2 * SIZE), cuda.MemPool()
    figures = (f"tensors have {kept.nbytes / MIB:.2f} MiB", "The budget is 192.00 MiB")
    with cuda.use_mem_pool(pool), raises(torch.OutOfMemoryError, "CUDA out of memory.", *figures):
        empty(2 * SIZE)
    assert cuda.memory_stats()["num_ooms"] == 1


@check(install={"budget": 3 * SIZE})
def an_ended_graph_makes_room_while_another_thread_has_a_pool_open() -> None:
    pool = cuda.MemPool()
    with cuda.graph(captured := cuda.CUDAGraph()):
        empty(2 * SIZE).zero_()
    del captured
    with cuda.use_mem_pool(pool), ThreadPoolExecutor(1) as other:
        error = other.submit(empty, 2 * SIZE).exception()
    if torch.__version__ >= "2.16" or error is None:
        assert error is None and held() <= 3 * SIZE, error
    else:
        # Older versions cannot free while a pool is open.
        assert isinstance(error, torch.OutOfMemoryError), error


@check()
def graph() -> None:
    stream, captured, source = cuda.Stream(), cuda.CUDAGraph(), empty().fill_(1)
    with cuda.graph(captured, stream=stream):
        scratch = source + 1
        result, used = scratch * 2, span(scratch)
        del scratch
    assert cuda.memory_allocated() in range(2 * SIZE, 2 * SIZE + MIB)
    captured.replay()
    assert holds(result, 4)
    with cuda.stream(stream):
        later = [empty().fill_(7) for _ in range(4)]
    source.fill_(2)
    captured.replay()
    assert not any(overlap(used, span(tensor)) for tensor in (*later, result))
    assert holds(result, 6) and all(holds(tensor, 7) for tensor in later)
    del captured, result, later, source
    cuda.empty_cache()
    assert held() < SIZE


@check(install={"budget": 3 * SIZE})
def the_budget_covers_graphs() -> None:
    # Many jobs have this in their environment.
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    empty(2 * SIZE)
    with cuda.graph(captured := cuda.CUDAGraph()):
        empty(2 * SIZE).zero_()
        with raises(torch.OutOfMemoryError, "The budget is 192.00 MiB"):
            empty(3 * SIZE)
    with raises(torch.OutOfMemoryError, "Graphs and memory pools hold 128.00 MiB"):
        empty(2 * SIZE)
    del captured
    assert holds(empty(2 * SIZE).fill_(1), 1) and cuda.max_memory_reserved() <= 3 * SIZE


@check()
def a_graph_takes_no_memory_that_work_still_uses() -> None:
    load_kernels()
    stream, captured = cuda.Stream(), cuda.CUDAGraph()
    with cuda.stream(stream):
        busy()
        pending = span(empty().zero_())
        captured.capture_begin()
        result = empty().fill_(3)
        captured.capture_end()
    assert not overlap(pending, span(result))
    captured.replay()
    assert holds(result, 3)


@check()
def a_capture_forks_frees_and_runs_beside_another_thread() -> None:
    def allocate_beside() -> None:
        with cuda.stream(beside):
            made.append(empty().fill_(9))

    load_kernels()
    fork, beside, made = cuda.Stream(), cuda.Stream(), []
    doomed, captured = empty(), cuda.CUDAGraph()
    with cuda.graph(captured, capture_error_mode="thread_local"):
        fork.wait_stream(cuda.current_stream())
        with cuda.stream(fork):
            result = empty().fill_(1)
        doomed.record_stream(fork)
        del doomed
        thread = threading.Thread(target=allocate_beside)
        thread.start()
        thread.join()
        cuda.current_stream().wait_stream(fork)
        result.record_stream(cuda.current_stream())
        result += 1
    captured.replay()
    assert holds(result, 2) and holds(made[0], 9)
    before = held()
    empty()
    assert held() == before, "what was freed during the capture is lost"


@check()
def graphs_share_a_pool() -> None:
    handle = cuda.graph_pool_handle()
    for _ in range(2):
        graphs = [cuda.CUDAGraph() for _ in range(3)]
        stream = cuda.Stream()
        for captured in graphs:
            with cuda.graph(captured, pool=handle, stream=stream):
                empty().zero_()
        assert SIZE <= held() < 2 * SIZE
        del graphs, captured
        gc.collect()
        cuda.empty_cache()
        assert held() < SIZE


@check()
def memory_is_reused_after_a_capture_that_failed() -> None:
    stream, captured = cuda.Stream(), cuda.CUDAGraph()
    with cuda.stream(stream):
        captured.capture_begin()
        with contextlib.suppress(RuntimeError):
            stream.synchronize()
        with raises(RuntimeError):
            captured.capture_end()
    for _ in range(10):
        empty()
    assert held() < 2 * SIZE


@check()
def checkpoints_of_a_private_pool() -> None:
    """The calls that torch.compile's "reduce-overhead" mode is built on."""
    with cuda.graph(captured := cuda.CUDAGraph()):
        storage = empty().zero_().untyped_storage()
    pool, address, before = captured.pool(), storage.data_ptr(), cuda.memory_allocated()
    state = torch._C._cuda_getCheckpointState(0, pool)
    assert torch._C._has_Standard_Deleter(storage._cdata)
    torch._C._free_And_Remove_DeleterFn(storage._cdata)
    assert cuda.memory_allocated() == before - SIZE
    storage = torch._C._construct_storage_from_data_pointer(address, storage.device, SIZE)
    torch._C._cuda_setCheckpointPoolState(0, state, [], [storage._cdata])
    assert torch._C._cuda_checkPoolLiveAllocations(0, pool, {address})
    assert torch._C._has_Standard_Deleter(storage._cdata) and cuda.memory_allocated() == before
    del storage
    assert cuda.memory_allocated() == before - SIZE


@check()
def compiled_with_cuda_graphs() -> None:
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU()).cuda()
    compiled = torch.compile(model, backend="cudagraphs")
    for _ in range(4):
        inputs = torch.randn(32, 256, device="cuda")
        result = compiled(inputs)
        result.sum().backward()
        assert is_close(result, model(inputs))
        model.zero_grad()
    assert any(segment["segment_pool_id"] != (0, 0) for segment in cuda.memory_snapshot())


@check(only="gpu")
def compiled_to_reduce_overhead() -> None:
    compiled = torch.compile(lambda x: (x * 2).sin() + 1, mode="reduce-overhead")
    for size in (1024, 1024, 1024, 4096, 4096, 4096, 1024):
        inputs = torch.randn(size, device="cuda")
        assert is_close(compiled(inputs), (inputs * 2).sin() + 1)
