"""Trains a small transformer with PyTorch's allocator and with fencepool, and compares the runs.

An allocator is chosen once in a process, so each run is a child. `--cpu` tries the loop where
there is no GPU; no allocator of CUDA memory is used then.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from typing import TypedDict

import torch

WORDS, WIDTH, LENGTH = 4096, 256, 128


class Run(TypedDict):
    losses: list[float]
    seconds: float
    peak_bytes: int


def train(device: torch.device, steps: int, batch: int) -> tuple[list[float], float]:
    """Returns each step's loss, and the seconds for all but the first."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
    model = torch.nn.Sequential(
        torch.nn.Embedding(WORDS, WIDTH),
        torch.nn.TransformerEncoder(layer, 4),
        torch.nn.Linear(WIDTH, WORDS),
    ).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3)
    upload = torch.cuda.Stream() if device.type == "cuda" else None
    losses, start = [], 0.0
    for step in range(steps):
        # Lengths vary, as in real batches, and the upload has a stream of its own.
        words = torch.randint(WORDS // 8, (batch, LENGTH - step * 7 % 64))
        if upload is not None:
            with torch.cuda.stream(upload):
                words = words.pin_memory().to(device, non_blocking=True)
            torch.cuda.current_stream().wait_stream(upload)
            words.record_stream(torch.cuda.current_stream())
        loss = torch.nn.functional.cross_entropy(model(words).flatten(0, 1), words.flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
        if step == 0:
            loss.item()
            start = time.perf_counter()
    return [float(loss) for loss in losses], time.perf_counter() - start


def run_here(allocator: str, cpu: bool) -> Run:
    import fencepool_torch

    if allocator == "fencepool":
        fencepool_torch.install()
    if cpu:
        losses, seconds = train(torch.device("cpu"), steps=4, batch=2)
        return Run(losses=losses, seconds=seconds, peak_bytes=0)
    losses, seconds = train(torch.device("cuda"), steps=100, batch=64)
    if allocator == "fencepool":
        peak = fencepool_torch.stats()["peak_committed_bytes"]
    else:
        peak = torch.cuda.max_memory_reserved()
    return Run(losses=losses, seconds=seconds, peak_bytes=peak)


def run_in_child(allocator: str) -> Run:
    command = [sys.executable, *sys.argv, "--only", allocator]
    # cuBLAS is repeatable only with a fixed workspace.
    environment = {**os.environ, "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    child = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=False)
    if child.returncode != 0:
        sys.exit(f"the run with {allocator}'s allocator ended with status {child.returncode}")
    run: Run = json.loads(child.stdout.splitlines()[-1])
    peak = f"{run['peak_bytes'] / 2**20:.0f} MiB" if run["peak_bytes"] else "no GPU memory"
    print(f"{allocator:10} last loss {run['losses'][-1]:.5f}, {run['seconds']:.2f} s, {peak}")
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--only", choices=["pytorch", "fencepool"])
    options = parser.parse_args()
    if options.only:
        print(json.dumps(run_here(options.only, options.cpu)))
        return
    theirs, ours = run_in_child("pytorch")["losses"], run_in_child("fencepool")["losses"]
    for step, (one, other) in enumerate(zip(theirs, ours, strict=True)):
        if not math.isclose(one, other, rel_tol=1e-2, abs_tol=1e-4):
            sys.exit(f"the loss of step {step} is {other} with fencepool, and {one} without")
    if not ours[-1] < ours[0]:
        sys.exit("the loss did not fall")


if __name__ == "__main__":
    main()
