"""A small builder of device source. Indices stay `Dim`s until printed, so constants fold."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from tvmpack import dims
from tvmpack.dims import Atom, Dim, Extreme, Quotient, Symbol

INT_MAX = 2**31 - 1


class Variable(Atom):
    """An integer variable of the kernel being written."""

    def __init__(self, name: str, interval: dims.Interval) -> None:
        self.name, self.key, self.interval = name, f"{name}{interval}", interval


def type_name(dtype: str) -> str:
    return {"bool": "bool", "float32": "float", "float64": "double"}.get(dtype, f"tp::{dtype}")


def stored_type(dtype: str) -> str:
    """A caller's booleans may be any byte."""
    return type_name("uint8" if dtype == "bool" else dtype)


def index_type(*values: Dim) -> str:
    """32 bits where no step of computing the values can pass them, since that is much faster."""
    return "int" if max(map(_magnitude, values)) <= INT_MAX else "tp::int64"


def _magnitude(d: Dim) -> int:
    total = 0
    for monomial, coefficient in dims.terms(d).items():
        for atom in monomial:
            coefficient *= max(1, *map(abs, atom.interval))
        total += abs(coefficient)
    return total


def index(d: Dim) -> str:
    wide, text = index_type(d) != "int", ""
    for monomial, coefficient in dims.terms(d).items():
        factors = [_atom(atom) for atom in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.append(str(abs(coefficient)))
        text += ((" + ", " - ") if text else ("", "-"))[coefficient < 0]
        text += "(tp::int64)" * (wide and bool(monomial)) + " * ".join(factors)
    return text or "0"


def _atom(atom: Atom) -> str:
    if isinstance(atom, Variable | Symbol):
        return atom.name
    a, b = atom.operands
    kind = index_type(a, b)
    if isinstance(atom, Extreme):
        return f"tp::{atom.kind}<{kind}>({index(a)}, {index(b)})"
    assert isinstance(atom, Quotient)
    b = dims.maximum(b, 1)
    if not dims.at_most(0, a):
        return f"tp::floor_div<{kind}>({index(a)}, {index(b)})"
    unsigned = "unsigned" if kind == "int" else "tp::uint64"
    return f"({kind})(({unsigned})({index(a)}) / ({unsigned})({index(b)}))"


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 1
        self._serials = itertools.count()

    def line(self, text: str) -> None:
        self.lines.append(text if text.startswith("#") else "  " * self._depth + text)

    @contextmanager
    def block(self, opening: str, closing: str = "}") -> Iterator[None]:
        self.line(f"{opening} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line(closing)

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._serials)}"

    def let(self, kind: str, text: str, stem: str = "v") -> str:
        name = self.fresh(stem)
        self.line(f"{kind} {name} = {text};")
        return name

    def integer(self, text: str, extent: Dim, stem: str = "i") -> Dim:
        """A new variable whose value is known to be below `extent`."""
        top = max(dims.interval(extent)[1] - 1, 0)
        return Variable(self.let(index_type(top), text, stem), (0, top)).dim if top else 0
