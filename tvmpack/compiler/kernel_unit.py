"""One kernel for one level of CPU, which is one object file."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tvmpack.compiler import kernel_cache
from tvmpack.compiler.choices import Choices
from tvmpack.compiler.levels import Level


@dataclass(frozen=True)
class Unit:
    number: int
    name: str
    symbol: str
    body: Any
    foreign: bool
    level: Level
    choices: Choices
    # The user's Python can change how TVM lowers a foreign kernel, which may name files too.
    surroundings: str = ""

    @cached_property
    def key(self) -> str:
        if not self.foreign:
            return kernel_cache.key_of(self.body, self.level, sorted(self.choices.wanted.items()))
        from tvm.ir import save_json

        # TVM writes a foreign kernel's name into its messages, so that one cannot be renamed.
        return kernel_cache.key_of(self.symbol, save_json(self.body), self.level, self.surroundings)
