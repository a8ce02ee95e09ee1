"""Runs a Python program with fencepool as PyTorch's CUDA allocator.

Every Python process that the program starts gets it too, as soon as it imports PyTorch.
"""

import argparse
import json
import os
import re
import sys
from pathlib import Path

from . import _check

_UNITS = {"": 1, "b": 1}
_UNITS |= {f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)}
_UNITS |= {f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)}


def size(text: str) -> int:
    found = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?([a-z]*)", text.strip().lower())
    if not found or found[2] not in _UNITS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512MiB, 8GiB or 1.5GB")
    return int(float(found[1]) * _UNITS[found[2]])


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m fencepool_torch",
        usage="%(prog)s [OPTION...] (SCRIPT | -m MODULE | -c CODE) [ARGUMENT...]",
        description=__doc__,
        allow_abbrev=False,
    )
    parser.add_argument("--budget", type=size, metavar="SIZE", help="the most for each device")
    parser.add_argument(
        "--timeout", type=float, default=60, metavar="SECONDS", help="the longest wait for memory"
    )
    parser.add_argument("--slabs", action="store_const", const=True, help="cudaMalloc, not pages")
    for flag in ("-m", "-c"):
        parser.add_argument(flag, nargs=argparse.REMAINDER, help="as for python")
    parser.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args()
    # The program's own words are taken from the end as they are, since argparse drops a `--`.
    ours, words = 0, sys.argv[1:]
    while ours < len(words) and words[ours].startswith("--") and words[ours] != "--":
        ours += 2 if words[ours] in ("--budget", "--timeout") else 1
    program = words[ours:]
    if not program:
        parser.error("name a script, a module or some code to run")
    try:
        _check(options.budget, options.timeout)
    except ValueError as error:
        parser.error(str(error))
    settings = {"budget": options.budget, "timeout": options.timeout, "slabs": options.slabs}
    paths = [str(Path(__file__).with_name("_startup")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ["FENCEPOOL_TORCH"] = json.dumps(settings)
    # What stood between `python` and `-m`, such as torchrun's -u.
    flags = sys.orig_argv[1 : len(sys.orig_argv) - len(words)]
    flags = flags[:-2] if flags[-2:] == ["-m", __package__] else []
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("this cannot work with -E, -I or -S: call fencepool_torch.install() instead")
    os.execv(sys.executable, [sys.executable, *flags, *program])


if __name__ == "__main__":
    main()
