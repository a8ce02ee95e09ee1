"""Turns the Rust declarations of a driver into C++ that compiles only if the header agrees."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

PRIMITIVES = {
    "c_char": "char",
    "c_int": "int",
    "c_uchar": "unsigned char",
    "c_uint": "unsigned",
    "c_ulonglong": "unsigned long long",
    "c_void": "void",
    "[c_uchar; 8]": "std::array<unsigned char, 8>",
    "u64": "uint64_t",
    "usize": "size_t",
}


# How each driver's names begin.
NAME = r"(?:hip|cu|CU)\w+"


def c_type(rust: str) -> str:
    """The C++ spelling of a Rust type. The driver's own names are the same in both."""
    rust = rust.strip()
    if rust.startswith("*mut "):
        return c_type(rust[5:]) + "*"
    if rust.startswith("*const "):
        return c_type(rust[7:]) + " const*"
    return PRIMITIVES.get(rust, rust)


def pointer_to(result: str, arguments: str) -> str:
    """The type of a pointer to a function."""
    return f"{c_type(result)} (*)({', '.join(map(c_type, arguments.split(',')))})"


def struct(name: str, body: str) -> Iterator[str]:
    """Declares the struct as Rust lays it out, and compares the two field by field."""
    fields = re.findall(r"pub (?:r#)?(\w+): ([^,]+),", body)
    members = " ".join(f"{c_type(kind)} {field};" for field, kind in fields)
    yield f"struct rust_{name} {{ {members} }};"
    yield f"static_assert(sizeof(rust_{name}) == sizeof({name}));"
    for field, _ in fields:
        yield f"static_assert(offsetof(rust_{name}, {field}) == offsetof({name}, {field}));"


def assertions(source: str) -> Iterator[str]:
    """One or more lines for each declaration."""
    unchecked = len(
        re.findall(rf"^ *(?:pub (?:type|const|struct)|fn) {NAME}", source, re.MULTILINE)
    )
    for name, kind in re.findall(rf"pub type ({NAME}) = ([^;]+);", source):
        unchecked -= 1
        if function := re.fullmatch(r'unsafe extern "C" fn\((.*)\)', kind):
            yield f"static_assert(std::is_same_v<{name}, {pointer_to('c_void', function[1])}>);"
        else:
            yield f"static_assert(sizeof({name}) == sizeof({c_type(kind)}));"
    for name, value in re.findall(rf"pub const ({NAME}): \w+ = (\d+);", source):
        unchecked -= 1
        yield f"static_assert({name} == {value});"
    layouts = r"(?:/// Since HIP (\d+)\..*\n)?#\[repr\(C\)\]\npub struct (\w+) \{([^}]*)\}"
    for since, name, body in re.findall(layouts, source):
        unchecked -= 1
        yield f"#if HIP_VERSION_MAJOR >= {since or 0}"
        yield from struct(name, body)
        yield "#endif"
    for name, arguments, result in re.findall(rf"fn ({NAME})\(([^)]*)\)\s*-> ([^;]+);", source):
        unchecked -= 1
        yield f"std::add_const_t<{pointer_to(result, arguments)}> rust_{name} = &{name};"
    if unchecked:
        sys.exit(f"{unchecked} declarations have a form that this script does not read")


def main() -> None:
    """Prints the C++ for the Rust file and the headers that the command line names."""
    source, *headers = sys.argv[1:]
    # HIP's templates are overloads that would accept any pointer.
    print("#define __HIP_DISABLE_CPP_FUNCTIONS__")
    for header in (*headers, "array", "cstddef", "type_traits"):
        print(f"#include <{header}>")
    print(*assertions(Path(source).read_text(encoding="utf-8")), sep="\n")


if __name__ == "__main__":
    main()
