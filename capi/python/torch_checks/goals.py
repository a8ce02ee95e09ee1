"""Runs the workloads with fencepool and with PyTorch's own allocator, and checks the goals."""

import argparse
import ctypes
import gc
import math
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import check_log
import fencepool_torch
import torch
from fencepool_torch import _native
from replay import replay
from support import MIB, ON_GPU, count
from torch import cuda
from workloads import WORKLOADS

OURS, THEIRS = "fencepool", ("default", "expandable")
# The card that every workload has to finish on, over its live peak.
TIGHT = 1.02
# The largest card that `--least` tries, in per cent of the live peak.
MOST = 163
# Kernels that add in no fixed order make two runs differ by up to this much.
TOLERANCE = 2e-3
T = TypeVar("T")


@dataclass
class Run:
    taken: int
    live: int
    seconds: float
    results: list[float]


def in_child(function: Callable[[], T]) -> T:
    """A process has one allocator. A fork spares it the imports."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(function).result()


def choose(allocator: str, card: int | None = None) -> None:
    """On a GPU, a limit in the allocator stands for a smaller card."""
    if card and not ON_GPU:
        os.environ["STAND_IN_CAPACITY"] = str(card)
    if allocator == OURS:
        fencepool_torch.install()
    else:
        torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{allocator != 'default'}")
    if card and ON_GPU:
        cuda.set_per_process_memory_fraction(card / cuda.mem_get_info()[1])


def run(name: str, allocator: str, late: bool = True, card: int | None = None) -> Run | None:
    """None if it ran out of memory. On the stand-in, the order of fencepool's run is checked."""
    os.environ["STAND_IN_LATE"] = str(int(late))
    choose(allocator, card)
    # Left to itself, the collector would free tensors at times that depend on the allocator.
    gc.disable()
    gc.freeze()
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{os.environ.get('LOGS') or folder}/{name}-{it}.csv" for it in ("trace", "log")]
        is_logged = allocator == OURS and not ON_GPU
        if is_logged and ctypes.CDLL(None).stand_in_start_log(*map(os.fsencode, files)):
            sys.exit(f"cannot write {files}")
        torch.manual_seed(0)
        cuda.synchronize()
        start = time.perf_counter()
        try:
            results = WORKLOADS[name]()
        except torch.OutOfMemoryError:
            return None
        cuda.synchronize()
        taken = cuda.max_memory_reserved() if ON_GPU else count("device_peak")
        ended = Run(taken, cuda.max_memory_allocated(), time.perf_counter() - start, results)
        if is_logged:
            assert not ctypes.CDLL(None).stand_in_end_log(), f"cannot write {files}"
            figures = check_log.check(*files)
            assert figures["peak_live_bytes"] == ended.live, figures
            assert figures["peak_committed_bytes"] == taken, (figures, taken)
            assert figures["peak_kept_bytes"] == cuda.max_memory_reserved(), figures
    return ended


def agrees(ours: Run, theirs: Run) -> bool:
    pairs = zip(ours.results, theirs.results, strict=True)
    return all(math.isclose(one, other, rel_tol=TOLERANCE) for one, other in pairs)


def memory(name: str) -> list[str]:
    """Prints the peaks, and returns the goals that were missed."""
    missed = []
    for late in (True,) if ON_GPU else (True, False):
        runs = [in_child(partial(run, name, allocator, late)) for allocator in (OURS, *THEIRS)]
        ours, theirs = runs[0], [ended for ended in runs[1:] if ended]
        if ours is None:
            return [*missed, f"{name}: runs out of memory on the whole card"]
        card = int(ours.live * TIGHT)
        tight = in_child(partial(run, name, OURS, late, card))
        when = "on the GPU" if ON_GPU else "late" if late else "at once"
        line = f"{name}, {when}: live {ours.live / MIB:.0f} MiB"
        for label, ended in zip((OURS, *THEIRS, "tight"), (*runs, tight), strict=True):
            line += f"; {label} {ended.taken / MIB:.0f}" if ended else f"; {label} fails"
            line += f" in {ended.seconds:.2f} s" if ended and ON_GPU else ""
        print(line, flush=True)
        if any(ours.taken >= other.taken for other in theirs):
            missed.append(f"{name}, {when}: no less memory than PyTorch")
        if tight is None:
            missed.append(f"{name}, {when}: does not finish in {card} bytes")
        if ON_GPU and theirs and not all(agrees(it, theirs[0]) for it in (ours, tight) if it):
            results = [it.results for it in (*runs, tight) if it]
            missed.append(f"{name}: the results differ: {results}")
    return missed


def replay_fits(trace: str, allocator: str, card: int) -> bool:
    os.environ["STAND_IN_LATE"] = "1"
    choose(allocator, card)
    # PyTorch warns of every page that it cannot map. An exception still reaches the parent.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    return replay(trace)


def bisect(name: str, live: int, trace: str) -> None:
    """Prints the smallest card that PyTorch finishes on, to 1% of the live peak.

    On the stand-in it replays the workload's trace, which spares the time of the model.
    """
    for allocator in THEIRS:
        fails, passes = 100, MOST + 1
        while passes - fails > 1:
            percent = (fails + passes) // 2
            card = live * percent // 100
            if ON_GPU:
                fits = bool(in_child(partial(run, name, allocator, card=card)))
            else:
                fits = in_child(partial(replay_fits, trace, allocator, card))
            fails, passes = (fails, percent) if fits else (percent, passes)
        need = passes if passes <= MOST else f"over {MOST}"
        print(f"{name}: {allocator} needs {need}% of the live peak", flush=True)


def least(name: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LOGS"] = folder
        ours = in_child(partial(run, name, OURS))
        if ours is None:
            return [f"{name}: runs out of memory on the whole card"]
        bisect(name, ours.live, f"{folder}/{name}-trace.csv")
    return []


def time_empty(allocator: str) -> list[float]:
    """The least nanoseconds for `torch.empty` and its free, on the default and on a side stream."""
    choose(allocator)
    device, empty, sizes = torch.device("cuda", 0), torch.empty, (256, 16 * MIB, 70000, MIB) * 500
    kept = [empty(size + 128, device=device) for size in sizes[:40]][::2]
    times = []
    for stream in (cuda.current_stream(), cuda.Stream()):
        rounds = []
        with cuda.stream(stream):
            for _ in range(60):
                start = time.thread_time_ns()
                for size in sizes:
                    empty(size, device=device)
                rounds.append((time.thread_time_ns() - start) / len(sizes))
        times.append(min(rounds))
    del kept
    return times


def speed() -> list[str]:
    rounds = [[in_child(partial(time_empty, it)) for it in (OURS, "default")] for _ in range(4)]
    missed = []
    for at, stream in enumerate(("default", "side")):
        ours, theirs = (min(pair[who][at] for pair in rounds) for who in (0, 1))
        times = f"{ours:.0f} ns, which is {ours / theirs:.2f} of PyTorch's {theirs:.0f}"
        print(f"torch.empty, {stream} stream: {times}", flush=True)
        missed += [f"torch.empty is slower on the {stream} stream"] * (ours > theirs)
    return missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"of {', '.join(WORKLOADS)} and speed; default all"
    )
    parser.add_argument("--least", action="store_true", help="find the least that PyTorch needs")
    parser.add_argument("--jobs", type=int, default=1, help="workloads to run side by side")
    options = parser.parse_args()
    names = options.names or [*WORKLOADS, "speed"]
    if unknown := set(names) - {*WORKLOADS, "speed"}:
        parser.error(f"there is no workload {unknown.pop()}")
    _native.full_shim()
    print(f"PyTorch {torch.__version__}, {in_child(cuda.get_device_name)}", flush=True)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as workers:
        ends = workers.map(
            least if options.least else memory, [it for it in names if it != "speed"]
        )
        missed = [goal for goals in ends for goal in goals]
    missed += speed() if "speed" in names and not options.least else []
    print("\n".join(f"MISSED {goal}" for goal in missed) or "no goal was missed")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
