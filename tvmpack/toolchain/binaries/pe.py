"""PE libraries and COFF objects, for Windows."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import lief

from tvmpack.toolchain.binaries.facts import Binary

_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
_IS_DLL, _NO_EXECUTE = 0x2000, 0x100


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
    defined = [s for s in file.symbols if s.storage_class.name == "EXTERNAL" and s.section_idx > 0]
    # Constants and pointers that are named after their contents are meant to be shared.
    names = {s.name for s in defined if not re.search(r"@|^\.refptr\.", s.name)}
    return Binary("windows", _architecture(file), False, symbols=frozenset(names))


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
