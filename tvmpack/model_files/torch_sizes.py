"""Read the sizes and conditions that PyTorch writes as Python or SymPy, without running them."""

from __future__ import annotations

import ast
import functools
import operator
import re
from collections.abc import Callable, Mapping

from tvmpack import dims
from tvmpack.dims import Dim, Shape

# Python's parser raises the last two for what is nested too deeply.
_SIGNS_OF_OTHER_TEXT = (SyntaxError, ValueError, LookupError, RecursionError, MemoryError)


class Unreadable(Exception):
    """The text uses more than integer arithmetic on the inputs' sizes."""


def _divided(a: Dim, b: Dim) -> Dim:
    if not dims.at_most(0, b):
        raise ValueError
    return a // b


def _remainder(a: Dim, b: Dim) -> Dim:
    return a - _divided(a, b) * b


def _power(a: Dim, b: Dim) -> Dim:
    if not isinstance(b, int) or not 0 <= b <= 8:
        raise ValueError
    return dims.product([a] * b)


# By the lower-case name of Python's node or of SymPy's class. More operands are taken in turn.
_ARITHMETIC: dict[str, Callable[[Dim, Dim], Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    **dict.fromkeys(["mul", "mult"], operator.mul),
    **dict.fromkeys(["floordiv", "cleandiv"], _divided),
    **dict.fromkeys(["mod", "pythonmod"], _remainder),
    "pow": _power,
    **dict.fromkeys(["min", "sym_min"], dims.minimum),
    **dict.fromkeys(["max", "sym_max"], dims.maximum),
}
# A condition is a number that is negative where it does not hold.
_CONDITIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "lte": lambda a, b: b - a,
    "lt": lambda a, b: b - a - 1,
    "gte": lambda a, b: a - b,
    "gt": lambda a, b: a - b - 1,
    "eq": lambda a, b: dims.minimum(a - b, b - a),
    **dict.fromkeys(["noteq", "ne"], lambda a, b: dims.maximum(a - b, b - a) - 1),
}
_LOGICAL: dict[str, Callable[[Dim, Dim], Dim]] = {
    **dict.fromkeys(["and", "bitand"], dims.minimum),
    **dict.fromkeys(["or", "bitor"], dims.maximum),
}


def size(text: str, symbols: Mapping[str, Dim]) -> Dim:
    try:
        return _Reader(symbols, {}).number(ast.parse(text, mode="eval").body)
    except _SIGNS_OF_OTHER_TEXT:
        raise Unreadable(text) from None


def margin(condition: str, symbols: Mapping[str, Dim], inputs: Mapping[str, Shape]) -> Dim:
    """A number that is at least 0 exactly where the condition holds."""
    try:
        return _Reader(symbols, inputs).margin(ast.parse(condition, mode="eval").body)
    except _SIGNS_OF_OTHER_TEXT:
        raise Unreadable(condition) from None


class _Reader:
    def __init__(self, symbols: Mapping[str, Dim], inputs: Mapping[str, Shape]) -> None:
        self._symbols, self._inputs = symbols, inputs

    def margin(self, node: ast.expr) -> Dim:
        match node:
            case ast.Constant(bool(holds)):
                return holds - 1
            case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
                return -1 - self.margin(operand)
        name, operands = _operation(node)
        if name in _LOGICAL:
            return functools.reduce(_LOGICAL[name], map(self.margin, operands))
        a, b = map(self.number, operands)
        return _CONDITIONS[name](a, b)

    def number(self, node: ast.expr) -> Dim:
        match node:
            case ast.Constant(int(value)):
                return value
            case ast.Name(name) | ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
                return self._symbols[name]
            case ast.Call(ast.Name("Integer"), [operand]):
                return self.number(operand)
            case ast.UnaryOp(ast.USub(), operand):
                return -self.number(operand)
            case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int(axis))):
                return self._shape(tensor)[axis]
            case ast.Subscript(ast.Call(ast.Attribute(tensor, "stride")), ast.Constant(int(axis))):
                return dims.product(self._shape(tensor)[axis + 1 :])
        name, operands = _operation(node)
        return functools.reduce(_ARITHMETIC[name], map(self.number, operands))

    def _shape(self, tensor: ast.expr) -> Shape:
        """L['boxes'][0] is the input that PyTorch calls boxes_0."""
        words = re.findall(r"\w+", ast.unparse(tensor).lower())[1:]
        return self._inputs["_".join(words)]


def _operation(node: ast.expr) -> tuple[str, list[ast.expr]]:
    match node:
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return type(op).__name__.lower(), [left, right]
        case ast.BoolOp(connective, values):
            return type(connective).__name__.lower(), values
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), [first, *others]):
            return name.lower(), [first, *others]
    raise ValueError
