"""What a schedule needs to know about a CPU."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from tvmpack.dtypes import itemsize

KB = 1024


@dataclass(frozen=True)
class Machine:
    vector_bytes: int
    registers: int
    fused_multiply_add: bool
    l2_bytes: int  # of one core, at the small end of what such CPUs have
    # Its multiply-add takes a scalar from a register, so each row of a tile occupies one more.
    multiplies_by_lane: bool = False

    def lanes(self, dtype: str) -> int:
        return max(self.vector_bytes // max(itemsize(dtype), 4), 1)


def machine_for(architecture: str, features: Collection[str]) -> Machine:
    if architecture == "x86_64":
        if "avx512f" in features:
            return Machine(64, 32, True, 1024 * KB)
        return Machine(32 if "avx" in features else 16, 16, "fma" in features, 512 * KB)
    if architecture == "arm":
        return Machine(16, 16, True, 256 * KB, multiplies_by_lane=True)
    if architecture == "riscv64":
        return Machine(16 if "v" in features else 4, 32, True, 256 * KB)
    return Machine(16, 32, True, 512 * KB, multiplies_by_lane=True)
