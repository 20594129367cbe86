"""Put a shared ELF library inside a static program, for a machine that has no musl loader.

The library's image becomes one section, byte for byte, with each relocation spelt as a reference
that the linker resolves against its own static musl. So the bundle's own code is what runs.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from tvmpack.emit import c_text
from tvmpack.errors import BundleError

# The types of relocation that store an address: the image's own, a symbol's plus an addend, and
# a symbol's alone.
_RELOCATIONS = {
    "EM_X86_64": (8, 1, (6, 7)),
    "EM_AARCH64": (1027, 257, (1025, 1026)),
    "EM_ARM": (23, 2, (21, 22)),
    "EM_RISCV": (3, 2, (5,)),
}
_PAGE = 4096  # AArch64 code finds its data by page


def write_assembly(library: Path, functions: Sequence[str], work: Path) -> Path:
    """A source file that holds the library, and lists `functions` in `linked_functions`."""
    source = work / "embedded.s"
    try:
        with library.open("rb") as file:
            lines = list(_lines(ELFFile(file), functions, work / "image.bin"))
    except (ELFError, KeyError, StopIteration, RuntimeError, ValueError) as error:
        raise BundleError(
            f"{library} cannot be run without musl's loader: {error}",
            remedy="Install musl for its architecture, or build the bundle again.",
        ) from None
    source.write_text("\n".join(lines) + "\n")
    return source


def _lines(elf: Any, functions: Sequence[str], image_path: Path) -> Iterator[str]:
    if any(elf.iter_segments("PT_TLS")):
        raise ValueError("it has thread-local variables")
    segments = list(elf.iter_segments("PT_LOAD"))
    image = bytearray(max(part["p_vaddr"] + part["p_memsz"] for part in segments))
    for part in segments:
        image[part["p_vaddr"] : part["p_vaddr"] + part["p_filesz"]] = part.data()
    image_path.write_bytes(image)
    symbols = list(next(elf.iter_sections("SHT_DYNSYM")).iter_symbols())
    dynamic = next(elf.iter_segments("PT_DYNAMIC"))
    size, word = elf.elfclass // 8, f".{elf.elfclass // 8}byte"
    addresses = dict(_relocated(elf, dynamic, symbols, image))

    for symbol in symbols:
        if symbol["st_shndx"] == "SHN_UNDEF" and symbol["st_info"]["bind"] == "STB_WEAK":
            yield f".weak {_address(symbol)}"
    # Writable and executable at once, since its code and data must keep their distance.
    yield f'.section .bundle, "awx", %progbits\n.balign {_PAGE}\n.Limage:'
    at = 0
    for offset in [*sorted(addresses), len(image)]:
        if offset > at:
            yield f".incbin {c_text.string(str(image_path))}, {at}, {offset - at}"
        if offset in addresses:
            yield f"{word} {addresses[offset]}"
        at = offset + size

    tags = {tag["d_tag"]: tag["d_val"] for tag in dynamic.iter_tags()}
    start = tags.get("DT_INIT_ARRAY", 0)
    yield f'.section .init_array, "aw", %init_array\n.balign {size}'
    for offset in range(start, start + tags.get("DT_INIT_ARRAYSZ", 0), size):
        yield f"{word} {addresses[offset]}"

    defined = {symbol.name: symbol for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}
    yield f".data\n.balign {size}\n.globl linked_functions\nlinked_functions:"
    for name in functions:
        if name not in defined:
            raise ValueError(f"it has no function {name}")
        yield f"{word} {_address(defined[name])}"
    yield '.section .note.GNU-stack, "", %progbits'


def _relocated(
    elf: Any, dynamic: Any, symbols: Sequence[Any], image: bytearray
) -> Iterator[tuple[int, str]]:
    """Each place in the image that holds an address, with that address in assembly."""
    relative, absolute, slots = _RELOCATIONS[elf["e_machine"]]
    for table in dynamic.get_relocation_tables().values():
        for relocation in table.iter_relocations():
            entry, offset = relocation.entry, relocation["r_offset"]
            kind = entry.get("r_info_type", relative)  # packed ones have no type
            stored = image[offset : offset + elf.elfclass // 8]
            implied = 0 if kind in slots else int.from_bytes(stored, "little", signed=True)
            addend = entry.get("r_addend", implied)
            if kind == relative:
                yield offset, f".Limage{addend:+}"
            elif kind == absolute or kind in slots:
                yield offset, f"{_address(symbols[entry['r_info_sym']])}{addend:+}"
            elif kind != 0:
                raise ValueError(f"it has a relocation of type {kind}")


def _address(symbol: Any) -> str:
    if symbol["st_shndx"] != "SHN_UNDEF":
        return f".Limage+{symbol['st_value']}"
    if not re.fullmatch(r"[A-Za-z_]\w*", symbol.name, re.ASCII):
        raise ValueError(f"it needs the symbol {symbol.name!r}")
    return f'"{symbol.name}"'
