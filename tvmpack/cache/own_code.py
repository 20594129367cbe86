"""The objects of a library's generated C and of its runtime, by their source."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from tvmpack.cache.shared import Cache
from tvmpack.machine import digest_of
from tvmpack.toolchain.linker import Linker


class OwnCode:
    def __init__(self, linker: Linker, cache: Cache | None = None, tools: Iterable[str] = ()):
        """`tools` are the names of those in the job's key."""
        # Only the bundled compiler as it comes is known to read nothing but its files and ours.
        variables = [name for name in tools if name.startswith("the variable ")]
        is_plain = variables == ["the variable SOURCE_DATE_EPOCH"]
        self._cache = cache if is_plain and not linker.driver.is_customised else None
        self._linker = linker

    def compile(self, name: str, text: str, header_text: str = "", hidden: bool = True) -> Path:
        """`header_text` is all that `text` includes, but for files of tvmpack and the compiler."""
        linker, source = self._linker, self._linker.work / name
        source.write_text(text, "utf-8")
        if not self._cache:
            return linker.compile(source, hidden=hidden)
        key = digest_of(repr([linker.driver.cc[1:], name, hidden, header_text, digest_of(text)]))
        if content := self._cache.get_kernels([key]).get(key):
            compiled = linker.work / f"{name}.o"
            compiled.write_bytes(content)
        else:
            compiled = linker.compile(source, hidden=hidden)
            self._cache.put_kernels({key: compiled.read_bytes()})
        return compiled
