"""Checks of PyTorch's calls with fencepool as its allocator, each in a process of its own."""

import argparse
import multiprocessing
import os
import signal
import sys
from importlib import import_module
from multiprocessing.connection import wait

import fencepool_torch
from fencepool_torch import _native
from support import CHECKS, ON_GPU

# Seconds for one check. Some start PyTorch three times, on a machine that may be busy.
TIMEOUT = 60 if ON_GPU else 300


def run(name: str) -> None:
    check = CHECKS[name]
    signal.alarm(TIMEOUT)
    os.environ.update({"STAND_IN_LATE": "1", **check.environment})
    if check.install is not None:
        fencepool_torch.install(**check.install)
    check.body()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="*", help="run only the checks with one of these in the name"
    )
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    for module in ("starting", "graphs", "order", "shuffled", "interface"):
        import_module(module)
    _native.full_shim()
    waiting = [
        name
        for name, check in CHECKS.items()
        if check.only in (None, "gpu" if ON_GPU else "stand-in")
        and any(word in name for word in options.words or [""])
    ]
    total, passed, running = len(waiting), 0, {}
    while waiting or running:
        while waiting and len(running) < options.jobs:
            # A fork spares each check the import of PyTorch.
            name = waiting.pop(0)
            child = multiprocessing.get_context("fork").Process(target=run, args=[name], name=name)
            child.start()
            running[child.sentinel] = child
        for ended in wait(list(running)):
            child = running.pop(ended)
            child.join()
            passed += child.exitcode == 0
            print(f"FAIL ({child.exitcode})" if child.exitcode else "pass", child.name, flush=True)
    print(f"{passed} of {total}")
    return int(not 0 < passed == total)


if __name__ == "__main__":
    sys.exit(main())
