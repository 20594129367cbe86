"""Evaluate expressions at build time: constants with NumPy, and shape arithmetic symbolically."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmpack import dims
from tvmpack.arrays import converted, numpy_type
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Expr
from tvmpack.dims import Atom, Axis, Dim, Extreme, Quotient, Symbol
from tvmpack.dtypes import is_float

# A fold may do this much work, or store this many elements, beyond the constants that it reads.
MAX_EXTRA_ELEMENTS = 1 << 20
MAX_SYMBOLIC_ELEMENTS = 64
MAX_PRODUCT_TERMS, MAX_FACTORS = 1024, 32


def _divide(a: Any, b: Any) -> Any:
    return a / b if is_float(a.dtype.name) else (a - np.fmod(a, b)) // b


_NUMPY_NAMES = {
    "sub": "subtract", "mul": "multiply", "neg": "negative", "min": "minimum", "max": "maximum",
    "pow": "power", "round": "rint", "eq": "equal", "ne": "not_equal", "lt": "less",
    "le": "less_equal", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
    "not": "invert", "rem": "fmod", "select": "where", "guard": "where", "asin": "arcsin",
    "acos": "arccos", "atan": "arctan", "asinh": "arcsinh", "acosh": "arccosh", "atanh": "arctanh",
}  # fmt: skip
_SPECIAL: dict[str, Callable[..., Any]] = {
    "div": _divide,
    "erf": np.vectorize(math.erf, otypes=["float64"]),
    "cast": lambda value: value,
}


def _function(op: str) -> Any:
    return _SPECIAL.get(op) or getattr(np, _NUMPY_NAMES.get(op, op))


def is_constant(expr: Expr) -> bool:
    """Whether `expr` reads only constants, and no size that is given at run time."""
    loads = ir.find(expr, "load")
    return all(load.data.data is not None for load in loads) and not _has_symbols(expr)


def _has_symbols(expr: Expr) -> bool:
    return any(isinstance(leaf, Symbol) for leaf in expr.leaves)


def constant(expr: Expr, axes: Sequence[Axis]) -> NDArray[Any] | None:
    """The tensor that `expr` defines, unless it depends on a call or would be much larger."""
    size = ir.extent_of(axes)
    if not isinstance(size, int) or any(dims.leaves(axis.extent) for axis in axes):
        return None
    if size == 0:
        return np.zeros([dims.estimate(axis.extent) for axis in axes], numpy_type(expr.dtype))
    if not is_constant(expr):
        return None
    work = size * math.prod(dims.estimate(ir.extent_of(r.axes)) for r in ir.find(expr, "reduce"))
    if work > MAX_EXTRA_ELEMENTS + sum(load.data.data.size for load in ir.find(expr, "load")):
        return None
    try:
        return tabulate(expr, axes)
    except IndexError:
        # NumPy evaluates both branches of a guard; a kernel checks only the one that it takes.
        if ir.find(expr, "guard"):
            return None
        raise


def tabulate(expr: Expr, axes: Sequence[Axis]) -> NDArray[Any]:
    """A constant expression's value at every point of `axes`."""
    return view(expr, axes).copy()


def view(expr: Expr, axes: Sequence[Axis]) -> NDArray[Any]:
    """The same, read-only, and without a copy where it only reads a constant."""
    with np.errstate(all="ignore"):
        grid = _Grid(axes)
        return np.broadcast_to(grid.value(expr), grid.shape)


class _Grid:
    """Values as arrays that broadcast over a set of axes."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self.axes = list(axes)
        self.shape = tuple(dims.estimate(axis.extent) for axis in axes)
        self._values: dict[Expr, Any] = {}

    def value(self, expr: Expr) -> Any:
        if expr not in self._values:
            self._values[expr] = converted(self._compute(expr), expr.dtype)
        return self._values[expr]

    def _compute(self, expr: Expr) -> Any:
        match expr.op:
            case "const":
                return expr.data
            case "index":
                return self._dim(expr.indices[0])
            case "inside":
                position, extent = map(self._dim, expr.indices)
                return (position >= 0) & (position < extent)
            case "load":
                return self._load(expr)
            case "reduce":
                inner = _Grid([*self.axes, *expr.axes])
                body = np.broadcast_to(inner.value(expr.args[0]), inner.shape)
                over = tuple(range(len(self.axes), len(inner.axes)))
                dtype = "float64" if is_float(expr.dtype) else expr.dtype
                return _function(expr.data).reduce(body, axis=over, dtype=dtype)
        args = [self.value(arg) for arg in expr.args]
        if expr.op in ("div", "rem") and not is_float(expr.dtype) and not args[1].all():
            raise IndexError("an integer is divided by zero")
        return _function(expr.op)(*args)

    def _load(self, load: Expr) -> Any:
        flat = np.ascontiguousarray(load.data.data).reshape(-1)
        offset = load.offset
        steps = [dims.stride(offset, axis) for axis in self.axes]
        low, high = dims.interval(offset)
        plain = all(isinstance(atom, Axis) for atom in dims.atoms(offset))
        if plain and all(isinstance(s, int) for s in steps) and low >= 0 and high < flat.size:
            strides = [s * flat.itemsize for s in steps if isinstance(s, int)]
            shape = [extent if s else 1 for extent, s in zip(self.shape, strides, strict=True)]
            start = dims.terms(offset).get((), 0)
            return np.lib.stride_tricks.as_strided(flat[start:], shape, strides, writeable=False)
        # Under a guard an offset may be out of range; its value is then never chosen.
        return flat.take(self._dim(offset), mode="clip") if flat.size else 0

    def _dim(self, d: Dim) -> Any:
        return sum(c * math.prod(map(self._atom, m)) for m, c in dims.terms(d).items())

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Axis):
            shape = [-1 if axis == atom else 1 for axis in self.axes]
            return np.arange(dims.estimate(atom.extent), dtype="int64").reshape(shape)
        if isinstance(atom, ir.Lookup):
            position, extent = self.value(atom.expr), self._dim(atom.extent)
            if ((position < 0) | (position >= extent)).any():
                raise IndexError(f"a constant index is out of range for a size of {extent}")
            return position
        a, b = map(self._dim, atom.operands)
        assert isinstance(atom, Quotient | Extreme)
        return _function(atom.kind)(a, b) if isinstance(atom, Extreme) else a // b


class _Undecided(Exception):
    """The value depends on more than the sizes' ranges reveal."""


def symbolic(expr: Expr, axes: Sequence[Axis]) -> tuple[list[Dim] | None, list[Dim]]:
    """The elements of a small integer tensor as expressions of the sizes, where they are such.

    Then the sizes that it divides by.
    """
    if any(dims.leaves(axis.extent) for axis in axes):
        return None, []
    try:
        points = _points(axes, {})
        evaluator = _Symbolic(is_single=len(points) == 1)
        return [evaluator.element(expr, point) for point in points], evaluator.divisors
    except _Undecided:
        return None, []


def _points(axes: Sequence[Axis], outer: dict[Atom, Dim]) -> list[dict[Atom, Dim]]:
    size = ir.extent_of(axes)
    if not isinstance(size, int) or size > MAX_SYMBOLIC_ELEMENTS:
        raise _Undecided
    ranges = [range(dims.estimate(axis.extent)) for axis in axes]
    return [{**outer, **dict(zip(axes, p, strict=True))} for p in itertools.product(*ranges)]


def _product(a: Dim, b: Dim) -> Dim:
    """A size that is squared again and again doubles in length each time."""
    if len(dims.terms(a)) * len(dims.terms(b)) > MAX_PRODUCT_TERMS:
        raise _Undecided
    terms = dims.terms(a * b).items()
    if any(len(factors) > MAX_FACTORS or abs(number) >> 128 for factors, number in terms):
        raise _Undecided
    return a * b


_ARITHMETIC: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": _product,
    "neg": operator.neg,
    "min": dims.minimum,
    "max": dims.maximum,
    "abs": lambda a: dims.maximum(a, -a),
}
_LOGICAL: dict[str, Callable[..., Dim]] = {
    "and": dims.minimum,
    "or": dims.maximum,
    "not": lambda a: 1 - a,
}


class _Symbolic:
    """A truth is 0 or 1. That of a single value, as a branch has, may depend on the sizes."""

    def __init__(self, is_single: bool) -> None:
        self._is_single = is_single
        self.divisors: list[Dim] = []
        self._done: dict[Any, Dim] = {}

    def _at_most(self, a: Dim, b: Dim) -> Dim:
        truth = dims.indicator(a, b)
        if not isinstance(truth, int) and not self._is_single:
            raise _Undecided
        return truth

    def _equal(self, a: Dim, b: Dim) -> Dim:
        if dims.at_most(a + 1, b) or dims.at_most(b + 1, a):
            return 0
        return dims.minimum(self._at_most(a, b), self._at_most(b, a))

    def _quotient(self, a: Dim, b: Dim) -> Dim:
        if not (dims.at_most(0, a) and dims.at_most(0, b)) or b == 0:
            raise _Undecided
        self.divisors.append(b)
        return a // b

    def _apply(self, op: str, dtype: str, *args: Dim) -> Dim:
        match op, args:
            case "div", (a, b):
                return self._quotient(a, b)
            case "rem" | "mod", (a, b):
                return a - self._quotient(a, b) * b
            case "le" | "lt", (a, b):
                return self._at_most(a + (op == "lt"), b)
            case "eq" | "ne", (a, b):
                return self._equal(a, b) if op == "eq" else 1 - self._equal(a, b)
        rule = _ARITHMETIC.get(op) or (_LOGICAL.get(op) if dtype == "bool" else None)
        if rule is None:
            raise _Undecided
        return rule(*args)

    def element(self, expr: Expr, point: dict[Atom, Dim]) -> Dim:
        key = (expr, *point.items())
        if key not in self._done:
            self._done[key] = self._compute(expr, point)
        return self._done[key]

    def _compute(self, expr: Expr, point: dict[Atom, Dim]) -> Dim:
        if expr.dtype not in ("int64", "int32", "bool"):
            raise _Undecided
        indices = [self._index(index, point) for index in expr.indices]
        match expr.op:
            case "const":
                return int(expr.data)
            case "index":
                return indices[0]
            case "inside":
                return _inside(*indices)
            case "load":
                return _stored(expr.data, indices)
            case "select" | "guard":
                truth = self.element(expr.args[0], point)
                if isinstance(truth, int):
                    return self.element(expr.args[1 if truth else 2], point)
                if expr.op == "guard":
                    raise _Undecided
                a, b = (self.element(arg, point) for arg in expr.args[1:])
                return truth * a + (1 - truth) * b
            case "cast":
                value = self.element(expr.args[0], point)
                return 1 - self._equal(value, 0) if expr.dtype == "bool" else value
            case "reduce":
                result: Dim = int(ir.identity_of(expr.data, expr.dtype).data)
                for inner in _points(expr.axes, point):
                    term = self.element(expr.args[0], inner)
                    result = self._apply(expr.data, expr.dtype, result, term)
                return result
        return self._apply(expr.op, expr.dtype, *(self.element(arg, point) for arg in expr.args))

    def _index(self, d: Dim, point: dict[Atom, Dim]) -> Dim:
        def value(atom: Atom) -> Dim:
            if isinstance(atom, ir.Lookup):
                position = self.element(atom.expr, point)
                if not _inside(position, atom.extent):
                    raise _Undecided
                return position
            if atom in point:
                return point[atom]
            return atom.rebuild([self._index(operand, point) for operand in atom.operands])

        return dims.map_atoms(d, value)


def _inside(position: Dim, extent: Dim) -> int:
    test = ir.inside(position, extent)
    if test.op != "const":
        raise _Undecided
    return int(test.data)


def _stored(buffer: ir.Buffer, indices: Sequence[Dim]) -> Dim:
    position = ir.flatten(indices, buffer.shape)
    if isinstance(position, int) and buffer.known is not None:
        return buffer.known[position]
    if isinstance(position, int) and buffer.data is not None:
        return int(buffer.data.flat[position])
    raise _Undecided
