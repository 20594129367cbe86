"""The instructions on bfloat16, as inline assembly: TVM cannot give LLVM values of that type.

Pairs of them are held as int32, and single ones as uint16. The products take subnormal numbers for
zero, and so does x86's conversion.
"""

from __future__ import annotations

from tvm import tirx

from tvmpack.compiler.schedules.code import Value, lanes_of, type_name

# For an exported tree, halves.h has a macro of each name.
PREFIX = "tvmpack_bfloat16_"

_ASSEMBLY = {
    "x86_64": {
        "dot": 'sideeffect "vdpbf16ps $3, $2, $0", "=v,0,v,v"',
        "round": '"vcvtneps2bf16 $1, $0", "=v,v"',
    },
    "aarch64": {
        "dot": 'sideeffect "bfdot $0.4s, $2.8h, $3.8h", "=w,0,w,w"',
        **{
            f"dot_lane{i}": f'sideeffect "bfdot $0.4s, $2.8h, $3.2h[{i}]", "=w,0,w,w"'
            for i in range(4)
        },
        "blocks": 'sideeffect "bfmmla $0.4s, $2.8h, $3.8h", "=w,0,w,w"',
        "round": '"bfcvtn $0.4h, $1.4s", "=w,w"',
    },
}


def _call(name: str, dtype: str, *operands: Value) -> Value:
    return tirx.call_pure_extern(type_name(dtype, lanes_of(operands[0])), PREFIX + name, *operands)


def dot(total: Value, a: Value, b: Value, lane: int | None = None) -> Value:
    """`total`, plus in each lane the two products of the pairs there, or of `b`'s in `lane`."""
    return _call("dot" if lane is None else f"dot_lane{lane}", "float32", total, a, b)


def blocks(total: Value, rows: Value, columns: Value) -> Value:
    """`total`, as 2 x 2 by rows, plus the product of two rows and two columns of four each."""
    return _call("blocks", "float32", total, rows, columns)


def rounded(value: Value) -> Value:
    """A register of float32, to the nearest even."""
    return _call("round", "uint16", value)


def inline_assembly(architecture: str) -> list[tuple[str, str]]:
    """Patterns in LLVM's text, and what takes their place."""
    return [
        (rf"(call <\d+ x \w+>) @{PREFIX}{name}\b", rf"\1 asm {text}")
        for name, text in _ASSEMBLY.get(architecture, {}).items()
    ]
