"""The C library, and the shim that PyTorch calls it through."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from hashlib import sha256
from pathlib import Path

import torch

_HERE = Path(__file__).parent
_LIBRARY = _HERE / "libfencepool.so"


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(_LIBRARY))
    loaded.fencepool_error_message.restype = ctypes.c_char_p
    return loaded


def call(function: str, *arguments: object) -> None:
    """Calls a function that returns a status."""
    if getattr(library(), function)(*arguments) != 0:
        cause = library().fencepool_error_message().decode(errors="replace")
        raise RuntimeError(f"fencepool: {cause}")


def shim() -> Path:
    """Compiles the shim for this PyTorch, unless an earlier run has."""
    root, source = Path(torch.__file__).parent, _HERE / "shim.cpp"
    abi = int(torch.compiled_with_cxx11_abi())
    command = [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *("-std=c++20", "-O1", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={abi}"),
        *(f"-I{_HERE}", f"-I{root / 'include'}", str(source)),
        *(str(_LIBRARY), str(root / "lib" / "libc10.so")),
    ]
    key = sha256(repr((torch.__version__, command)).encode())
    key.update(source.read_bytes() + (_HERE / "fencepool.h").read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fencepool")
    built = cache / f"shim-{key.hexdigest()[:16]}.so"
    if built.exists():
        return built
    advice = "CXX names the C++ compiler, and XDG_CACHE_HOME the folder for its output"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        # The ranks of a job may all get here at once, so each renames a whole file into place.
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            output = Path(scratch, built.name)
            subprocess.run([*command, "-o", output], check=True, capture_output=True, text=True)
            output.replace(built)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", None) or error
        raise RuntimeError(f"fencepool: cannot compile the shim ({advice}): {cause}") from None
    return built
