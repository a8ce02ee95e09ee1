"""The C library, and the shims that PyTorch calls it through."""

import ctypes
import fcntl
import functools
import os
import shlex
import subprocess
import tempfile
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path

import torch

_HERE = Path(__file__).parent
_TORCH = Path(torch.__file__).parent
_LIBRARY = _HERE / "libfencepool.so"


class Held(ctypes.Structure):
    """What the pool counts as live, although it has been freed."""

    _fields_ = (("bytes", ctypes.c_uint64), ("count", ctypes.c_uint64))


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(_LIBRARY))
    loaded.fencepool_error_message.restype = ctypes.c_char_p
    loaded.fencepool_plugin_held.restype = Held
    return loaded


def call(function: str, *arguments: object) -> None:
    """Calls a function that returns a status."""
    if getattr(library(), function)(*arguments) != 0:
        cause = library().fencepool_error_message().decode(errors="replace")
        raise RuntimeError(f"fencepool: {cause}")


def pluggable_shim() -> Path:
    return _compile(_HERE / "shim.cpp", [], ["c10"])


def full_shim() -> Path:
    return compile_with_cuda(_HERE / "csrc" / "allocator.cpp")


def compile_with_cuda(source: Path) -> Path:
    headers = [f"-idirafter{folder}" for folder in _cuda_headers()]
    return _compile(source, ["-fvisibility=hidden", *headers], ["c10", "c10_cuda", "torch_cuda"])


def _cuda_headers() -> list[Path]:
    """PyTorch's wheels bring most with NVIDIA's packages, and the folder crt/ only with Triton."""
    major = str(torch.version.cuda).partition(".")[0]
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    folders = []
    for package, inside in (
        ("nvidia", f"cu{major}/include"),
        ("nvidia", "cuda_runtime/include"),
        ("triton", "backends/nvidia/include"),
    ):
        found = find_spec(package)
        folders += [Path(root, inside) for root in found and found.submodule_search_locations or ()]
    return [folder for folder in (*folders, Path(toolkit, "include")) if folder.is_dir()]


def _compile(source: Path, flags: list[str], libraries: list[str]) -> Path:
    """Compiles a shim for this PyTorch, unless an earlier run has."""
    library()  # The shim finds it among the libraries that are loaded.
    abi = int(torch.compiled_with_cxx11_abi())
    command = [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *("-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={abi}"),
        *(f"-I{_HERE}", f"-isystem{_TORCH / 'include'}", *flags, str(source), str(_LIBRARY)),
        *(str(_TORCH / "lib" / f"lib{name}.so") for name in libraries),
    ]
    key = sha256(repr((torch.__version__, torch.version.git_version, command)).encode())
    for file in (source, _HERE / "fencepool.h", *sorted(source.parent.glob("*.h"))):
        key.update(file.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fencepool")
    built = cache / f"shim-{key.hexdigest()[:16]}.so"
    if built.exists():
        return built
    advice = (
        "CXX names a C++20 compiler, CUDA_HOME a toolkit if CUDA's headers are missing, "
        "and XDG_CACHE_HOME the folder for the output"
    )
    try:
        cache.mkdir(parents=True, exist_ok=True)
        # The ranks of a job all get here at once. One compiles, and renames the file into place.
        with open(cache / "lock", "w") as lock, tempfile.TemporaryDirectory(dir=cache) as scratch:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not built.exists():
                output = Path(scratch, built.name)
                subprocess.run([*command, "-o", output], check=True, capture_output=True, text=True)
                output.replace(built)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", None) or error
        raise RuntimeError(f"fencepool: cannot compile the shim ({advice}): {cause}") from None
    return built
