"""PE libraries and COFF objects, for Windows."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lief

from tvmpack.toolchain.binaries.facts import Binary

_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
_IS_DLL, _NO_EXECUTE = 0x2000, 0x100
_SYMBOL = struct.Struct("<8sIhHBB")
_EXTERNAL, _WEAK = 2, 105


def read_library(path: Path) -> Binary:
    file = _parse(lief.PE, path)
    exports = file.get_export().entries if file.has_exports else []
    return Binary(
        system="windows",
        architecture=_architecture(file),
        is_library=bool(file.header.characteristics & _IS_DLL),
        symbols=frozenset(entry.name for entry in exports),
        libraries=tuple(sorted({library.name for library in file.imports})),
        page_size=file.optional_header.section_alignment,
        executable_stack=not file.optional_header.dll_characteristics & _NO_EXECUTE,
    )


def read_object(path: Path) -> Binary:
    file = _parse(lief.COFF, path)
    # Constants, pointers and weak symbols' bodies have made-up names that never clash.
    names = {name for name in _defined(file, path.read_bytes()) if not re.search(r"@|^\.", name)}
    return Binary("windows", _architecture(file), False, symbols=frozenset(names))


def _defined(file: Any, content: bytes) -> Iterator[str]:
    """LIEF loses a name that is stored as the end of a longer one."""
    position = file.header.pointerto_symbol_table
    strings = position + file.header.nb_symbols * _SYMBOL.size
    while position < strings:
        name, _, section, _, storage, extra_records = _SYMBOL.unpack_from(content, position)
        position += (1 + extra_records) * _SYMBOL.size
        if storage == _WEAK or (storage == _EXTERNAL and section > 0):
            if name[0] == 0:
                start = strings + int.from_bytes(name[4:], "little")
                name = content[start : content.index(0, start)]
            yield name.rstrip(b"\0").decode(errors="replace")


def make_private(path: Path) -> None:
    """An object asks for its exports with linker options, which are text in a section."""
    content = bytearray(path.read_bytes())
    file = _parse(lief.COFF, path)
    for section in file.sections:
        if section.name == ".drectve":
            place = slice(section.pointerto_raw_data, section.pointerto_raw_data + section.size)
            content[place] = re.sub(rb"-export:\S+", lambda m: b" " * len(m[0]), content[place])
    path.write_bytes(content)


def _architecture(file: Any) -> str:
    name: str = file.header.machine.name.lower()
    return _ARCHITECTURES.get(name, name)


def _parse(module: Any, path: Path) -> Any:
    lief.logging.disable()
    file = module.parse(str(path))
    if file is None:
        raise ValueError("it is damaged")
    return file
