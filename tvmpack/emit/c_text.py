"""Spell users' text and size expressions safely in C."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence

from tvmpack import dims
from tvmpack.dims import Atom, Dim, Extreme, Symbol
from tvmpack.dtypes import DTYPES

_ESCAPES = [
    chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}"
    for byte in range(256)
]


def string(text: str) -> str:
    return byte_string(text.encode(errors="replace"))


def byte_string(content: bytes) -> str:
    """A string literal. Octal escapes have a fixed length, and `?` could start a trigraph."""
    return '"' + "".join(map(_ESCAPES.__getitem__, content)) + '"'


def comment(text: str) -> str:
    """Text that cannot end the comment that it stands in."""
    safe = re.sub(r"[^ -~]|\\|\?", "_", text)
    return safe.replace("*/", "* /").replace("/*", "/ *")


def identifier(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")


def distinct(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """The names, with a number added to each that is already in use."""
    used, result, numbers = set(taken), [], dict[str, int]()
    for name in names:
        candidate = name
        while candidate in used:
            numbers[name] = numbers.get(name, 1) + 1
            candidate = f"{name}_{numbers[name]}"
        used.add(candidate)
        result.append(candidate)
    return result


def dl_type(dtype: str) -> str:
    return f"{{{DTYPES[dtype].code}, {DTYPES[dtype].bits}, 1}}"


def array(element_type: str, items: Iterable[object]) -> str:
    """A compound literal; C has no empty ones."""
    listed = ", ".join(map(str, items))
    return f"({element_type}[]){{{listed}}}" if listed else "NULL"


def size(d: Dim, symbols: Sequence[Symbol]) -> str:
    """`d` in terms of the array `d`, with products that saturate."""

    def atom_text(atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return f"d[{symbols.index(atom)}]"
        name = atom.kind if isinstance(atom, Extreme) else "floordiv"
        return f"tp_{name}({', '.join(size(operand, symbols) for operand in atom.operands)})"

    text = ""
    for monomial, coefficient in dims.terms(d).items():
        factors = [atom_text(atom) for atom in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.append(str(abs(coefficient)))
        text += ((" + ", " - ") if text else ("", "-"))[coefficient < 0]
        text += functools.reduce("tp_mul({}, {})".format, factors)
    return text or "0"


def sizes(values: Iterable[Dim], symbols: Sequence[Symbol]) -> str:
    return array("int64_t", (size(d, symbols) for d in values))
