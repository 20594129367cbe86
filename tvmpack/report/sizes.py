"""Give numbers to sizes that a bundle states as text, such as "4 * max(n, 16)"."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Mapping
from functools import lru_cache

_FUNCTIONS: dict[object, Callable[..., int]] = {
    "min": min,
    "max": max,
    "floordiv": lambda dividend, divisor: dividend // max(divisor, 1),
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}


def value(size: int | str, dims: Mapping[str, int]) -> int | None:
    """None for one that depends on the data."""
    text = str(size)
    if dims:
        # A model may call a dimension anything, even "past + 1".
        names = "|".join(map(re.escape, sorted(dims, key=len, reverse=True)))
        name = rf"(?<![^ (-])(?:{names})(?![^ ),])"
        text = re.sub(name, lambda match: str(dims[match[0]]), text)
    return _of_text(text)


@lru_cache(maxsize=1 << 12)
def _of_text(text: str) -> int | None:
    try:
        number = _of_node(ast.parse(text, mode="eval").body)
    # Python's parser raises MemoryError for what is nested too deeply.
    except (SyntaxError, KeyError, TypeError, ValueError, RecursionError, MemoryError):
        return None
    return number if abs(number) < 1 << 63 else None


def _of_node(node: ast.expr) -> int:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -_of_node(operand)
        case ast.BinOp(left, operation, right):
            return _FUNCTIONS[type(operation)](_of_node(left), _of_node(right))
        case ast.Call(ast.Name(name), arguments):
            return _FUNCTIONS[name](*map(_of_node, arguments))
    raise ValueError("no size")
