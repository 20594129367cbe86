"""A CUDA compiler that asks the cache first."""

from __future__ import annotations

import threading

from tvmpack.compiler import parent
from tvmpack.compiler.cuda.compilers import Compiler
from tvmpack.machine import digest_of


class CachedCompiler:
    """Make it as soon as the compiler is found: what was read until then identifies that."""

    def __init__(self, compiler: Compiler) -> None:
        self.name, self.version = compiler.name, compiler.version
        self.architectures = compiler.architectures
        self._compiler, self._identity = compiler, parent.fingerprint()
        self._cores = threading.Semaphore(parent.cores())

    def compile(self, source: str, architecture: str) -> tuple[bytes, bytes]:
        key = digest_of(repr([self.name, self.version, self._identity, architecture, source]))
        if content := parent.cached([key]).get(key):
            end = 8 + int.from_bytes(content[:8], "little")
            return content[8:end], content[end:]
        with self._cores:
            cubin, ptx = self._compiler.compile(source, architecture)
        parent.keep(key, len(cubin).to_bytes(8, "little") + cubin + ptx)
        return cubin, ptx
