"""Measures condition coverage, as docs/coverage.md describes. `./tasks coverage` runs it."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
OUT = ROOT / "target/coverage"
EXCEPTIONS = ROOT / "testkit/coverage-exceptions.txt"
KERNEL = re.compile(
    r"src/sync/(free_list|indices|inbox|notification|platform|locked|os|shim/real|shim/futex)\.rs"
)
MODELS = ("free_list::", "notification::", "kernel::", "arena::", "static_profile::")


class Span(NamedTuple):
    file: str
    line: int
    column: int
    last_line: int
    last_column: int


# A condition with "true" or "false", or a region of code with "run".
Outcome = tuple[Span, str]


def output(*command: str | Path, cwd: Path = ROOT, **env: str) -> str:
    done = subprocess.run(command, cwd=cwd, env=os.environ | env, stdout=subprocess.PIPE, text=True)
    if done.returncode != 0:
        sys.exit(f"{done.stdout}error: {' '.join(map(str, command))} failed")
    return done.stdout


def build(crate: str, command: str, *packages: str) -> list[Path]:
    """The programs of a cargo command. A generic function counts in the package that uses it."""
    flags = '["-Cinstrument-coverage", "-Zcoverage-options=condition"]'
    cargo = ["cargo", "-Zprofile-rustflags"]
    for package in ("fencepool", *packages):
        cargo += ["--config", f"profile.dev.package.{package}.rustflags={flags}"]
    verb, *rest = command.split()
    cargo += [verb, "--message-format=json-render-diagnostics", *rest]
    text = output(*cargo, cwd=ROOT / crate, RUSTC_BOOTSTRAP="1", CARGO_TARGET_DIR=str(OUT / crate))
    return [Path(it) for line in text.splitlines() if (it := json.loads(line).get("executable"))]


def compiled(name: str, features: str) -> set[Outcome]:
    """What a build that ships has. llvm-cov would omit the conditions of code that nothing uses."""
    mir = OUT / f"{name}.mir"
    build(".", f"rustc --lib {features} -- --emit=mir={mir.relative_to(ROOT)}")
    mapping = r"coverage (Branch|Code) \{.*\} => (src/\S+):(\d+):(\d+): (\d+):(\d+)"
    found = {
        (Span(file, *map(int, place)), side)
        for kind, file, *place in re.findall(mapping, mir.read_text())
        for side in (["true", "false"] if kind == "Branch" else ["run"])
    }
    return {(span, side) for span, side in found if not is_in_assertion(span)}


def counts(program: Path, profile: Path) -> Iterator[tuple[Outcome, int]]:
    """How often each outcome came, in each instance of each function."""
    text = output("llvm-cov", "export", "--skip-expansions", "--instr-profile", profile, program)
    for function in json.loads(text)["data"][0]["functions"]:
        files = [os.path.relpath(name, ROOT) for name in function["filenames"]]
        for *place, true, false, file, _, _ in function["branches"]:
            yield (Span(files[file], *place), "true"), true
            yield (Span(files[file], *place), "false"), false
        for *place, count, file, _, _ in function["regions"]:
            yield (Span(files[file], *place), "run"), count


def reached_by(program: Path, runs: list[list[str]]) -> set[Outcome]:
    print(f"running {program.name}", file=sys.stderr)
    raw, merged = OUT / "raw", OUT / "merged.profdata"
    shutil.rmtree(raw, ignore_errors=True)
    for arguments in runs:
        output(program, *arguments, LLVM_PROFILE_FILE=str(raw / "%m.profraw"))
    output("llvm-profdata", "merge", "--sparse", "-o", merged, *raw.iterdir())
    return {outcome for outcome, count in counts(program, merged) if count}


def run_checks() -> set[Outcome]:
    reached: set[Outcome] = set()
    for tests in build(".", "test --no-run -p fencepool --lib --test it", "fencepool-testkit"):
        reached |= reached_by(tests, [[]])
    for which in ("--bin fencepool-models", "--bin static-models --no-default-features"):
        [models] = build("model", f"build {which}", "fencepool-models")
        listed = output(models, "--list", LLVM_PROFILE_FILE=os.devnull).splitlines()
        names = [line.split()[0] for line in listed if line.startswith(MODELS)]
        reached |= reached_by(models, [["--exact", name] for name in names])
    return reached


@cache
def around(span: Span) -> tuple[str, str]:
    """The source before a span, and in it."""
    lines = (ROOT / span.file).read_bytes().splitlines(keepends=True)
    start = sum(map(len, lines[: span.line - 1])) + span.column - 1
    end = sum(map(len, lines[: span.last_line - 1])) + span.last_column - 1
    source = b"".join(lines)
    return source[:start].decode(), source[start:end].decode()


def is_in_assertion(span: Span) -> bool:
    return re.search(r"debug_assert\w*!\([^;{}]*\Z", around(span)[0]) is not None


def names_of(outcomes: set[Outcome]) -> dict[str, Outcome]:
    """The conditions' outcomes, by the names that the exceptions have, with no line number."""
    names, seen = {}, Counter[str]()
    for span, side in sorted(it for it in outcomes if it[1] != "run"):
        before, text = around(span)
        function = re.findall(r"\bfn (\w+)[<(]", before)[-1]
        name = f"{span.file}: {function}: never {side}: {' '.join(text.split())}"
        seen[name] += 1
        names[name if seen[name] == 1 else f"{name} #{seen[name]}"] = (span, side)
    return names


def read_exceptions() -> list[str]:
    names, reason = [], ""
    for line in EXCEPTIONS.read_text().splitlines():
        if not line.startswith(" "):
            reason = "" if line.startswith("#") else line
        elif reason:
            names.append(line.strip())
        else:
            sys.exit(f"error: an exception has no reason above it: {line.strip()}")
    return names


def main() -> None:
    # Either would replace the flags in model/.cargo/config.toml.
    for name in ("RUSTFLAGS", "CARGO_ENCODED_RUSTFLAGS"):
        os.environ.pop(name, None)
    listed = read_exceptions()
    static = compiled("static", "--no-default-features")
    library = compiled("std", "") | static
    kernel = {it for it in library if KERNEL.fullmatch(it[0].file)}
    reached, held = run_checks(), names_of(kernel | static)
    excepted = {held[name] for name in listed if name in held} - reached

    print("| layer | outcomes | reached | excepted | neither | regions | run |")
    print("|---|---:|---:|---:|---:|---:|---:|")
    for layer, has in ("kernel", kernel), ("static profile", static), ("whole library", library):
        regions = {it for it in has if it[1] == "run"}
        sides = has - regions
        parts = sides, sides & reached, sides & excepted, sides - reached - excepted
        print("|", layer, *(f"| {len(it):,}" for it in (*parts, regions, regions & reached)), "|")

    errors = [f"listed, but not in the source:\n  {name}" for name in listed if name not in held]
    for name, outcome in held.items():
        if (outcome in reached) == (name in listed):
            fault = "listed, but reached" if name in listed else "neither reached nor listed"
            errors.append(f"{outcome[0].file}:{outcome[0].line}: {fault}:\n  {name}")
    if errors:
        sys.exit("\n".join(f"error: {error}" for error in errors))


if __name__ == "__main__":
    main()
