"""An entry's shapes as data in the manifest, for callers whose sizes are symbolic themselves."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tvmpack import dims
from tvmpack.dims import Atom, Dim, Extreme, Measured, Symbol
from tvmpack.program import Entry

_EXTREMES: dict[str, Callable[[Any, Any], Any]] = {"min": min, "max": max}


def rule_for(entry: Entry, d: Dim) -> Any:
    """A number, or an operation's name and its operands."""
    if isinstance(d, int):
        return d
    atom_rule = partial(_atom_rule, entry)
    return ["sum", *(["product", c, *map(atom_rule, m)] for m, c in dims.terms(d).items())]


def _atom_rule(entry: Entry, atom: Atom) -> Any:
    if isinstance(atom, Measured):
        return ["measured", entry.measured.index(atom)]
    if isinstance(atom, Symbol):
        position, axis, scale, shift = entry.symbol_sources[entry.symbols.index(atom)]
        size = ["size", position, axis]
        return size if (scale, shift) == (1, 0) else ["floordiv", ["sum", size, -shift], scale]
    operands = (rule_for(entry, operand) for operand in atom.operands)
    return [atom.kind if isinstance(atom, Extreme) else "floordiv", *operands]


def describe(entry: Entry) -> dict[str, Any]:
    rule, atom_rule = partial(rule_for, entry), partial(_atom_rule, entry)

    def is_known(d: Dim) -> bool:
        return dims.leaves(d).issubset(entry.symbols)

    margins = [requirement.high - requirement.low for requirement in entry.requirements]
    bounded = [s for s in entry.symbols if s.interval != (0, dims.MAX_DIM)]
    return {
        "looseness": entry.looseness,
        "ranges": [[atom_rule(symbol), *symbol.interval] for symbol in bounded],
        "inputs": [list(map(rule, tensor.shape)) for tensor in entry.inputs],
        "outputs": [list(map(rule, tensor.shape)) for tensor in entry.outputs],
        "requirements": [rule(margin) for margin in margins if is_known(margin)],
        "indices": {name: rule(length) for name, length in entry.index_ranges if is_known(length)},
    }


def output_shapes(
    rules: Mapping[str, Any],
    inputs: Sequence[Sequence[Any]],
    extremes: Mapping[str, Callable[..., Any]],
) -> list[list[Any]] | None:
    """None unless the inputs' shapes fit. `extremes` has the caller's "min" and "max", and its
    "measured", which stands for the size of that number that the data decides."""
    value = partial(evaluate, inputs=inputs, extremes=extremes)
    if list(map(len, inputs)) != list(map(len, rules["inputs"])):
        return None
    axes = zip((a for s in inputs for a in s), (r for s in rules["inputs"] for r in s), strict=True)
    if any(size != value(rule) for size, rule in axes):
        return None
    if not all(low <= value(rule) <= high for rule, low, high in rules["ranges"]):
        return None
    return [list(map(value, shape)) for shape in rules["outputs"]]


def evaluate(
    rule: Any,
    inputs: Sequence[Sequence[Any]],
    extremes: Mapping[str, Callable[[Any, Any], Any]] = _EXTREMES,
) -> Any:
    if isinstance(rule, int):
        return rule
    name, *operands = rule[0], *(evaluate(part, inputs, extremes) for part in rule[1:])
    if name == "size":
        return inputs[operands[0]][operands[1]]
    if name == "floordiv":
        return operands[0] // extremes["max"](operands[1], 1)
    if name in extremes:
        return extremes[name](*operands)
    return dims.product(operands) if name == "product" else sum(operands)
