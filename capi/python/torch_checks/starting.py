"""`install`, and `python -m fencepool_torch`."""

import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import fencepool_torch
import torch
from support import SIZE, check, empty, held, raises
from torch import cuda

SCRIPT = """
import os, sys
assert "torch" not in sys.modules
import fencepool_torch, torch

def report(*_):
    torch.empty(1, device="cuda")
    os.write(1, f"{fencepool_torch.stats()['budget']} {sys.argv[1:]}\\n".encode())

if __name__ == "__main__":
    report()
    if "spawn" in sys.argv:
        torch.multiprocessing.spawn(report)
"""


def python(*arguments: str) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "script.py").write_text(SCRIPT)
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


@check(install=None)
def a_script_and_its_children_run_unchanged() -> None:
    arguments = ["spawn", "--budget", "--", "-m"]
    ended = python("-m", "fencepool_torch", "--budget", "1.5GiB", "script.py", *arguments)
    assert ended.stdout.splitlines() == [f"{3 << 29} {arguments}"] * 2, ended.stderr


@check(install=None)
def torchrun_starts_it_for_each_rank() -> None:
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={20000 + os.getpid() % 10000}"]
    ended = python(*torchrun, *address, "-m", "fencepool_torch", "--budget=1GB", "script.py")
    assert ended.stdout.splitlines() == [f"{10**9} []"] * 2, ended.stderr


@check(install=None)
def the_launcher_refuses_bad_options_and_passes_on_the_status() -> None:
    for options, status, words in (
        (["--budget", "8G", "script.py"], 2, "'8G' is not a size"),
        (["--timeout=-1", "script.py"], 2, "the time-out is a number of seconds"),
        ([], 2, "name a script"),
        (["-c", "raise SystemExit(7)"], 7, ""),
    ):
        ended = python("-m", "fencepool_torch", *options)
        assert ended.returncode == status and words in ended.stderr, ended.stderr


@check(install=None)
def install_refuses_what_it_cannot_do() -> None:
    with raises(ValueError, "the budget is a number of bytes"):
        fencepool_torch.install("8GiB")
    fencepool_torch.install()
    assert cuda.get_allocator_backend() == "pluggable"
    with raises(RuntimeError, "configured already"):
        fencepool_torch.install()


@check(install=None)
def install_comes_before_the_first_use() -> None:
    empty()
    with raises(RuntimeError, "before anything uses the GPU"):
        fencepool_torch.install()


@check(install=None, only="stand-in")
def another_version_gets_the_pluggable_allocator() -> None:
    torch.__version__ = "2.99.0"
    with warnings.catch_warnings(record=True) as warned:
        fencepool_torch.install(SIZE)
    assert "2.99.0 is not among the supported versions" in str(warned[0].message)
    for _ in range(2):
        empty()
    assert held() == SIZE
    with raises(torch.OutOfMemoryError):
        empty(2 * SIZE)


@check(install=None, only="stand-in", environment={"STAND_IN_DEVICES": "2"})
def the_pluggable_allocator_takes_slabs_that_peers_can_reach() -> None:
    torch.__version__ = "2.99.0"
    with warnings.catch_warnings(record=True):
        fencepool_torch.install()
    # The stand-in ends the process if a copy touches a page that its device has no access to.
    empty(device="cuda:0").to("cuda:1")
    assert fencepool_torch.stats(0)["commits"] == 1


@check(install={"slabs": True})
def slabs_can_be_chosen() -> None:
    empty()
    assert fencepool_torch.stats()["commits"] == 1
