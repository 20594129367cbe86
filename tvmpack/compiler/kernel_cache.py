"""Keys and contents for single kernels, so that each is compiled once whatever its name."""

from __future__ import annotations

import dataclasses
import json
import re
from typing import Any

from tvmpack import dims
from tvmpack.compiler.ir.expr import Expr
from tvmpack.dims import Atom, Dim, Extreme, Poly, Quotient, Symbol
from tvmpack.machine import digest_of

# A kernel is compiled under this name, which is longer than any that it may be given.
PLACEHOLDER = "tvmpack_unnamed_kernel".ljust(400, "_")


def key_of(*parts: Any) -> str:
    return digest_of(repr(_plain(parts)))


def _plain(value: Any) -> Any:
    """All of it. A type that is not known here could hide a difference, so it is an error."""
    if isinstance(value, Expr):
        return value.digest
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return type(value).__name__, [_plain(getattr(value, field.name)) for field in fields]
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return [_plain(item) for item in value.items()]
    if isinstance(value, set | frozenset):
        return sorted(repr(_plain(item)) for item in value)
    if value is None or isinstance(value, str | int | float | Atom | Poly):
        return value
    raise TypeError(f"a {type(value).__name__} cannot be part of a kernel's key")


def packed(code: bytes, scratch: Dim, offers: dict[str, Any]) -> bytes:
    return json.dumps([_dim_data(scratch), list(offers.items())]).encode() + b"\n" + code


def unpacked(content: bytes, symbol: str) -> tuple[bytes, Dim, list[Any]]:
    """The object file under its real name, its scratch bytes, and what its schedule offered."""
    header, _, code = content.partition(b"\n")

    def named(found: re.Match[bytes]) -> bytes:
        # Every format ends its names with a zero, so nothing else moves.
        return (symbol.encode() + found[1]).ljust(len(found[0]), b"\0")

    assert len(symbol) <= len(PLACEHOLDER)
    scratch, offers = json.loads(header)
    return re.sub(PLACEHOLDER.encode() + rb"([^\0]*)", named, code), _dim_from(scratch), offers


def _dim_data(size: Dim) -> Any:
    return [[factor, *map(_atom_data, atoms)] for atoms, factor in dims.terms(size).items()]


def _atom_data(atom: Atom) -> Any:
    if isinstance(atom, Symbol):
        return ["symbol", atom.name, *atom.interval]
    assert isinstance(atom, Quotient | Extreme)
    return [atom.kind if isinstance(atom, Extreme) else "div", *map(_dim_data, atom.operands)]


def _dim_from(data: Any) -> Dim:
    return dims.from_terms((tuple(map(_atom_from, atoms)), factor) for factor, *atoms in data)


def _atom_from(data: Any) -> Atom:
    kind, *parts = data
    if kind == "symbol":
        return Symbol(*parts)
    first, second = map(_dim_from, parts)
    return Quotient(first, second) if kind == "div" else Extreme(kind, first, second)
