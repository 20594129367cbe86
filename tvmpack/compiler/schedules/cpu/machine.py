"""What a schedule needs to know about a CPU."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from tvmpack.compiler.ir.contraction import PANEL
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
    # How many registers one instruction of a tile works on: RISC-V's LMUL.
    register_group: int = 1
    unroll: int = 4  # steps of the depth in one turn of a tile's loop
    prefetches: bool = True  # whether it can fetch into the second-level cache alone
    is_armv7: bool = False
    is_x86: bool = False
    converts_float16: bool = False
    # How many 32-bit lanes one instruction takes dot products in, or 0 where there is none.
    pair_lanes: int = 0  # of two int16
    byte_lanes: int = 0  # of two bytes in each half, which saturate
    quad_lanes: int = 0  # of four bytes
    bfloat_lanes: int = 0  # of two bfloat16

    def lanes(self, dtype: str) -> int:
        return max(self.vector_bytes // max(itemsize(dtype), 4), 1)


def _x86(features: Collection[str]) -> Machine:
    if "avx512f" in features:
        machine = Machine(64, 32, True, 1024 * KB)
    else:
        machine = Machine(32 if "avx" in features else 16, 16, "fma" in features, 512 * KB)
    pairs = 16 if "avx512bw" in features else 8 if {"avx2", "avx512f"} & {*features} else 4
    return replace(
        machine,
        converts_float16=machine.fused_multiply_add,  # F16C came no later than FMA
        is_x86=True,
        pair_lanes=pairs,
        byte_lanes=pairs if pairs > 4 or "ssse3" in features else 0,
        quad_lanes=16 if "avx512vnni" in features else 8 if "avxvnni" in features else 0,
        # Intel's CPUs with AMX run it at half the speed of float32.
        bfloat_lanes=16 if "avx512bf16" in features and "amx-bf16" not in features else 0,
    )


def machine_for(architecture: str, features: Collection[str]) -> Machine:
    if architecture == "x86_64":
        return _x86(features)
    if architecture == "aarch64":
        arm = Machine(16, 32, True, 512 * KB, multiplies_by_lane=True, converts_float16=True)
        quads, bfloats = (4 * (feature in features) for feature in ("dotprod", "bf16"))
        return replace(arm, quad_lanes=quads, bfloat_lanes=bfloats)
    # With fewer registers than there are, LLVM has room to load ahead without spilling.
    scalar = Machine(4, 24, True, 256 * KB, unroll=1, prefetches=False)
    if architecture == "arm":
        neon = Machine(16, 16, True, 256 * KB, multiplies_by_lane=True, prefetches=False)
        return replace(neon if "neon" in features else replace(scalar, registers=16), is_armv7=True)
    if "v" not in features:
        return scalar
    # The code is right on any vector length from the known one up, and uses that much of it.
    size = max(size for size in (16, 32, 64) if f"zvl{8 * size}b" in features)
    group = 4 * PANEL // size  # one instruction spans a panel of the weights
    unroll = 2 if group == 4 else 4  # with more, LLVM copies sums between the eight groups
    return Machine(size, 32, True, 256 * KB, register_group=group, unroll=unroll, prefetches=False)
