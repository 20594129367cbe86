"""Read what a toolchain made, and refuse whatever would fail only on the device."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tvmpack.emit import RUNTIME_FOLDER
from tvmpack.emit.needs import Needs
from tvmpack.errors import first_few
from tvmpack.toolchain import binaries
from tvmpack.toolchain.binaries import Binary
from tvmpack.toolchain.driver import Driver
from tvmpack.triple import Triple, version_text

# The parts of each system's C library.
SYSTEM_LIBRARIES = {
    "linux": r"lib(c|m|dl|rt|pthread)\.so(\.\d)?|libc\.musl-\w+\.so\.1|ld-linux[\w-]*\.so\.\d",
    "macos": r"/usr/lib/libSystem\.B\.dylib",
    "windows": r"(?i)(kernel32|ntdll|msvcrt|ucrtbase|api-ms-win-[\w-]+)\.dll",
}


class Fault(NamedTuple):
    problem: str
    remedy: str


def page_size(triple: Triple) -> int:
    """The largest page that the target may have. Android on x86-64 has 16 KB."""
    if triple.system == "linux":
        return 16384 if triple.architecture == "x86_64" else 65536
    return 16384 if (triple.system, triple.architecture) == ("macos", "aarch64") else 4096


def read(driver: Driver, path: Path, what: str, with_symbols: bool = True) -> Binary:
    remedy = f'Check "cc" and the flags{driver.fallback}'
    if not path.is_file():
        raise driver.error(f"its compiler wrote no {what}", remedy)
    try:
        return binaries.read(path, with_symbols)
    except ValueError as reason:
        problem = f"the {what} that its compiler wrote cannot be read: {reason}"
        raise driver.error(problem, remedy) from None


def mismatch(triple: Triple, binary: Binary) -> tuple[str, str] | None:
    """What the target is and what the file is, if their machines or calling conventions differ."""
    if binary.architecture != triple.architecture:
        return triple.architecture, binary.architecture
    if binary.system != triple.system:
        return triple.system, binary.system
    if binary.float_abi != "hard":
        return "the hard-float ABI", f"the {binary.float_abi}-float ABI"
    return None


def check_objects(driver: Driver, objects: Sequence[Path]) -> None:
    """Some linkers join objects of different float ABIs without a word."""
    for path in objects:
        if differing := mismatch(driver.triple, read(driver, path, "object", with_symbols=False)):
            problem = "it is for {}, but {name} is for {}".format(*differing, name=path.name)
            remedy = "Check the target's options and the toolchain's flags."
            raise driver.error(problem, remedy)


def check_library(
    driver: Driver, path: Path, exports: Collection[str], flags: Sequence[str], command: str
) -> Needs:
    """`flags` are the ones that may name more libraries; `command` is the link, for messages."""
    binary = read(driver, path, "library")
    faults = [
        *_machine_faults(driver.triple, binary),
        *_library_faults(driver.triple, binary, flags),
        *_glibc_faults(driver, binary),
        *_export_faults(binary, exports),
        *path_faults(driver, path),
    ]
    refuse(driver, faults, command)
    return Needs(
        binary.libraries,
        binary.float_abi,
        page_size(driver.triple),
        version_text(max(binary.glibc.values())) if binary.glibc else None,
        version_text(binary.oldest_system) or None,
    )


def refuse(driver: Driver, faults: Sequence[Fault], command: str) -> None:
    if faults:
        problems = "; ".join(fault.problem for fault in faults)
        remedies = "\n".join(dict.fromkeys(fault.remedy for fault in faults))
        raise driver.error(f"its library fails the audit: {problems}", remedies, command)


def path_faults(driver: Driver, path: Path) -> Iterator[Fault]:
    # A sanitizer's reports name the source files, and such a library is not for shipping.
    content = b"" if is_sanitized(driver.flags) else path.read_bytes()
    for folder in (driver.work, RUNTIME_FOLDER):
        if os.fsencode(folder) in content:
            yield Fault(f"it holds the build path {folder}", "Remove the flag that records it.")


def listed(names: Collection[str]) -> str:
    return first_few(sorted(names), 5)


def _machine_faults(triple: Triple, binary: Binary) -> Iterator[Fault]:
    remedy = "Remove the flag, or the compiler's wrapper, that causes this."
    if differing := mismatch(triple, binary):
        yield Fault("it should be for {}, but is for {}".format(*differing), remedy)
    if not binary.is_library:
        yield Fault("it is not a shared library", remedy)
    elif binary.page_size < page_size(triple):
        sizes = f"{binary.page_size // 1024} KB, not {page_size(triple) // 1024} KB"
        yield Fault(f"it is aligned for pages of {sizes}", remedy)
    if binary.executable_stack:
        yield Fault("it asks for an executable stack", remedy)
    if binary.text_relocations:
        yield Fault("its code must be patched at load", "Compile everything in it with -fPIC.")


def _library_faults(triple: Triple, binary: Binary, flags: Sequence[str]) -> Iterator[Fault]:
    system = SYSTEM_LIBRARIES[triple.system]
    extra = [name for name in binary.libraries if not re.fullmatch(system, name)]
    for name in extra:
        if "/" in name and triple.system == "linux":
            remedy = "Give that library a soname, or link it with -L and -l."
            yield Fault(f"it needs {name} by its path on this machine", remedy)
        elif not _is_asked_for(name, flags):
            remedy = 'If the device has it, name it with -l in "ldflags".'
            yield Fault(f"it needs {name}, which is not part of the C library", remedy)
    # Only glibc and macOS tie each symbol to a library. Elsewhere the linker has checked them.
    certain = triple.system == "macos" or (triple.uses_glibc and not extra)
    if binary.unbound and certain and not is_sanitized(flags):
        remedy = 'Add the library that has them to "ldflags".'
        yield Fault(f"nothing defines {listed(binary.unbound)}", remedy)


def is_sanitized(flags: Sequence[str]) -> bool:
    return any(flag.startswith("-fsanitize=") for flag in flags)


def _is_asked_for(library: str, flags: Sequence[str]) -> bool:
    def stem(file: str) -> str:
        name = os.path.basename(file).lower().removeprefix("lib")
        return re.sub(r"(-\d[\d.]*)?(\..*)?$", "", name, count=1)

    words = [word for flag in flags for word in flag.split(",")]
    named = {stem(re.sub(r"^-l:?", "", word)) for word in words}
    if is_sanitized(flags):
        named |= {"asan", "tsan", "ubsan", "lsan"}
    return stem(library) in named


def _glibc_faults(driver: Driver, binary: Binary) -> Iterator[Fault]:
    floor = driver.target.glibc
    if floor and (newer := {name: v for name, v in binary.glibc.items() if v > floor}):
        needed = version_text(max(newer.values()))
        problem = f'it needs glibc {needed} for {listed(newer)}, but "glibc" is '
        remedy = f'Use a sysroot with that glibc, raise "glibc"{driver.fallback}'
        yield Fault(problem + version_text(floor), remedy)


def _export_faults(binary: Binary, exports: Collection[str]) -> Iterator[Fault]:
    remedy = "Remove the flag that changes which symbols are exported."
    # Older linkers export their markers of sections whatever the version script says.
    markers = r"_init|_fini|_e(data|nd)|_+bss_(start|end)_*|__end__"
    if extra := {s for s in binary.symbols - set(exports) if not re.fullmatch(markers, s)}:
        yield Fault(f"it exports {listed(extra)}", remedy)
    if missing := set(exports) - binary.symbols:
        yield Fault(f"it does not export {listed(missing)}", remedy)
