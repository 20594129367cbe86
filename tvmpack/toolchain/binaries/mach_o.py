"""Mach-O files, for macOS."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import lief

from tvmpack.toolchain.binaries.facts import Binary

_EXTERNAL, _KIND, _PRIVATE, _DEBUG = 0x01, 0x0E, 0x10, 0xE0  # bits of a symbol's type
_SYMBOL_BYTES, _TYPE_OFFSET = 16, 4
_LOOKED_UP_AT_LOAD = -2
_LINKERS_OWN = {"__mh_dylib_header", "___dso_handle"}


def read(path: Path) -> Binary:
    file = _parse(path)
    architecture = file.header.cpu_type.name.lower().replace("arm64", "aarch64")
    if file.header.file_type.name != "DYLIB":
        defined = {s.name.removeprefix("_") for s in file.symbols if _is_global(s.raw_type)}
        return Binary("macos", architecture, False, symbols=frozenset(defined))
    exported = {symbol.name for symbol in file.exported_symbols} - _LINKERS_OWN
    libraries = [item.name for item in file.libraries if item.command.name != "ID_DYLIB"]
    loose = {b.symbol.name for b in file.bindings if b.library_ordinal == _LOOKED_UP_AT_LOAD}
    return Binary(
        system="macos",
        architecture=architecture,
        is_library=True,
        symbols=frozenset(name.removeprefix("_") for name in exported),
        libraries=tuple(sorted(libraries)),
        unbound=tuple(sorted(name.removeprefix("_") for name in loose)),
        oldest_system=tuple(file.build_version.minos[:2]) if file.has_build_version else (),
        page_size=math.gcd(*(n for s in file.segments for n in (s.virtual_address, s.file_offset))),
        executable_stack=not file.has_nx_stack,
    )


def make_private(path: Path) -> None:
    table, content = _parse(path).symbol_command, bytearray(path.read_bytes())
    for number in range(table.numberof_symbols):
        position = table.symbol_offset + number * _SYMBOL_BYTES + _TYPE_OFFSET
        if _is_global(content[position]):
            content[position] |= _PRIVATE
    path.write_bytes(content)


def _is_global(bits: int) -> bool:
    return bool(bits & _EXTERNAL and bits & _KIND and not bits & _DEBUG)


def _parse(path: Path) -> Any:
    lief.logging.disable()
    file = lief.parse(path)
    if file is None:
        raise ValueError("it is damaged")
    return file
