"""The notices that the code inside a package's binaries asks to be shipped with."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from pathlib import Path

from tvmpack import licence
from tvmpack.pack.contents import NOTICES, Contents, Member
from tvmpack.toolchain import bundled

_INTRODUCTION = (
    "These notices cover code that tvmpack and its compilers put into this package. They do not "
    "cover its models, their weights or vendors' libraries, whose own terms apply."
)


def notices(contents: Contents) -> Member:
    sections = [textwrap.fill(_INTRODUCTION, 80)]
    for title, use, text in _parts(contents):
        heading = f"{title}\n{'=' * len(title)}"
        sections.append("\n\n".join([heading, textwrap.fill(use, 80), text.strip("\n")]).rstrip())
    return Member.of(NOTICES, ("\n\n\n".join(sections) + "\n").encode())


def _parts(contents: Contents) -> Iterator[tuple[str, str, str]]:
    """Each one's name, what of it is there, and its licence's text."""
    use = (
        "Its runtime is compiled into the library, and a wheel has a copy of its loader. They "
        "declare the interfaces of DLPack and Apache TVM, which are under the same licence."
    )
    yield "tvmpack", use, licence.file().read_text("utf-8")
    tools = contents.report["tools"]
    is_bundled = str(tools.get("compiler")).startswith("zig ")
    if not is_bundled:
        use = "The library may hold start-up code and helpers of this compiler, on its own terms."
        yield ascii(tools.get("compiler"))[1:-1], use, ""
    if (is_bundled and not contents.bundle.is_static) or _may_have_program(contents):
        yield from _of_bundled_compiler(contents)
    if contents.report["needs"]["gpu"]:
        use = (
            "The kernels may hold code of its device library, and an offload's .cu files bring its "
            "runtime. The CUDA Toolkit's licence agreement gives the terms for distributing those."
        )
        yield "NVIDIA CUDA", use, ""


def _may_have_program(contents: Contents) -> bool:
    """The one from `tvmpack program`, which can have any name."""
    built = contents.bundle.manifest["files"]
    return any(member.executable and member.name not in built for member in contents.members)


def _of_bundled_compiler(contents: Contents) -> Iterator[tuple[str, str, str]]:
    zig, triple = Path(bundled.program()).parent, contents.bundle.triple

    def text(name: str) -> str:
        return (zig / name).read_text("utf-8")

    yield "Zig", "Helpers for arithmetic and strings, where the code needs them.", text("LICENSE")
    use = "Zig's mathematical helpers derive from it, and a static program holds parts of it."
    yield "musl", use, text("lib/libc/musl/COPYRIGHT")
    if triple.system == "windows":
        yield "MinGW-w64", "Start-up code and formatted output.", text("lib/libc/mingw/COPYING")
        notice = text("lib/libc/mingw/gdtoa/gdtoa.c").partition("*/")[0].strip("/*")
        yield "gdtoa", "Conversions of numbers, by way of MinGW-w64.", notice
    if triple.uses_glibc:
        use = (
            "Start-up code and small wrappers, which the Free Software Foundation permits to be "
            "linked and distributed without restriction. The C library itself is the device's."
        )
        yield "glibc", use, ""
