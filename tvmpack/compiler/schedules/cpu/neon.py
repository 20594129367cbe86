"""NEON's multiply-adds, as inline assembly that stays in the order in which it is written.

Left to itself, LLVM puts each load just before its first use, which stalls in-order cores. For
ARMv7 it also reorders a tile until its registers spill, and splits each multiply-add in two.
"""

from __future__ import annotations

from tvmpack.compiler.schedules.code import Value
from tvmpack.compiler.schedules.cpu.scope import Scope

FUNCTION = "tvmpack_multiply_add_lane"
# Those on integers. For an exported tree, dots.h has a macro of each name.
ON_WORDS = "tvmpack_neon_"

# Each takes and gives four int32, whatever it sees in them. For AArch64, and for ARMv7.
_FRESH, _ADDING = "=w,w,w", "=w,0,w,w"
_ON_WORDS = {
    "multiply_low": (_FRESH, "smull $0.8h, $1.8b, $2.8b", "vmull.s8 ${0:q}, ${1:e}, ${2:e}"),
    "multiply_high": (_FRESH, "smull2 $0.8h, $1.16b, $2.16b", "vmull.s8 ${0:q}, ${1:f}, ${2:f}"),
    "multiply_add_low": (_ADDING, "smlal $0.8h, $2.8b, $3.8b", "vmlal.s8 ${0:q}, ${2:e}, ${3:e}"),
    "multiply_add_high": (
        _ADDING,
        "smlal2 $0.8h, $2.16b, $3.16b",
        "vmlal.s8 ${0:q}, ${2:f}, ${3:f}",
    ),
    "add_long": ("=w,0,w", "sadalp $0.4s, $2.8h", "vpadal.s16 ${0:q}, ${2:q}"),
    "add_neighbours": (
        "=&w,w,w",
        "addp $0.4s, $1.4s, $2.4s",
        "vpadd.i32 ${0:e}, ${1:e}, ${1:f}; vpadd.i32 ${0:f}, ${2:e}, ${2:f}",
    ),
    **{f"lane{i}": (_ADDING, f"sdot $0.4s, $2.16b, $3.4b[{i}]", "") for i in range(4)},
}


def multiply_add_lane(
    scope: Scope, total: Value, vector: Value, factors: Value, lane: int
) -> Value:
    """`total + vector * factors[lane]`, on four float32 each."""
    if scope.machine.is_armv7:
        half = "e" if lane < 2 else "f"
        text = _in_order(f"vmla.f32 ${{0:q}}, ${{2:q}}, ${{3:{half}}}[{lane % 2}]", "=w,0,w,t")
    else:
        text = _in_order(f"fmla $0.4s, $2.4s, $3.s[{lane}]", _ADDING)
    return scope.code.assembly(f"{FUNCTION}{lane}", text, "float32x4", total, vector, factors)


def on_words(scope: Scope, name: str, *operands: Value) -> Value:
    constraints, for_aarch64, for_armv7 = _ON_WORDS[name]
    text = _in_order(for_armv7 if scope.machine.is_armv7 else for_aarch64, constraints)
    return scope.code.assembly(ON_WORDS + name, text, "int32x4", *operands)


def _in_order(instruction: str, constraints: str) -> str:
    return f'asm sideeffect "{instruction}", "{constraints}"'
