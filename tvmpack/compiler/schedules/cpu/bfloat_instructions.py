"""The instructions on bfloat16, as inline assembly: TVM cannot give LLVM values of that type.

Pairs of them are held as int32, and single ones as uint16. The products take subnormal numbers for
zero, and so does x86's conversion.
"""

from __future__ import annotations

from tvmpack.compiler.schedules.code import Code, Value, lanes_of, type_name
from tvmpack.compiler.schedules.cpu.machine import Machine

# For an exported tree, halves.h has a macro of each name.
PREFIX = "tvmpack_bfloat16_"

_FOR_X86 = {
    "dot": 'asm sideeffect "vdpbf16ps $3, $2, $0", "=v,0,v,v"',
    "round": 'asm "vcvtneps2bf16 $1, $0", "=v,v"',
}
_FOR_ARM = {
    "dot": 'asm sideeffect "bfdot $0.4s, $2.8h, $3.8h", "=w,0,w,w"',
    **{
        f"dot_lane{i}": f'asm sideeffect "bfdot $0.4s, $2.8h, $3.2h[{i}]", "=w,0,w,w"'
        for i in range(4)
    },
    "blocks": 'asm sideeffect "bfmmla $0.4s, $2.8h, $3.8h", "=w,0,w,w"',
    "round": 'asm "bfcvtn $0.4h, $1.4s", "=w,w"',
}


class Instructions:
    def __init__(self, code: Code, machine: Machine) -> None:
        self._code, self._texts = code, _FOR_X86 if machine.is_x86 else _FOR_ARM

    def dot(self, total: Value, a: Value, b: Value, lane: int | None = None) -> Value:
        """`total`, plus in each lane the two products of the pairs there, or of `b`'s in `lane`."""
        return self._call("dot" if lane is None else f"dot_lane{lane}", "float32", total, a, b)

    def blocks(self, total: Value, rows: Value, columns: Value) -> Value:
        """`total`, as 2 x 2 by rows, plus the product of two rows and two columns of four each."""
        return self._call("blocks", "float32", total, rows, columns)

    def rounded(self, value: Value) -> Value:
        """A register of float32, to the nearest even."""
        return self._call("round", "uint16", value)

    def _call(self, name: str, dtype: str, *operands: Value) -> Value:
        result = type_name(dtype, lanes_of(operands[0]))
        return self._code.assembly(PREFIX + name, self._texts[name], result, *operands)
