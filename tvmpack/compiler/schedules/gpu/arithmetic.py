"""The operators of expressions, as device source."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvmpack.compiler.schedules.gpu.writer import type_name

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_FLOAT = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_BITWISE = {"and": "&", "or": "|", "xor": "^"}
_FUNCTIONS = {"abs": "fabs", "round": "rint", "rem": "fmod"}


def literal(value: Any, dtype: str) -> str:
    if dtype == "bool":
        return "true" if value else "false"
    if "float" not in dtype:
        if abs(value) < 2**31:
            return str(value) if dtype == "int32" else f"({type_name(dtype)}){value}"
        return f"({type_name(dtype)}){value % 2**64:#x}ull"
    if math.isfinite(value):
        text = repr(float(value)) if dtype == "float64" else f"{np.float32(value)!s}f"
    else:
        text = f"__uint_as_float({np.float32(value).view('uint32'):#x}u)"
    return text if dtype == "float32" else convert(text, dtype)


def convert(value: str, dtype: str) -> str:
    return f"tp::convert<{type_name(dtype)}>({value})"


def apply(op: str, dtype: str, args: Sequence[str]) -> str:
    """`dtype` is that of the last operand."""
    if op == "select":
        return "{} ? {} : {}".format(*args)
    if op in _COMPARISONS:
        return f" {_COMPARISONS[op]} ".join(args)
    if op in ("min", "max"):
        return f"tp::{op}<{type_name(dtype)}>({', '.join(args)})"
    if "float" in dtype:
        if op in _FLOAT:
            return f" {_FLOAT[op]} ".join(args)
        if op == "neg":
            return f"-({args[0]})"
        return f"{_FUNCTIONS.get(op, op)}{'f' * (dtype == 'float32')}({', '.join(args)})"
    if op in _BITWISE:
        return f" {_BITWISE[op]} ".join(args)
    if op == "not":
        return f"{'!' if dtype == 'bool' else '~'}({args[0]})"
    if op in ("floor", "ceil", "round"):
        return args[0]
    if op in ("div", "rem", "mod"):
        args = [args[0], f"faults.divisor({args[1]})"]
    return f"tp::{op}<{type_name(dtype)}>({', '.join(args)})"


def combiner(op: str, dtype: str) -> str:
    """A function object for one step of a reduction."""
    kind = type_name(dtype)
    return f"[]({kind} a, {kind} b) -> {kind} {{ return {apply(op, dtype, ['a', 'b'])}; }}"
