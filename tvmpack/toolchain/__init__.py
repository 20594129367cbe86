"""C toolchains: the bundled one and users' own."""

from tvmpack.toolchain.linker import Linker

__all__ = ["Linker"]
