"""A small builder of TIR functions. Indices stay `Dim`s until emitted, so constants fold."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from tvm import ir, tirx

from tvmpack import dims
from tvmpack.arrays import converted
from tvmpack.dims import Atom, Dim, Extreme, Quotient
from tvmpack.dtypes import is_half, itemsize

Value: TypeAlias = Any  # a TIR expression
Condition: TypeAlias = Any  # a TIR expression, or a bool where it is known

SCRATCH_ALIGNMENT = 64
# The names of cells, by which the C printer knows them. A flag holds booleans.
CELL, FLAG = "cell", "flag"
# The attribute of a function that has the inline assembly for each name that it calls.
ASSEMBLY = "assembly"


def type_name(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def _stored_type(dtype: str) -> str:
    return "uint8" if dtype == "bool" else "uint16" if is_half(dtype) else dtype


def lanes_of(value: Value) -> int:
    return int(value.ty.dtype.lanes)


def dtype_of(value: Value) -> str:
    return str(value.ty.dtype).partition("x")[0]


def widen(value: Value, lanes: int) -> Value:
    return value if lanes_of(value) == lanes else tirx.Broadcast(value, lanes)


def number(value: float, dtype: str, lanes: int = 1) -> Value:
    if is_half(dtype):
        return number(converted(value, dtype).view("uint16").item(), "uint16", lanes)
    if dtype.startswith("float"):
        return widen(tirx.FloatImm(dtype, value), lanes)
    if value >= 2**63:
        return widen(tirx.Cast(dtype, tirx.IntImm("int64", int(value) - 2**64)), lanes)
    return widen(tirx.IntImm(dtype, int(value)), lanes)


def intrinsic(name: str, *args: Value) -> Value:
    """An LLVM intrinsic whose result has the type of its first argument."""
    return tirx.call_llvm_pure_intrin(str(args[0].ty.dtype), f"llvm.{name}", *args)


class Local(Atom):
    """An integer variable of the function being built."""

    def __init__(self, name: str, interval: dims.Interval) -> None:
        self.key, self.interval = f"{name}{interval}", interval


@dataclass(frozen=True)
class Memory:
    """An array, or the part of one from `base` on. Booleans are bytes, and 16-bit floats bits."""

    buffer: Any
    dtype: str
    base: Dim = 0

    def at(self, offset: Dim) -> Memory:
        return Memory(self.buffer, self.dtype, self.base + offset)


class Cell:
    """A mutable variable; LLVM keeps it in a register."""

    def __init__(self, code: Code, dtype: str, lanes: int) -> None:
        self._code, self._dtype, self._lanes = code, dtype, lanes
        stored = type_name(_stored_type(dtype), lanes)
        name = FLAG if dtype == "bool" else CELL
        self._buffer = tirx.decl_buffer((1,), stored, name, scope="local", layout=None)
        code.prologue.append(tirx.AllocBuffer(self._buffer))

    def get(self) -> Value:
        """Reads the cell where the result is used, so use that before the next `set`."""
        return _from_stored(tirx.BufferLoad(self._buffer, [0]), self._dtype)

    def set(self, value: Value) -> None:
        stored = _to_stored(widen(value, self._lanes))
        self._code.emit(tirx.BufferStore(self._buffer, stored, [0]))


def _to_stored(value: Value) -> Value:
    if dtype_of(value) != "bool":
        return value
    return tirx.Select(value, *(number(bit, "uint8", lanes_of(value)) for bit in (1, 0)))


def same(a: Value, b: Value) -> Value:
    """`a == b`. TVM would compare booleans as floats."""
    return tirx.EQ(_to_stored(a), _to_stored(b))


def _from_stored(value: Value, dtype: str) -> Value:
    return tirx.NE(value, number(0, "uint8", lanes_of(value))) if dtype == "bool" else value


class Code:
    def __init__(self) -> None:
        self.params: list[Any] = []
        self.prologue: list[Any] = []
        self.scratch_bytes: Dim = 0
        self._blocks: list[list[Any]] = [[]]
        self._variables: dict[Atom, Value] = {}
        self._serials = itertools.count()
        self._settled: dict[int, Value] = {}
        self._assembly: dict[str, str] = {}
        self._scratch = tirx.Var("scratch", ir.PointerType(ir.PrimType("uint8"), "global"))

    def pointer_param(self, name: str, dtype: str) -> Memory:
        pointer = tirx.Var(name, ir.PointerType(ir.PrimType(_stored_type(dtype)), "global"))
        self.params.append(pointer)
        return self._declare(name, dtype, pointer)

    def size_param(self, name: str, atom: Atom) -> Dim:
        self.params.append(self._variables.setdefault(atom, tirx.Var(name, "int64")))
        return atom.dim

    def scratch_param(self) -> None:
        self.params.append(self._scratch)

    def _declare(self, name: str, dtype: str, pointer: Value) -> Memory:
        # Callers' arrays are aligned to their elements only.
        buffer = tirx.decl_buffer(
            (tirx.IntImm("int64", 2**62),),
            _stored_type(dtype),
            name,
            data_alignment=itemsize(dtype),
            layout=None,
        )
        self.prologue.append(tirx.DeclBuffer(buffer, data=pointer))
        return Memory(buffer, dtype)

    def scratch(self, dtype: str, count: Dim) -> Memory:
        """An array in this thread's own memory. `count` may depend on the sizes alone."""
        start = tirx.handle_add_byte_offset(self._scratch, self.index(self.scratch_bytes))
        self.scratch_bytes += dims.round_up(count * itemsize(dtype), SCRATCH_ALIGNMENT)
        return self._declare("scratch", dtype, start)

    def function(self) -> Any:
        function = tirx.PrimFunc(self.params, _sequence([*self.prologue, *self._blocks[0]]))
        return function.with_attr(ASSEMBLY, self._assembly) if self._assembly else function

    def assembly(self, name: str, text: str, dtype: str, *operands: Value) -> Value:
        """TIR has none, so this calls `name`, and `objects.py` puts LLVM's `text` in its place."""
        self._assembly[name] = text
        return tirx.call_pure_extern(dtype, name, *operands)

    def emit(self, statement: Any) -> None:
        self._blocks[-1].append(statement)

    def let(self, value: Value) -> Value:
        """`value`, computed here once.

        Not a `Bind`: TVM's analyser substitutes those into each other, in exponential time.
        """
        if isinstance(value, tirx.Var | tirx.IntImm | tirx.FloatImm) or id(value) in self._settled:
            return value
        result = self.cell(value).get()
        self._settled[id(result)] = result
        return result

    def rough_quotient(self, a: Value, b: Value) -> Value:
        """`a / b` within a few units in the last place, for float32 where `b` is near 1 or more."""
        return tirx.Div(a, b)

    def cell(self, initial: Value) -> Cell:
        cell = Cell(self, dtype_of(initial), lanes_of(initial))
        cell.set(initial)
        return cell

    def local(self, value: Value, interval: dims.Interval) -> Dim:
        atom = Local(f"t{next(self._serials):05}", interval)
        self._variables[atom] = value
        return atom.dim

    def name(self, d: Dim) -> Dim:
        """`d`, computed here once."""
        if isinstance(d, int) or isinstance(dims.single_atom(d), Local):
            return d
        return self.local(self.let(self.index(d)), dims.interval(d))

    def index(self, d: Dim) -> Value:
        parts = []
        # The constant comes last, where it can become an instruction's displacement.
        for monomial, coefficient in dims.terms(d).items():
            values = [self._atom(atom) for atom in monomial]
            if coefficient != 1 or not values:
                values.append(tirx.IntImm("int64", coefficient))
            parts.append(functools.reduce(tirx.Mul, values))
        return functools.reduce(tirx.Add, parts) if parts else tirx.IntImm("int64", 0)

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Extreme):
            return (tirx.Min if atom.kind == "min" else tirx.Max)(*map(self.index, atom.operands))
        if not isinstance(atom, Quotient):
            return self._variables[atom]
        dividend, divisor = (
            self.index(atom.operands[0]),
            self.index(dims.maximum(atom.operands[1], 1)),
        )
        if not dims.at_most(0, atom.operands[0]):
            dividend, divisor = self.let(dividend), self.let(divisor)
            rounded_up = tirx.LT(tirx.Mod(dividend, divisor), self.index(0))
            return tirx.Sub(
                tirx.Div(dividend, divisor), tirx.Select(rounded_up, *map(self.index, (1, 0)))
            )
        return tirx.Cast("int64", tirx.Div(*(tirx.Cast("uint64", x) for x in (dividend, divisor))))

    def less(self, a: Dim, b: Dim) -> Condition:
        if dims.at_most(a + 1, b) or dims.at_most(b, a):
            return dims.at_most(a + 1, b)
        return tirx.LT(self.index(a), self.index(b))

    def equal(self, a: Dim, b: Dim) -> Condition:
        if a == b or dims.at_most(a + 1, b) or dims.at_most(b + 1, a):
            return a == b
        return tirx.EQ(self.index(a), self.index(b))

    def load(self, memory: Memory, offset: Dim, lanes: int = 1) -> Value:
        value = tirx.BufferLoad(memory.buffer, [self._address(memory, offset, lanes)])
        return _from_stored(self.let(value), memory.dtype)

    def store(self, memory: Memory, offset: Dim, value: Value) -> None:
        address = self._address(memory, offset, lanes_of(value))
        self.emit(tirx.BufferStore(memory.buffer, _to_stored(value), [address]))

    def prefetch(self, memory: Memory, offset: Dim, *, level: int, write: bool = False) -> None:
        """Ask for a line in the cache of that level. The address need not be valid."""
        address = tirx.address_of(
            tirx.BufferLoad(memory.buffer, [self._address(memory, offset, 1)])
        )
        flags = [tirx.IntImm("int32", flag) for flag in (int(write), 4 - level, 1)]
        self.emit(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, *flags)))

    def _address(self, memory: Memory, offset: Dim, lanes: int) -> Value:
        first = self.index(memory.base + offset)
        return first if lanes == 1 else tirx.Ramp(first, tirx.IntImm("int64", 1), lanes)

    @contextmanager
    def _block(self) -> Iterator[list[Any]]:
        self._blocks.append([])
        yield self._blocks[-1]
        self._blocks.pop()

    def loop(self, start: Dim, stop: Dim) -> Iterator[Dim]:
        """Use with `for`: the Python body runs once, or never if the loop is empty."""
        if dims.at_most(stop, start):
            return
        if stop - start == 1:
            yield start
            return
        start, count = self.name(start), self.index(self.name(stop - start))
        variable = tirx.Var("i", "int64")
        step = self.local(variable, (0, dims.interval(stop - start)[1] - 1))
        with self._block() as body:
            yield start + step
        self.emit(tirx.For(variable, self.index(0), count, tirx.ForKind.SERIAL, _sequence(body)))

    def grid(self, extents: Sequence[Dim], *, unrolled: bool = False) -> Iterator[list[Dim]]:
        if not extents:
            yield []
            return
        first = extents[0]
        for i in range(first) if unrolled and isinstance(first, int) else self.loop(0, first):
            for rest in self.grid(extents[1:], unrolled=unrolled):
                yield [i, *rest]

    def branches(self, condition: Condition) -> Iterator[bool]:
        """Use with `for`: the Python body runs for each outcome that is possible."""
        if isinstance(condition, bool):
            yield condition
            return
        with self._block() as if_true:
            yield True
        with self._block() as if_false:
            yield False
        otherwise = _sequence(if_false) if if_false else None
        self.emit(tirx.IfThenElse(condition, _sequence(if_true), otherwise))

    def when(self, condition: Condition) -> Iterator[bool]:
        return filter(None, self.branches(condition))

    def cases(self, value: Dim, options: Sequence[int]) -> Iterator[int]:
        """Branch on `value`, which must be one of `options`."""
        for matches in self.branches(len(options) == 1 or self.equal(value, options[0])):
            yield from options[:1] if matches else self.cases(value, options[1:])

    def strips(self, start: Dim, stop: Dim, widths: Sequence[int]) -> Iterator[tuple[Dim, int]]:
        """Cover a range with vectors of falling widths: each one's start and its lanes."""
        for width in widths:
            count = self.name((stop - start) // width)
            for i in self.loop(0, count):
                yield start + i * width, width
            start = start + count * width
        rest = stop - start
        if isinstance(rest, int):
            yield from [(start, rest)] if rest > 0 else []
        elif widths[-1] != 1:
            yield from ((i, 1) for i in self.loop(start, stop))


def all_of(conditions: Sequence[Condition]) -> Condition:
    if any(condition is False for condition in conditions):
        return False
    unknown = [condition for condition in conditions if condition is not True]
    return functools.reduce(tirx.And, unknown) if unknown else True


def _sequence(statements: list[Any]) -> Any:
    if len(statements) > 1:
        return tirx.SeqStmt(statements)
    return statements[0] if statements else tirx.Evaluate(0)
