"""PyTorch's memory interface: statistics, history, limits and errors."""

import ctypes
import json
import os
import pickle
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fencepool_torch
import torch
from fencepool_torch import _native
from support import MIB, SIZE, check, count, empty, held, holds, overlap, raises, span
from torch import cuda
from torch.cuda import _memory_viz


@check()
def allocated_and_reserved() -> None:
    tensor = empty()
    assert cuda.memory_allocated() == torch.accelerator.memory_allocated() == SIZE
    assert cuda.memory_reserved() == held() == fencepool_torch.stats()["committed_bytes"]
    cuda.synchronize()
    del tensor
    assert cuda.memory_allocated() == fencepool_torch.stats()["reserved_bytes"] == 0


@check()
def peaks_and_resets() -> None:
    kept = empty()
    empty(2 * SIZE)
    cuda.empty_cache()
    assert cuda.max_memory_allocated() == 3 * SIZE
    assert cuda.max_memory_reserved() >= 3 * SIZE
    cuda.reset_peak_memory_stats()
    assert cuda.max_memory_allocated() == kept.nbytes
    assert cuda.max_memory_reserved() == held() < 2 * SIZE
    assert cuda.memory_stats()["allocation.all.allocated"] == 2
    cuda.reset_accumulated_memory_stats()
    assert cuda.memory_stats()["allocation.all.allocated"] == 0


@check()
def statistics_and_summary() -> None:
    large, small = empty(), empty(700)
    stats = cuda.memory_stats()
    assert stats["allocated_bytes.large_pool.current"] == large.nbytes
    assert stats["allocated_bytes.small_pool.current"] == 1024
    assert stats["requested_bytes.small_pool.current"] == small.nbytes
    row = next(line for line in cuda.memory_summary().splitlines() if "Allocated memory" in line)
    assert f"{(SIZE >> 10) + 1} KiB" in row, row


@check()
def history_and_snapshot() -> None:
    cuda.memory._record_memory_history(stacks="python")
    kept, freed = empty(), empty(2 * SIZE).data_ptr()
    snapshot = pickle.loads(pickle.dumps(cuda.memory._snapshot()))
    history = {(it["action"], it.get("addr")): it for it in snapshot["device_traces"][0]}
    assert {("alloc", freed), ("free_requested", freed)} < history.keys()
    frames = history["alloc", kept.data_ptr()]["frames"]
    assert any(frame["name"] == "history_and_snapshot" for frame in frames)
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    assert [it["requested_size"] for it in blocks if it["state"] == "active_allocated"] == [SIZE]
    assert sum(segment["total_size"] for segment in snapshot["segments"]) == held()

    cuda.memory._record_memory_history(max_entries=3)
    empty(), empty()
    assert len(cuda.memory._snapshot()["device_traces"][0]) == 3
    cuda.memory._record_memory_history(None)
    assert not cuda.memory._snapshot()["device_traces"][0]


@check(install={"budget": SIZE})
def an_observers_snapshot_ends_with_the_shortage() -> None:
    taken = []
    cuda.memory._record_memory_history(stacks="python")
    torch._C._cuda_attach_out_of_memory_observer(lambda *_: taken.append(cuda.memory._snapshot()))
    with raises(torch.OutOfMemoryError):
        empty(2 * SIZE)
    assert taken[0]["device_traces"][0][-1]["action"] == "oom"


def eventful_snapshot(file: Path) -> int:
    """Writes one with growth, trims, two streams and a private pool. Returns the live peak."""
    cuda.memory._record_memory_history(stacks="python")
    pool, kept = cuda.MemPool(), []
    for step in range(1, 13):
        with cuda.stream(cuda.Stream() if step % 3 else None):
            scratch = empty(step * 5 * MIB + 512)
            kept.append(empty(step * 512 * 300))
            del scratch
        if step % 5 == 0:
            cuda.empty_cache()
            with cuda.use_mem_pool(pool):
                kept.append(empty(3 * MIB))
    cuda.memory._dump_snapshot(str(file))
    return int(cuda.max_memory_allocated())


@check()
def snapshot_opens_in_the_viewer() -> None:
    with tempfile.NamedTemporaryFile() as file:
        eventful_snapshot(Path(file.name))
        snapshot = pickle.load(file)
    for draw in ("segsum", "trace", "trace_plot", "segment_plot"):
        assert getattr(_memory_viz, draw)(snapshot)
    # The viewer replays the history, and needs each block to lie in memory that is mapped by then.
    pages: set[int] = set()
    for entry in snapshot["device_traces"][0]:
        start, end = entry.get("addr", 0), entry.get("addr", 0) + entry["size"]
        named = set(range(start // (2 * MIB), -(-end // (2 * MIB))))
        if entry["action"] in ("segment_map", "segment_alloc"):
            assert not pages & named, entry
            pages |= named
        elif entry["action"] != "snapshot":
            assert named <= pages, entry
            pages -= named if entry["action"] in ("segment_unmap", "segment_free") else set()
    assert len(pages) * 2 * MIB == sum(it["total_size"] for it in snapshot["segments"]) == held()


@check(only="stand-in")
def snapshot_opens_in_replay() -> None:
    with tempfile.NamedTemporaryFile(suffix=".pickle") as file:
        peak = eventful_snapshot(Path(file.name))
        command = [os.environ.get("FENCEPOOL", "fencepool"), "replay", "--backend=sim", "--json"]
        figures = json.loads(subprocess.check_output([*command, file.name]))
    assert figures["peak_live_bytes"] == peak


@check()
def profiler_sees_allocations() -> None:
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        empty()
    assert max(event.device_memory_usage for event in profile.events()) == SIZE


@check()
def alignment() -> None:
    tensors = [empty(size) for size in (1, 100, 256, 257, 700, 5000, MIB + 1, SIZE + 256) * 4]
    assert not any(tensor.data_ptr() % 512 for tensor in tensors)
    assert empty(0).data_ptr() == 0


@check()
def raw_pointers() -> None:
    pointer = cuda.caching_allocator_alloc(SIZE, stream=cuda.Stream())
    assert cuda.memory_allocated() == SIZE
    cuda.caching_allocator_delete(pointer)
    assert cuda.memory_allocated() == 0
    with raises(RuntimeError, "invalid device pointer"):
        cuda.caching_allocator_delete(pointer)


@check()
def caching_can_be_turned_off_and_on() -> None:
    cached = empty()
    cuda.caching_allocator_enable(False)
    uncached = empty()
    del cached
    cuda.caching_allocator_enable(True)
    del uncached
    assert held() == SIZE and fencepool_torch.stats("cuda:0")["reserved_bytes"] == 0


@check()
def fraction_and_out_of_memory() -> None:
    seen = []
    cuda.set_per_process_memory_fraction(4 * SIZE / cuda.get_device_properties(0).total_memory)
    torch._C._cuda_attach_out_of_memory_observer(lambda _, size, *rest: seen.append(size))
    kept = [empty()]
    with raises(torch.OutOfMemoryError, "CUDA out of memory.", "256.00 MiB", "64.00 MiB"):
        empty(4 * SIZE)
    with raises(torch.OutOfMemoryError):
        empty(1 << 62)
    assert seen == [4 * SIZE, 1 << 62] and cuda.memory_stats()["num_ooms"] == 2
    kept.append(empty().fill_(1))
    assert holds(kept[1], 1)
    cuda.set_per_process_memory_fraction(1.0)
    kept.append(empty(4 * SIZE))


@check()
def fraction_below_what_is_live() -> None:
    kept = empty(4 * SIZE)
    cuda.set_per_process_memory_fraction(2.5 * SIZE / cuda.get_device_properties(0).total_memory)
    with raises(torch.OutOfMemoryError):
        empty()
    del kept
    cuda.empty_cache()
    kept = empty(2 * SIZE)
    with raises(torch.OutOfMemoryError):
        empty()
    assert held() == kept.nbytes
    del kept
    cuda.set_per_process_memory_fraction(0.0)
    cuda.empty_cache()
    with raises(torch.OutOfMemoryError):
        empty(1)


@check(install={"budget": 2 * SIZE})
def a_fraction_never_raises_the_budget() -> None:
    cuda.set_per_process_memory_fraction(0.9)
    with raises(torch.OutOfMemoryError, "The budget is 128.00 MiB"):
        empty(3 * SIZE)


@check()
def empty_cache() -> None:
    kept = empty()
    empty(8 * SIZE).zero_()
    cuda.empty_cache()
    assert kept.nbytes <= held() < 2 * SIZE


@check()
def sharing_names_the_way_out() -> None:
    with raises(RuntimeError, "cannot be sent to another process", "tensor.cpu()"):
        empty().untyped_storage()._share_cuda_()


@check(install={"budget": 4 * SIZE})
def cache_info_offers_what_can_be_had() -> None:
    probe = ctypes.CDLL(str(_native.compile_with_cuda(Path(__file__).with_name("cache_info.cpp"))))
    probe.largest_block.restype = ctypes.c_size_t
    kept = empty()
    assert probe.largest_block() == 3 * kept.nbytes
    empty(probe.largest_block())


@check(only="gpu", install={"budget": 512 * MIB})
def cudnn_benchmark() -> None:
    torch.backends.cudnn.benchmark = True
    layer, images = torch.nn.Conv2d(16, 32, 3), torch.randn(8, 16, 64, 64)
    wanted = layer(images)
    result = layer.cuda()(images.cuda())
    result.sum().backward()
    assert torch.allclose(result.cpu(), wanted, atol=1e-2)


@check(only="stand-in")
def steady_reuse_makes_no_driver_call() -> None:
    for stream in (cuda.current_stream(), cuda.Stream()):
        with cuda.stream(stream):
            for _ in range(2):
                before = count("driver_calls")
                for _ in range(100):
                    empty(), empty(1000)
        assert count("driver_calls") == before


@check(install={"budget": 16 * SIZE})
def threads_get_memory_of_their_own() -> None:
    def work(value: int) -> list[range]:
        with cuda.stream(cuda.Stream()):
            for round_ in range(200):
                scratch = empty(MIB + 512 * round_).fill_(value)
                cuda.current_stream().record_event()
                kept[value] = scratch.clone()
        return [span(kept[value])]

    kept: dict[int, torch.Tensor] = {}
    with ThreadPoolExecutor(4) as threads:
        spans = [it for spans in threads.map(work, range(4)) for it in spans]
    assert all(holds(tensor, value) for value, tensor in kept.items())
    assert sum(overlap(one, other) for one in spans for other in spans) == len(spans)
    assert cuda.memory_allocated() == sum(map(len, spans))


@check(only="stand-in", environment={"STAND_IN_DEVICES": "2"})
def several_devices_get_pages_and_reach_each_other() -> None:
    before = empty(device="cuda:0")
    assert fencepool_torch.stats(0)["commits"] == SIZE // (2 * MIB)
    # The stand-in ends the process if a copy touches a page that its device has no access to.
    there = before.to("cuda:1")
    empty(device="cuda:0").copy_(there)
    assert (cuda.memory_allocated(0), cuda.memory_allocated(1)) == (SIZE, SIZE)


@check(only="gpu")
def nccl_on_one_rank() -> None:
    torch.distributed.init_process_group(
        "nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512).cuda())
    model(torch.ones(4, 512, device="cuda")).sum().backward()
    assert bool((model.module.weight.grad == 4).all())
    gathered = empty()
    torch.distributed.all_gather_into_tensor(gathered, empty().fill_(5), async_op=True).wait()
    assert holds(gathered, 5)
    torch.distributed.destroy_process_group()


@check(only="gpu", install=None)
def a_tensor_from_another_process_can_be_received() -> None:
    def receive() -> None:
        fencepool_torch.install()
        assert holds(queue.get() + 1, 8)

    processes = torch.multiprocessing.get_context("fork")
    queue, child = processes.SimpleQueue(), processes.Process(target=receive)
    child.start()
    queue.put(sent := empty().fill_(7))
    child.join()
    assert child.exitcode == 0 and holds(sent, 7)
