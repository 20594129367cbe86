"""What is known of an object or a library, whatever its format."""

from __future__ import annotations

from dataclasses import dataclass, field

from tvmpack.triple import Version


@dataclass(frozen=True)
class Binary:
    """A fact that the file or its format does not have keeps its default."""

    system: str
    architecture: str
    is_library: bool
    float_abi: str = "hard"
    # A library's exports, or an object's global definitions, as C spells them.
    symbols: frozenset[str] = frozenset()
    soname: str = ""
    libraries: tuple[str, ...] = ()
    # The symbols that it uses and that are not tied to one of those libraries.
    unbound: tuple[str, ...] = ()
    glibc: dict[str, Version] = field(default_factory=dict)  # for each symbol from there
    oldest_system: Version = ()
    page_size: int = 0  # the largest that it can be loaded with
    executable_stack: bool = False
    text_relocations: bool = False
