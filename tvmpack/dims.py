"""Integer expressions for sizes and indices.

A `Dim` is an int or a polynomial over atoms, kept in one canonical form, so `==` is structural and
a loop's stride is simply its coefficient. Atoms know their ranges, which lets divisions simplify:
`(i * n + j) // n` is `i` when `j` runs over `n`.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import TypeAlias

MAX_DIM = 2**31 - 1
Interval: TypeAlias = tuple[int, int]
# The same few indices are combined over and over, but only while one stage is worked on.
_remembered = lru_cache(maxsize=1 << 12)


class Atom:
    """A factor that polynomial arithmetic cannot take apart. Equal keys mean equal atoms."""

    key: str
    interval: Interval
    operands: tuple[Dim, ...] = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return self.key

    def __getstate__(self) -> dict[str, object]:
        # These refer to the atom itself, which cannot be hashed while it is being unpickled.
        return {name: value for name, value in vars(self).items() if name not in ("leaves", "dim")}

    def rebuild(self, operands: list[Dim]) -> Dim:
        return self.dim

    @cached_property
    def leaves(self) -> frozenset[Atom]:
        """The symbols and axes that this atom depends on."""
        if not self.operands:
            return frozenset([self])
        return frozenset().union(*(leaves(operand) for operand in self.operands))

    @cached_property
    def dim(self) -> Dim:
        low, high = self.interval
        return low if low == high else Poly({(self,): 1})


class Symbol(Atom):
    """A dimension whose size is given at run time."""

    def __init__(self, name: str, low: int = 0, high: int = MAX_DIM) -> None:
        self.name = name
        self.interval = (low, high)
        self.key = f"${name!r}{low}..{high}"

    @property
    def is_bounded(self) -> bool:
        return self.interval[1] < MAX_DIM


class Measured(Symbol):
    """A size that a call finds while it runs, and checks to be no further from 0 than `most`."""

    def __init__(self, name: str, low: int, high: int, most: Dim) -> None:
        super().__init__(name, low, high)
        self.most = most
        self.key += f"<={hashlib.blake2b(repr(most).encode(), digest_size=8).hexdigest()}"


class Axis(Atom):
    """A loop index, from 0 up to its extent."""

    def __init__(self, name: str, extent: Dim) -> None:
        self.name = name
        self.extent = extent
        self.interval = (0, max(interval(extent)[1] - 1, 0))
        self.key = f"@{name}<{extent!r}>"


class Quotient(Atom):
    """Floor division by a positive divisor."""

    def __init__(self, dividend: Dim, divisor: Dim) -> None:
        self.operands = (dividend, divisor)
        corners = [n // max(d, 1) for n in interval(dividend) for d in interval(divisor)]
        self.interval = (min(corners), max(corners))
        self.key = f"div({dividend!r},{divisor!r})"

    def rebuild(self, operands: list[Dim]) -> Dim:
        return operands[0] // operands[1]


class Extreme(Atom):
    """The smaller or the larger of two expressions."""

    def __init__(self, kind: str, a: Dim, b: Dim) -> None:
        self.kind = kind
        self.operands = tuple(sorted((a, b), key=repr))
        pick = min if kind == "min" else max
        (a_low, a_high), (b_low, b_high) = interval(a), interval(b)
        self.interval = (pick(a_low, b_low), pick(a_high, b_high))
        self.key = f"{kind}{self.operands!r}"

    def rebuild(self, operands: list[Dim]) -> Dim:
        return (minimum if self.kind == "min" else maximum)(*operands)


Monomial: TypeAlias = tuple[Atom, ...]


class Poly:
    """A sum of products of atoms that is not a constant. Arithmetic on it returns a `Dim`."""

    def __init__(self, coefficients: Mapping[Monomial, int]) -> None:
        ordered = sorted(coefficients, key=lambda m: (-len(m), [atom.key for atom in m]))
        self.terms = {monomial: coefficients[monomial] for monomial in ordered}
        self.key = "+".join("*".join([str(c), *(a.key for a in m)]) for m, c in self.terms.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return self.key

    def __str__(self) -> str:
        return render(self)

    @cached_property
    def leaves(self) -> frozenset[Atom]:
        return frozenset().union(*(atom.leaves for atom in self.factors))

    @cached_property
    def factors(self) -> tuple[Atom, ...]:
        return tuple(dict.fromkeys(atom for monomial in self.terms for atom in monomial))

    def __add__(self, other: Dim) -> Dim:
        return self if other == 0 else _add(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return self if other == 1 else _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + other * -1

    def __rsub__(self, other: Dim) -> Dim:
        return self * -1 + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floordiv(other, self)

    # Written through the quotient, so that splitting an index and joining it again cancels out.
    def __mod__(self, other: Dim) -> Dim:
        return self - _floordiv(self, other) * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - _floordiv(other, self) * self


Dim: TypeAlias = int | Poly
Shape: TypeAlias = tuple[Dim, ...]


def terms(d: Dim) -> Mapping[Monomial, int]:
    if isinstance(d, Poly):
        return d.terms
    return {(): d} if d else {}


def from_terms(parts: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in parts:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    sums = {monomial: c for monomial, c in sums.items() if c}
    return Poly(sums) if any(sums) else sums.get((), 0)


@_remembered
def _add(a: Dim, b: Dim) -> Dim:
    return from_terms([*terms(a).items(), *terms(b).items()])


@_remembered
def _multiply(a: Dim, b: Dim) -> Dim:
    return from_terms(
        (tuple(sorted(m + n, key=lambda atom: atom.key)), c * d)
        for m, c in terms(a).items()
        for n, d in terms(b).items()
    )


def leaves(d: Dim) -> frozenset[Atom]:
    return d.leaves if isinstance(d, Poly) else frozenset()


def atoms(d: Dim) -> Iterator[Atom]:
    """Every atom in `d`, nested ones included, in a fixed order."""
    for monomial in terms(d):
        for atom in monomial:
            yield atom
            for operand in atom.operands:
                yield from atoms(operand)


def single_atom(d: Dim) -> Atom | None:
    """The atom that `d` consists of, if it is nothing more."""
    match list(terms(d).items()):
        case [((atom,), 1)]:
            return atom
    return None


def product(factors: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for factor in factors:
        result = result * factor
    return result


def total(parts: Iterable[Dim]) -> Dim:
    return from_terms(term for part in parts for term in terms(part).items())


def ceildiv(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def round_up(a: Dim, multiple: int) -> Dim:
    return ceildiv(a, multiple) * multiple


def minimum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b):
        return a
    return b if at_most(b, a) else Extreme("min", a, b).dim


def maximum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b):
        return b
    return a if at_most(b, a) else Extreme("max", a, b).dim


def indicator(a: Dim, b: Dim) -> Dim:
    """1 where `a <= b`, else 0."""
    if at_most(a, b) or at_most(b + 1, a):
        return int(at_most(a, b))
    return minimum(maximum(b - a + 1, 0), 1)


@_remembered
def interval(d: Dim) -> Interval:
    """Numbers that `d` is sure to lie between."""
    low = high = 0
    for monomial, coefficient in terms(d).items():
        span = (coefficient, coefficient)
        for atom in monomial:
            corners = [x * y for x in span for y in atom.interval]
            span = (min(corners), max(corners))
        low, high = low + span[0], high + span[1]
    return low, high


@_remembered
def at_most(a: Dim, b: Dim) -> bool:
    """True if `a <= b` can be proved."""
    gap = b - a
    if interval(gap)[0] >= 0:
        return True
    least = _over_axes(gap, largest=False)
    if least is None:
        return False
    if interval(least)[0] >= 0:
        return True
    lower = _over_measured(least)
    return lower != least and at_most(0, lower)


@_remembered
def stride(d: Dim, axis: Atom) -> Dim | None:
    """How much `d` grows with each step of `axis`; None unless that is the same for every step."""
    found = []
    for monomial, coefficient in terms(d).items():
        users = [atom for atom in monomial if axis in atom.leaves]
        if users == [axis]:
            found.append((tuple(atom for atom in monomial if atom != axis), coefficient))
        elif users:
            return None
    return from_terms(found)


def step(index: Dim, along: Dim) -> int:
    """The stride of `index` along an axis where that is a positive number, and else 1."""
    axis = single_atom(along)
    found = stride(index, axis) if axis else 1
    return found if isinstance(found, int) and found > 0 else 1


def map_atoms(d: Dim, replace: Callable[[Atom], Dim]) -> Dim:
    if isinstance(d, int):
        return d
    values = {atom: replace(atom) for atom in d.factors}
    if all(value == atom.dim for atom, value in values.items()):
        return d
    return total(c * product(values[atom] for atom in m) for m, c in d.terms.items())


def substitute(d: Dim, values: Mapping[Atom, Dim]) -> Dim:
    def replace(atom: Atom) -> Dim:
        if atom in values:
            return values[atom]
        if atom.leaves.isdisjoint(values):
            return atom.dim
        return atom.rebuild([substitute(operand, values) for operand in atom.operands])

    return d if leaves(d).isdisjoint(values) else map_atoms(d, replace)


def evaluate(d: Dim, sizes: Mapping[str, int]) -> int:
    value = substitute(d, {s: sizes[s.name] for s in leaves(d) if isinstance(s, Symbol)})
    assert isinstance(value, int)
    return value


def estimate(d: Dim) -> int:
    """A plausible value, for choices that affect speed alone."""
    symbols = [s for s in leaves(d) if isinstance(s, Symbol)]
    return evaluate(d, {s.name: min(max(64, s.interval[0]), s.interval[1]) for s in symbols})


def render(d: Dim, atom_text: Callable[[Atom], str] | None = None) -> str:
    """`d` in infix form. `atom_text` spells the atoms for another language."""
    spell = atom_text or _atom_text
    text = ""
    for monomial, coefficient in terms(d).items():
        number = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
        signs = (" + ", " - ") if text else ("", "-")
        text += signs[coefficient < 0] + " * ".join([*number, *map(spell, monomial)])
    return text or "0"


def render_shape(shape: Iterable[Dim]) -> str:
    return "[" + ", ".join(map(render, shape)) + "]"


def shape_to_json(shape: Iterable[Dim]) -> list[int | str]:
    return [size if isinstance(size, int) else render(size) for size in shape]


def _atom_text(atom: Atom) -> str:
    if isinstance(atom, Symbol | Axis):
        return atom.name
    if isinstance(atom, Quotient | Extreme):
        name = atom.kind if isinstance(atom, Extreme) else "floordiv"
        return f"{name}({render(atom.operands[0])}, {render(atom.operands[1])})"
    return "?"


def _has_axes(atom: Atom) -> bool:
    return any(isinstance(leaf, Axis) for leaf in atom.leaves)


def _over_axes(d: Dim, largest: bool) -> Dim | None:
    """A bound on `d` over all values of its axes, in terms of symbols alone."""
    parts = []
    for monomial, coefficient in terms(d).items():
        if len(monomial) > 1 and any(atom.interval[0] < 0 for atom in monomial):
            return None
        term: Dim = coefficient
        for atom in monomial:
            bound = _atom_over_axes(atom, largest == (coefficient > 0))
            if bound is None:
                return None
            term = term * bound
        parts.append(term)
    return total(parts)


def _atom_over_axes(atom: Atom, largest: bool) -> Dim | None:
    if isinstance(atom, Axis):
        return atom.extent - 1 if largest else 0
    if not _has_axes(atom):
        return atom.dim
    if isinstance(atom, Quotient) and not any(map(_has_axes, atoms(atom.operands[1]))):
        bound = _over_axes(atom.operands[0], largest)
        return None if bound is None else bound // atom.operands[1]
    return atom.interval[largest]


def _over_measured(d: Dim) -> Dim:
    """No more than `d`: the measured sizes that it subtracts are at their most."""
    if not any(isinstance(leaf, Measured) for leaf in leaves(d)):
        return d
    parts = []
    for monomial, coefficient in terms(d).items():
        falls = coefficient < 0 and all(atom.interval[0] >= 0 for atom in monomial)
        factors = (a.most if falls and isinstance(a, Measured) else a.dim for a in monomial)
        parts.append(coefficient * product(factors))
    return total(parts)


def _long_division(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Quotient and remainder, taking out whole multiples of the divisor's leading term only."""
    lead, lead_coefficient = next(iter(terms(divisor).items()))
    quotient: Dim = 0
    remainder: Dim = 0
    while dividend != 0:
        monomial, coefficient = next(iter(terms(dividend).items()))
        rest = list(monomial)
        for atom in lead:
            if atom in rest:
                rest.remove(atom)
        if len(rest) + len(lead) == len(monomial) and coefficient % lead_coefficient == 0:
            step = from_terms([(tuple(rest), coefficient // lead_coefficient)])
            quotient, dividend = quotient + step, dividend - step * divisor
        else:
            term = from_terms([(monomial, coefficient)])
            remainder, dividend = remainder + term, dividend - term
    return quotient, remainder


@_remembered
def _floordiv(dividend: Dim, divisor: Dim) -> Dim:
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // max(divisor, 1)
    # A zero divisor comes only from an empty tensor, whose indices are never used.
    if divisor in (0, 1):
        return dividend
    if at_most(0, dividend) and at_most(dividend + 1, divisor):
        return 0
    quotient, rest = _long_division(dividend, divisor)
    if isinstance(divisor, int):
        carry = terms(rest).get((), 0) // divisor
        quotient, rest = quotient + carry, rest - carry * divisor
    if rest == 0 or (at_most(0, rest) and at_most(rest + 1, divisor)):
        return quotient
    inner = single_atom(rest)
    if isinstance(inner, Quotient):
        return quotient + inner.operands[0] // (inner.operands[1] * divisor)
    if isinstance(divisor, int):
        for factor in sorted({math.gcd(c, divisor) for c in terms(rest).values()} - {1}):
            coarse, fine = _long_division(rest, factor)
            if at_most(0, fine) and at_most(fine + 1, factor):
                return quotient + coarse // (divisor // factor)
    return quotient + Quotient(rest, divisor).dim
