"""Repeats a run's allocations, frees and order from the stand-in's trace, with no model."""

import csv
from collections import defaultdict

import torch
from torch import cuda


def replay(trace: str) -> bool:
    """Returns whether there was memory for all of it."""
    current = cuda.current_stream()
    streams = defaultdict(cuda.Stream, {"0": current})
    events: dict[str, cuda.Event] = defaultdict(cuda.Event)
    tensors: dict[str, torch.Tensor] = {}
    device = torch.device("cuda", 0)
    with open(trace, newline="") as file:
        rows = csv.reader(file)
        next(rows)
        for op, name, size, on in rows:
            if op == "alloc":
                if streams[on] is not current:
                    cuda.set_stream(current := streams[on])
                try:
                    tensors[name] = torch.empty(int(size), dtype=torch.uint8, device=device)
                except torch.OutOfMemoryError:
                    return False
            elif op == "free":
                del tensors[name]
            elif op == "use":
                tensors[name].record_stream(streams[on])
            elif op == "record":
                events[name].record(streams[on])
            elif op == "wait":
                events[name].wait(streams[on])
            else:
                streams[on].synchronize() if on else cuda.synchronize()
    return True
