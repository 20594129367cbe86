"""What became of an entry's `precision`, for its manifest."""

from __future__ import annotations

from typing import Any

from tvmpack import dims
from tvmpack.program import Call, Entry, Program


def describe(program: Program, entry: Entry, asked: str) -> dict[str, Any] | None:
    """None for `exact`. Open dimensions are estimated for the share of the multiply-adds."""
    if asked == "exact":
        return None
    rounding = {i: call for i, call in enumerate(entry.calls) if call.rounds_to}
    operands = next((call.rounds_to for call in rounding.values()), None)
    whole = sum(map(_multiply_adds, entry.calls))
    plain = [level.cpu for level in program.levels if not level.multiplies_bfloat16]
    return {
        "asked": asked,
        "operands": operands,
        "calls": list(rounding),
        "share": round(sum(map(_multiply_adds, rounding.values())) / whole, 3) if whole else None,
        "widened_on": plain if operands else [],
        "reason": None if operands else _reason(program, asked, plain),
    }


def _multiply_adds(call: Call) -> int:
    is_product = call.cost and call.cost.arithmetic != "elementwise"
    return dims.estimate(call.cost.operations) // 2 if call.cost and is_product else 0


def _reason(program: Program, asked: str, plain: list[str]) -> str:
    if program.levels and asked != "bf16":
        return "on a CPU only bf16 is faster than float32"
    if plain and len(plain) == len(program.levels):
        return f"bfloat16 is no faster than float32 on {', '.join(plain)}"
    return "none of its products would gain"
