"""Operations on TIR's scalars and vectors, as C.

TIR's vectors have any length. GCC takes those that are longer than a register apart element by
element, so each is held here as several pieces, of which only the last may be short.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvmpack.compiler.c_printer import spelling
from tvmpack.compiler.c_printer.body import Body
from tvmpack.compiler.c_printer.spelling import LOOSE, PRIMARY, UNARY, Text, call, type_name
from tvmpack.dtypes import is_float, is_half, itemsize


@dataclass(frozen=True)
class Value:
    dtype: str
    lanes: int
    pieces: Sequence[Text]

    @property
    def scalar(self) -> Text:
        assert self.lanes == 1
        return self.pieces[0]


class Vectors:
    def __init__(self, body: Body, register_lanes: int) -> None:
        self.body, self._width = body, register_lanes

    def spans(self, lanes: int) -> list[range]:
        """The lanes of each piece."""
        return [range(i, min(i + self._width, lanes)) for i in range(0, lanes, self._width)]

    def variable(self, dtype: str, lanes: int) -> Value:
        stem = "is" if dtype == "bool" else "n" if (dtype, lanes) == ("int64", 1) else "v"
        name, spans = self.body.fresh(stem), self.spans(lanes)
        names = [name] if len(spans) == 1 else [f"{name}_{i}" for i in range(len(spans))]
        for own, span in zip(names, spans, strict=True):
            self.body.declare(type_name(dtype, len(span)), own)
        return Value(dtype, lanes, list(map(Text, names)))

    def assign(self, variable: Value, value: Value) -> Value:
        for name, piece in zip(variable.pieces, value.pieces, strict=True):
            self.body.assign(name, piece)
        return variable

    def named(self, value: Value) -> Value:
        """`value` in a form that may be repeated."""
        if all(piece.is_simple for piece in value.pieces):
            return value
        return self.assign(self.variable(value.dtype, value.lanes), value)

    def map(self, dtype: str, piece: Callable[..., Text], *operands: Value) -> Value:
        """`piece` is given the lanes of each piece, and that piece of each operand."""
        lanes = operands[0].lanes
        columns = zip(map(len, self.spans(lanes)), *(x.pieces for x in operands), strict=True)
        return Value(dtype, lanes, [piece(*column) for column in columns])

    def elements(self, value: Value) -> list[Text]:
        value, test = self.named(value), " != 0" * (value.dtype == "bool")
        return [
            Text(f"{piece}[{lane}]{test}", LOOSE if test else PRIMARY) if len(span) > 1 else piece
            for piece, span in zip(value.pieces, self.spans(value.lanes), strict=True)
            for lane in range(len(span))
        ]

    def joined(self, dtype: str, elements: Sequence[Text]) -> Value:
        pieces = []
        for span in self.spans(len(elements)):
            own = elements[span.start : span.stop]
            listed = ", ".join(f"-{x.within(PRIMARY)}" if dtype == "bool" else x for x in own)
            vector = Text(f"(({type_name(dtype, len(own))}){{{listed}}})")
            pieces.append(own[0] if len(own) == 1 else vector)
        return Value(dtype, len(elements), pieces)

    def by_element(self, dtype: str, element: Callable[..., Text], *operands: Value) -> Value:
        if operands[0].lanes == 1:
            return Value(dtype, 1, [element(*(x.scalar for x in operands))])
        columns = zip(*map(self.elements, operands), strict=True)
        return self.joined(dtype, [element(*column) for column in columns])

    def shuffled(self, values: Sequence[Value], positions: Sequence[int]) -> Value:
        values, dtype = list(map(self.named, values)), values[0].dtype
        elements: list[Text] = []
        whole = {}
        for value in values:
            for piece, span in zip(value.pieces, self.spans(value.lanes), strict=True):
                whole[tuple(len(elements) + lane for lane in span)] = piece
            elements += self.elements(value)
        pieces: list[Text] = []
        for span in self.spans(len(positions)):
            own = tuple(positions[span.start : span.stop])
            pieces += (
                [whole[own]]
                if own in whole
                else self.joined(dtype, [elements[position] for position in own]).pieces
            )
        return Value(dtype, len(positions), pieces)

    def broadcast(self, value: Value, lanes: int) -> Value:
        dtype, spans = value.dtype, self.spans(lanes)
        scalar = (self.named(value) if len(spans) > 1 else value).scalar
        element = f"-{scalar.within(PRIMARY)}" if dtype == "bool" else scalar
        pieces = [
            call("SPLAT", type_name(dtype, len(span)), element) if len(span) > 1 else scalar
            for span in spans
        ]
        return Value(dtype, lanes, pieces)

    def arithmetic(self, a: Value, operator: str, b: Value) -> Value:
        dtype = a.dtype
        if is_half(dtype):
            wide_a, wide_b = self.cast(a, "float32"), self.cast(b, "float32")
            return self.cast(self.arithmetic(wide_a, operator, wide_b), dtype)

        def piece(lanes: int, x: Text, y: Text) -> Text:
            if x.is_literal and (y.is_literal or operator in ("<<", ">>")):
                x = spelling.cast(type_name(dtype, 1), x)
            result = spelling.binary(x, operator, y)
            return _narrowed(result, dtype) if lanes == 1 else result

        # The lanes that fill up a short piece could divide by zero.
        if operator in "/%" and not is_float(dtype):
            return self.by_element(dtype, lambda x, y: piece(1, x, y), a, b)
        return self.map(dtype, piece, a, b)

    def compare(self, a: Value, operator: str, b: Value) -> Value:
        if is_half(a.dtype):
            a, b = self.cast(a, "float32"), self.cast(b, "float32")
        if a.dtype == "bool":
            a, b = self.cast(a, "int32"), self.cast(b, "int32")

        def piece(lanes: int, x: Text, y: Text) -> Text:
            result = spelling.binary(x, operator, y)
            is_mask = lanes == 1 or itemsize(a.dtype) == 4
            return result if is_mask else call("CONVERT", type_name("bool", lanes), result)

        return self.map("bool", piece, a, b)

    def logical(self, a: Value, operator: str, b: Value) -> Value:
        def piece(lanes: int, x: Text, y: Text) -> Text:
            return spelling.binary(x, operator * (2 if lanes == 1 else 1), y)

        return self.map("bool", piece, a, b)

    def inverted(self, value: Value) -> Value:
        def piece(lanes: int, x: Text) -> Text:
            if (value.dtype, lanes) == ("bool", 1):
                return Text(f"!{x.within(UNARY)}", LOOSE)
            result = Text(f"~{x.within(UNARY)}", UNARY)
            is_plain = lanes > 1 or not (x.is_literal or itemsize(value.dtype) < 4)
            return result if is_plain else spelling.cast(type_name(value.dtype, 1), result)

        return self.map(value.dtype, piece, value)

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        if condition.lanes != a.lanes:
            condition = self.broadcast(condition, a.lanes)

        def piece(lanes: int, test: Text, x: Text, y: Text) -> Text:
            c_type = type_name(a.dtype, lanes)
            if lanes > 1:
                return call("SELECT", c_type, test, x, y)
            result = spelling.conditional(test, x, y)
            return spelling.cast(c_type, result) if x.is_literal and y.is_literal else result

        return self.map(a.dtype, piece, condition, a, b)

    def macro(self, name: str, *operands: Value) -> Value:
        """One that takes the type first, and serves scalars and vectors alike."""
        dtype = operands[0].dtype
        return self.map(dtype, lambda n, *xs: call(name, type_name(dtype, n), *xs), *operands)

    def function(self, name: str, dtype: str, *operands: Value) -> Value:
        """A C function of scalars, on each lane."""
        if len(operands) > 1:
            return self.by_element(dtype, lambda *xs: call(name, *xs), *operands)

        def piece(lanes: int, x: Text) -> Text:
            return call(name, x) if lanes == 1 else call("EACH", type_name(dtype, lanes), name, x)

        return self.map(dtype, piece, *operands)

    def constant(self, number: float, dtype: str, lanes: int = 1) -> Value:
        return self.broadcast(Value(dtype, 1, [spelling.literal(number, dtype)]), lanes)

    def cast(self, value: Value, dtype: str) -> Value:
        source, lanes = value.dtype, value.lanes
        if source == dtype:
            return value
        if source == "bool":
            return self.select(value, *(self.constant(bit, dtype, lanes) for bit in (1, 0)))
        if dtype == "bool":
            return self.compare(value, "!=", self.constant(0, source, lanes))
        if is_half(source):
            return self.cast(self._half(f"from_{source}", "float32", value), dtype)
        if is_half(dtype):
            return self._half(f"to_{dtype}", dtype, self.cast(value, "float32"))

        def piece(lanes: int, x: Text) -> Text:
            c_type = type_name(dtype, lanes)
            return spelling.cast(c_type, x) if lanes == 1 else call("CONVERT", c_type, x)

        return self.map(dtype, piece, value)

    def _half(self, name: str, dtype: str, value: Value) -> Value:
        """A conversion in halves.h."""
        if "bfloat16" in name:
            return self.function(name, dtype, value)

        def piece(lanes: int, x: Text) -> Text:
            return call(name if lanes == 1 else f"{name}x{1 << (lanes - 1).bit_length()}", x)

        return self.map(dtype, piece, value)

    def reinterpret(self, value: Value, dtype: str) -> Value:
        def piece(lanes: int, x: Text) -> Text:
            source, c_type = type_name(value.dtype, lanes), type_name(dtype, lanes)
            if source == c_type:
                return x
            return call("BITS", c_type, source, x) if lanes == 1 else spelling.cast(c_type, x)

        return self.map(dtype, piece, value)

    def words(self, value: Value) -> Value:
        """Each four bytes as an int32."""
        if itemsize(value.dtype) == 2:
            parts = zip(value.pieces, map(len, self.spans(value.lanes)), strict=True)
            halves = [
                Value(
                    "int32",
                    n // 2,
                    [call("BITS", type_name("int32", n // 2), type_name(value.dtype, n), x)],
                )
                for x, n in parts
            ]
            return halves[0] if len(halves) == 1 else self.shuffled(halves, range(value.lanes // 2))
        if any(len(span) != 4 for span in self.spans(value.lanes)):
            value = Vectors(self.body, 4).joined(value.dtype, self.elements(value))
        source = type_name(value.dtype, 4)
        return self.joined("int32", [call("BITS", "int32_t", source, x) for x in value.pieces])


def _narrowed(result: Text, dtype: str) -> Text:
    """C computes with small integers as `int`."""
    return spelling.cast(type_name(dtype, 1), result) if itemsize(dtype) < 4 else result
