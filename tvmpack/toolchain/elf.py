"""Facts about a linked file."""

from __future__ import annotations

from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile


def architecture(path: Path) -> str:
    with path.open("rb") as file:
        try:
            return str(ELFFile(file)["e_machine"]).removeprefix("EM_").lower()
        except ELFError:
            return "a system that does not use ELF"


def needed_libraries(path: Path) -> list[str]:
    with path.open("rb") as file:
        segments = ELFFile(file).iter_segments("PT_DYNAMIC")
        return sorted(tag.needed for segment in segments for tag in segment.iter_tags("DT_NEEDED"))
