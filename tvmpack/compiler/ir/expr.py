"""The expression that gives one element of a tensor.

Expressions are interned: equal ones are the same object, so `is` compares them and a value that
is used twice is computed once.

float16 and bfloat16 are storage types: only loads, constants, casts and choices among those have
them. `apply` and `reduce` widen their operands to float32.
"""

from __future__ import annotations

import hashlib
import itertools
import math
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tvmpack import dims
from tvmpack.arrays import converted
from tvmpack.dims import Atom, Axis, Dim, Shape
from tvmpack.dtypes import arithmetic_type, is_float, is_half

_serials = itertools.count()
_series: dict[int, itertools.count[int]] = {}  # by their starts

COMPARISONS = frozenset({"eq", "ne", "lt", "le"})
# Nodes that hold a loop of their own.
LOOPS = frozenset({"reduce", "table"})


@dataclass(eq=False)
class Buffer:
    """A tensor's storage. Loads index it by its logical shape, whatever its layout."""

    name: str
    dtype: str
    shape: Shape
    data: NDArray[Any] | None = None  # the value of a constant
    known: tuple[Dim, ...] | None = None  # the elements, where they follow from shapes alone
    order: tuple[int, ...] | None = None  # axes from outermost to innermost; None is row-major
    packing: str = ""  # names the schedule that a constant was rearranged for
    serial: int = field(default_factory=lambda: next(_serials))

    def __repr__(self) -> str:
        return f"%{self.serial:09}"

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    def in_memory_order(self, items: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(items[i] for i in self.order or range(len(self.shape)))

    def offset(self, indices: Sequence[Dim]) -> Dim:
        return flatten(self.in_memory_order(indices), self.in_memory_order(self.shape))

    def __getitem__(self, indices: Sequence[Dim]) -> Expr:
        assert len(indices) == len(self.shape)
        at = flatten(indices, self.shape)
        if self.data is not None and isinstance(at, int) and 0 <= at < self.data.size:
            return const(self.data.flat[at], self.dtype)
        return node("load", self.dtype, indices=tuple(indices), data=self)


def start_series(name: str) -> None:
    """Serials decide the order of lookups, so an entry's must not depend on what came before it.

    None is given twice, since lookups with equal serials would pass for each other.
    """
    global _serials
    start = (2**32 + zlib.crc32(name.encode())) * 10**9
    _serials = _series.setdefault(start, itertools.count(start))


def constant_buffer(name: str, data: NDArray[Any], packing: str = "") -> Buffer:
    return Buffer(name, data.dtype.name, data.shape, data=data, packing=packing)


def flatten(indices: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    offset: Dim = 0
    for index, extent in zip(indices, shape, strict=True):
        offset = offset * extent + index
    return offset


def unflatten(offset: Dim, shape: Sequence[Dim]) -> list[Dim]:
    indices = []
    for position in range(len(shape)):
        step = dims.product(shape[position + 1 :])
        index = 0 if shape[position] == 1 or step == 0 else offset // step
        indices.append(index)
        offset = offset - index * step
    return indices


def new_axes(shape: Sequence[Dim]) -> tuple[Axis, ...]:
    return tuple(Axis(f"i{next(_serials):09}", extent) for extent in shape)


def extent_of(axes: Sequence[Axis]) -> Dim:
    return dims.product(axis.extent for axis in axes)


def position(axes: Sequence[Axis]) -> Dim:
    """The running number of a point of `axes`."""
    return flatten([axis.dim for axis in axes], [axis.extent for axis in axes])


class Expr:
    """One node. Besides arithmetic, `op` is one of:

    const, index   a number; the value of `indices[0]`
    load           `data[indices]`
    cast           `args[0]` converted; with `data`, a rounding that fusion may drop (`rounded`)
    inside         whether `0 <= indices[0] < indices[1]`
    guard          like select, but only the chosen branch is evaluated
    reduce         `args[0]` combined over `axes` by the operator `data`
    table, at      `args[0]` tabulated once over `axes`; such a table read at `indices[0]`
    store          at the top: `args[0]` goes to `indices[0]`, in the memory that `args[1]` reads
    """

    def __init__(
        self,
        op: str,
        dtype: str,
        args: tuple[Expr, ...],
        indices: tuple[Dim, ...],
        axes: tuple[Axis, ...],
        data: Any,
    ) -> None:
        self.op, self.dtype, self.args = op, dtype, args
        self.indices, self.axes, self.data = indices, axes, data
        inner = [arg.leaves for arg in args] + [dims.leaves(index) for index in indices]
        inner += [dims.leaves(axis.extent) for axis in axes]
        self.leaves: frozenset[Atom] = frozenset().union(*inner).difference(axes)

    @cached_property
    def digest(self) -> str:
        parts = (self.op, self.dtype, [a.digest for a in self.args], self.indices, self.axes)
        return hashlib.blake2b(repr((parts, self.data)).encode(), digest_size=16).hexdigest()

    @cached_property
    def nests(self) -> dict[tuple[Axis, ...], Any]:
        """By loops. Fusion asks for each many times; kept here, they keep no dead weights alive."""
        return {}

    @cached_property
    def children(self) -> tuple[Expr, ...]:
        """The arguments, and the expressions inside data-dependent indices."""
        nested = [a.expr for i in self.indices for a in dims.atoms(i) if isinstance(a, Lookup)]
        return (*self.args, *nested)

    @cached_property
    def below(self) -> tuple[Expr, ...]:
        """All of `walk` but itself. Passes search the same expression many times."""
        return _below(self, frozenset())

    @cached_property
    def offset(self) -> Dim:
        """Where a load or an `at` reads, in elements. Valid once layouts are chosen."""
        offset: Dim = self.indices[0] if len(self.indices) == 1 else self.data.offset(self.indices)
        return offset

    def __add__(self, other: Operand) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self)


Operand: TypeAlias = Expr | int | float
_interned: weakref.WeakValueDictionary[Any, Expr] = weakref.WeakValueDictionary()


class Lookup(Atom):
    """An index that comes from data. A kernel reports a fault if it is outside its extent."""

    def __init__(self, expr: Expr, extent: Dim) -> None:
        self.expr, self.extent = expr, extent
        # Never a single value, which would fold away the index and with it the check.
        self.interval = (0, max(dims.interval(extent)[1] - 1, 1))
        self.key = f"lookup({expr.digest},{extent!r})"
        self.leaves = expr.leaves | dims.leaves(extent)


def node(
    op: str,
    dtype: str,
    args: tuple[Expr, ...] = (),
    *,
    indices: tuple[Dim, ...] = (),
    axes: tuple[Axis, ...] = (),
    data: Any = None,
) -> Expr:
    # The text of a number tells -0.0 from 0.0, and makes NaN equal to itself.
    key = (op, dtype, args, indices, axes, repr(data) if op == "const" else data)
    found = _interned.get(key)
    if found is None:
        found = _interned[key] = Expr(op, dtype, args, indices, axes, data)
    return found


def const(value: Any, dtype: str) -> Expr:
    return node("const", dtype, data=converted(value, dtype).item())


def index(value: Dim, dtype: str = "int64") -> Expr:
    if isinstance(value, int):
        return const(value, dtype)
    return cast(node("index", "int64", indices=(value,)), dtype)


def cast(value: Expr, dtype: str) -> Expr:
    if value.dtype == dtype:
        return value
    if dtype == "float32" and is_optional_rounding(value):
        return value.args[0]
    if dtype == "float32" and is_half(value.dtype) and value.op == "select":
        return select(value.args[0], *map(widened, value.args[1:]))
    return const(value.data, dtype) if value.op == "const" else node("cast", dtype, (value,))


def widened(value: Expr) -> Expr:
    return cast(value, arithmetic_type(value.dtype))


def unwidened(value: Expr) -> Expr:
    """The 16-bit float that `value` is the widening of, or else `value` itself."""
    widens = value.op == "cast" and value.dtype == "float32" and is_half(value.args[0].dtype)
    return value.args[0] if widens else value


def rounded(value: Expr, dtype: str) -> Expr:
    """A result in its tensor's type. Unlike a cast, this vanishes if the value is widened again."""
    if not is_half(dtype) or value.dtype != "float32" or value.op == "const":
        return cast(value, dtype)
    if unwidened(value).dtype == dtype:
        return unwidened(value)
    return node("cast", dtype, (value,), data="optional")


def is_optional_rounding(expr: Expr) -> bool:
    return expr.op == "cast" and expr.data is not None


def is_half_cast(expr: Expr) -> bool:
    return expr.op == "cast" and (is_half(expr.dtype) or is_half(expr.args[0].dtype))


def _computable(operands: Sequence[Operand]) -> tuple[Expr, ...]:
    return _typed([widened(o) if isinstance(o, Expr) else o for o in operands])


def _typed(operands: Sequence[Operand]) -> tuple[Expr, ...]:
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Expr)}
    if len(dtypes) != 1:
        raise TypeError(f"operands have different types: {', '.join(sorted(dtypes))}")
    dtype = dtypes.pop()
    return tuple(o if isinstance(o, Expr) else const(o, dtype) for o in operands)


def apply(op: str, *operands: Operand) -> Expr:
    """An arithmetic, logical or mathematical operator on operands of one type."""
    args = _computable(operands)
    if op in ("mul", "div") and args[1].op == "const" and args[1].data == 1:
        return args[0]
    return node(op, "bool" if op in COMPARISONS else args[0].dtype, args)


def select(condition: Expr, if_true: Operand, if_false: Operand, *, lazy: bool = False) -> Expr:
    given = (if_true, if_false)
    dtype = next(branch.dtype for branch in given if isinstance(branch, Expr))
    # A choice stays in 16 bits only if that rounds neither branch.
    fits = (b.dtype == dtype if isinstance(b, Expr) else const(b, dtype).data == b for b in given)
    branches = _typed(given) if all(fits) else _computable(given)
    if condition.op == "const":
        return branches[0 if condition.data else 1]
    return node("guard" if lazy else "select", branches[0].dtype, (condition, *branches))


def inside(position: Dim, extent: Dim) -> Expr:
    if dims.at_most(0, position) and dims.at_most(position + 1, extent):
        return const(True, "bool")
    if dims.at_most(position, -1) or dims.at_most(extent, position) or extent == 0:
        return const(False, "bool")
    return node("inside", "bool", indices=(position, extent))


def both(*conditions: Expr) -> Expr:
    result = const(True, "bool")
    for condition in conditions:
        if condition.op == "const" and not condition.data:
            return condition
        if condition.op != "const":
            result = condition if result.op == "const" else apply("and", result, condition)
    return result


def identity_of(op: str, dtype: str) -> Expr:
    """What a reduction over nothing gives."""
    if op in ("add", "mul"):
        return const(op == "mul", dtype)
    if is_float(dtype):
        return const(-math.inf if op == "max" else math.inf, dtype)
    if dtype == "bool":
        return const(op == "min", dtype)
    limits = np.iinfo(dtype)
    return const(limits.min if op == "max" else limits.max, dtype)


def reduce_over(op: str, axes: Sequence[Axis], body: Expr) -> Expr:
    body = widened(body)
    if any(axis.extent == 0 for axis in axes):
        return identity_of(op, body.dtype)
    kept = tuple(axis for axis in axes if axis.extent != 1)
    return node("reduce", body.dtype, (body,), axes=kept, data=op) if kept else body


def reduce(op: str, extents: Sequence[Dim], body: Callable[[list[Dim]], Expr]) -> Expr:
    axes = new_axes(extents)
    return reduce_over(op, axes, body([axis.dim for axis in axes]))


def lookup(value: Expr, extent: Dim, *, from_end: bool = True) -> Dim:
    """`value` as a checked index. With `from_end`, a negative one counts from the end."""
    value = cast(value, "int64")
    if value.op == "const":
        position: Dim = value.data + extent if from_end and value.data < 0 else value.data
        if inside(position, extent) is const(True, "bool"):
            return position
    if from_end:
        value = select(apply("lt", value, 0), value + index(extent), value)
    return Lookup(value, extent).dim


def walk(root: Expr, *, stop: frozenset[str] = frozenset()) -> Iterator[Expr]:
    """Each node once, children first. Nodes whose op is in `stop` are not entered."""
    return iter((*(_below(root, stop) if stop else root.below), root))


def _below(root: Expr, stop: frozenset[str]) -> tuple[Expr, ...]:
    found: dict[Expr, None] = {}
    _collect(root, stop, found)
    return tuple(found)


def _collect(expr: Expr, stop: frozenset[str], found: dict[Expr, None]) -> None:
    if expr.op not in stop:
        for child in expr.children:
            if child not in found:
                _collect(child, stop, found)
                found[child] = None


def find(root: Expr, op: str) -> list[Expr]:
    return [expr for expr in walk(root) if expr.op == op]


def loop_nodes(root: Expr) -> list[Expr]:
    return [expr for expr in walk(root) if expr.op in LOOPS]


def free_axes(expr: Expr) -> frozenset[Axis]:
    return frozenset(leaf for leaf in expr.leaves if isinstance(leaf, Axis))


class Rewriter:
    """Rebuilds expressions bottom-up, with atoms given new values and nodes replaced.

    `edit` sees each original node and its rebuilt form, and returns the one to use. `rebind` gives
    the axes that take the place of one that a loop binds.
    """

    def __init__(
        self,
        values: Mapping[Atom, Dim] | None = None,
        edit: Callable[[Expr, Expr], Expr] | None = None,
        rebind: Mapping[Axis, Sequence[Axis]] | None = None,
    ) -> None:
        self._values, self._edit, self._rebind = values or {}, edit, rebind or {}
        self._done: dict[Expr, Expr] = {}
        self._dims: dict[Dim, Dim] = {}

    def dim(self, d: Dim) -> Dim:
        if d not in self._dims:
            self._dims[d] = dims.map_atoms(d, self._atom)
        return self._dims[d]

    def _atom(self, atom: Atom) -> Dim:
        if atom in self._values:
            return self._values[atom]
        if isinstance(atom, Lookup):
            return Lookup(self(atom.expr), self.dim(atom.extent)).dim
        operands = [self.dim(operand) for operand in atom.operands]
        return atom.dim if tuple(operands) == atom.operands else atom.rebuild(operands)

    def __call__(self, expr: Expr) -> Expr:
        if expr not in self._done:
            rebuilt = self._rebuild(expr)
            self._done[expr] = self._edit(expr, rebuilt) if self._edit else rebuilt
        return self._done[expr]

    def _rebuild(self, expr: Expr) -> Expr:
        args = tuple(map(self, expr.args))
        indices = tuple(map(self.dim, expr.indices))
        axes = tuple(new for axis in expr.axes for new in self._rebind.get(axis, [axis]))
        if (args, indices, axes) == (expr.args, expr.indices, expr.axes):
            return expr
        if expr.op == "inside":
            return inside(*indices)
        if expr.op == "index":
            return index(indices[0])
        if expr.op in ("guard", "select"):
            return select(*args, lazy=expr.op == "guard")
        if is_half_cast(expr):
            return (rounded if is_optional_rounding(expr) else cast)(args[0], expr.dtype)
        if expr.op == "and" and expr.dtype == "bool":
            return both(*args)
        return node(expr.op, expr.dtype, args, indices=indices, axes=axes, data=expr.data)


def substitute(root: Expr, values: Mapping[Atom, Dim]) -> Expr:
    return Rewriter(values)(root)


def replace(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    return Rewriter(edit=lambda old, rebuilt: replacements.get(old, rebuilt))(root)
