"""Integer dot products as the macros of the tree's dots.h, which all work on vectors of int32."""

from __future__ import annotations

import re
from typing import Any

from tvm import tirx

from tvmpack.compiler.schedules.code import dtype_of
from tvmpack.compiler.schedules.cpu import neon

_X86 = {r"pmadd\.wd|pmaddw\.d": "PAIRS", r"pmadd\.ub|pmaddubs": "HALVES", "vpdpbusd": "QUADS"}


def macro_for(name: str, args: list[Any], dtype: str) -> tuple[str, list[Any]] | None:
    """For a call of `name` that gives words: the macro, and its operands before any cast."""
    if name.startswith(neon.ON_WORDS):
        return f"DOT_{name.removeprefix(neon.ON_WORDS).upper()}", args
    for pattern, macro in _X86.items():
        if name.startswith("x86.") and re.search(pattern, name):
            return f"DOT_{macro}", list(map(_words, args))
    halves = name == "reinterpret" and (dtype_of(args[0]), dtype) == ("int16", "int32")
    if halves and isinstance(args[0], tirx.Add):
        return "DOT_ADD_HALVES", [_words(args[0].a), _words(args[0].b)]
    return None


def _words(operand: Any) -> Any:
    return operand if dtype_of(operand) == "int32" else operand.args[0]
