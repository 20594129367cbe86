"""TIR's expressions as C. What one needs computed first is added to the function's body."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import tvm_ffi
from tvm import tirx
from tvm.target import codegen

from tvmpack.compiler.c_printer import dots, spelling
from tvmpack.compiler.c_printer.body import Body
from tvmpack.compiler.c_printer.spelling import SUM, Text, Unprintable, call, type_name
from tvmpack.compiler.c_printer.vectors import Value, Vectors
from tvmpack.compiler.schedules.code import FLAG, dtype_of, lanes_of
from tvmpack.compiler.schedules.cpu import bfloat_instructions, crossed, neon, x86
from tvmpack.dtypes import arithmetic_type, is_float, itemsize
from tvmpack.emit import c_text

_ARITHMETIC = {
    "Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "Mod": "%", "LShift": "<<", "RShift": ">>",
    "BitwiseAnd": "&", "BitwiseOr": "|", "BitwiseXor": "^",
}  # fmt: skip
_COMPARISONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
# TIR's and LLVM's names for them are C's.
_LIBM = (
    "acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf exp exp2 fabs floor fma "
    "fmod hypot ldexp log log10 log1p log2 nearbyint nextafter pow sin sinh sqrt tan tanh trunc"
)


class Array(NamedTuple):
    """A pointer to elements. An index counts whole vectors where the buffer's type is one."""

    name: str
    dtype: str
    lanes: int = 1


class Expressions:
    def __init__(self, register_lanes: int) -> None:
        self.body = Body()
        self.ops = Vectors(self.body, register_lanes)
        self.variables: dict[Any, Value] = {}
        self.pointers: dict[Any, str] = {}  # by TIR's variable or buffer
        self._cells: dict[Any, Value | None] = {}

    def bind(self, variable: Any, node: Any) -> None:
        value = self.value(node)
        self.variables[variable] = self.ops.assign(self.ops.variable(*type_of(node)), value)

    def _array(self, buffer: Any) -> Array:
        return Array(self.pointers[buffer], *buffer_type(buffer))

    @staticmethod
    def _scaled(array: Array, index: Text) -> Text:
        return index if array.lanes == 1 else spelling.binary(index, "*", Text(str(array.lanes)))

    def _places(self, array: Array, indices: Sequence[Any], lanes: int) -> tuple[list[Text], bool]:
        """The index of each lane, and whether they follow each other."""
        if len(indices) != 1:
            raise Unprintable("a buffer that is not flat")
        (index,) = indices
        is_run = isinstance(index, tirx.Ramp) and _is_number(index.stride, 1)
        if not is_run and lanes_of(index) > 1:
            firsts = [self._scaled(array, x) for x in self.ops.elements(self.value(index))]
            return [_plus(first, i) for first in firsts for i in range(array.lanes)], False
        first = self.value(index.base if is_run else index)
        last_span = len(self.ops.spans(lanes)[-1])
        first = self.ops.named(first) if last_span & (last_span - 1) else first
        return [_plus(self._scaled(array, first.scalar), i) for i in range(lanes)], True

    def _cell(self, buffer: Any) -> Value:
        dtype, lanes = buffer_type(buffer)
        cell = self._cells[buffer] or self.ops.variable(
            "bool" if buffer.name == FLAG else dtype, lanes
        )
        self._cells[buffer] = cell
        return cell

    def _load(self, node: Any) -> Value:
        if node.source in self._cells:
            return self.ops.cast(self._cell(node.source), dtype_of(node))
        array, lanes = self._array(node.source), lanes_of(node)
        places, is_run = self._places(array, node.indices, lanes)
        dtype, pieces = "uint8" if array.dtype == "bool" else array.dtype, []
        for span in self.ops.spans(lanes):
            if is_run and len(span) > 1 and len(span).bit_count() == 1:
                start = element_address(array.name, places[span.start])
                pieces.append(call("LOAD", type_name(dtype, len(span)), start))
            else:
                elements = [Text(f"{array.name}[{places[lane]}]") for lane in span]
                pieces += self.ops.joined(dtype, elements).pieces
        return self.ops.cast(Value(dtype, lanes, pieces), array.dtype)

    def value(self, node: Any) -> Value:
        ops, kind = self.ops, type(node).__name__
        if kind in ("Add", "Sub", "Cast") and (plainer := self._index_idiom(node)):
            return plainer
        if kind in _ARITHMETIC:
            return ops.arithmetic(self.value(node.a), _ARITHMETIC[kind], self.value(node.b))
        if kind in _COMPARISONS:
            if kind == "NE" and _is_flag(node.a) and _is_number(node.b, 0):
                return self._cell(node.a.source)
            return ops.compare(self.value(node.a), _COMPARISONS[kind], self.value(node.b))
        match kind:
            case "IntImm" | "FloatImm":
                return ops.constant(node.value, dtype_of(node))
            case "Var" if node in self.variables:
                return self.variables[node]
            case "Var":
                raise Unprintable(f"the variable {node.name}, which is no whole axis of a tensor")
            case "TensorLoad":
                return self._load(node)
            case "Cast":
                return ops.cast(self.value(node.value), dtype_of(node))
            case "Broadcast":
                return ops.broadcast(self.value(node.value), lanes_of(node))
            case "Ramp":
                dtype, lanes = type_of(node)
                steps = ops.joined(dtype, [spelling.literal(i, dtype) for i in range(lanes)])
                base, stride = (
                    ops.broadcast(self.value(x), lanes) for x in (node.base, node.stride)
                )
                return ops.arithmetic(base, "+", ops.arithmetic(steps, "*", stride))
            case "Shuffle":
                positions = [int(index) for index in node.indices]
                return ops.shuffled([self.value(vector) for vector in node.vectors], positions)
            case "And" | "Or":
                operator = "&" if kind == "And" else "|"
                return ops.logical(self.value(node.a), operator, self.value(node.b))
            case "Not" | "BitwiseNot":
                return ops.inverted(self.value(node.a))
            case "Select":
                return self._select(node)
            case "Min" | "Max":
                return self._extreme(kind, self.value(node.a), self.value(node.b))
            case "FloorDiv" | "FloorMod":
                name = "floor_divide" if kind == "FloorDiv" else "floor_remainder"
                a, b, dtype = self.value(node.a), self.value(node.b), dtype_of(node)
                if dtype.startswith("uint"):
                    return ops.arithmetic(a, "/" if kind == "FloorDiv" else "%", b)
                return ops.cast(ops.function(name, "int64", a, b), dtype)
            case "Let":
                self.bind(node.var, node.value)
                return self.value(node.body)
            case "Call":
                return self._call(node)
        raise Unprintable(f"an expression of the kind {kind}")

    def _index_idiom(self, node: Any) -> Value | None:
        """The differences and quotients of `Code.index`, as a person would write them."""
        if type_of(node) != ("int64", 1):
            return None
        match node:
            case (
                tirx.Add(a=a, b=tirx.Mul(a=x, b=tirx.IntImm(value=n)))
                | tirx.Add(a=tirx.Mul(a=x, b=tirx.IntImm(value=n)), b=a)
            ) if -(2**63) < n < 0:
                first, less = self.value(a), self.value(x)
                if n != -1:
                    less = self.ops.arithmetic(less, "*", self.ops.constant(-n, "int64"))
                return self.ops.arithmetic(first, "-", less)
            case tirx.Cast(value=tirx.Div(a=tirx.Cast(value=a), b=tirx.Cast(value=b)) as inner):
                if (dtype_of(inner), dtype_of(a), dtype_of(b)) == ("uint64", "int64", "int64"):
                    return self.ops.function("divide", "int64", self.value(a), self.value(b))
            case tirx.Sub(a=tirx.Div(a=a, b=b), b=tirx.Select() as correction):
                zero, one = (tirx.IntImm("int64", number) for number in (0, 1))
                expected = tirx.Select(tirx.LT(tirx.Mod(a, b), zero), one, zero)
                if tvm_ffi.structural_equal(correction, expected):
                    return self.ops.function("round_down", "int64", self.value(a), self.value(b))
        return None

    def _select(self, node: Any) -> Value:
        test = node.condition
        # A constant is no NaN, which spares ReLU a comparison.
        if isinstance(test, tirx.EQ) and test.a.same_as(test.b):
            constant = test.a.value if isinstance(test.a, tirx.Broadcast) else test.a
            if isinstance(constant, tirx.FloatImm) and constant.value == constant.value:
                return self.value(node.true_value)
        return self.ops.select(*map(self.value, (test, node.true_value, node.false_value)))

    def _extreme(self, kind: str, a: Value, b: Value) -> Value:
        if a.lanes == 1 and a.dtype in ("int64", "int32"):
            return self.ops.cast(self.ops.function(f"tp_{kind.lower()}", "int64", a, b), a.dtype)
        a, b = self.ops.named(a), self.ops.named(b)
        return self.ops.select(self.ops.compare(a, "<" if kind == "Min" else ">", b), a, b)

    def _call(self, node: Any) -> Value:
        ops, (name, args), (dtype, lanes) = self.ops, callee(node), type_of(node)
        if name == "if_then_else":
            # Only the side that is taken may be evaluated.
            result = ops.variable(dtype, lanes)
            with self.body.block(f"if ({self.value(args[0]).scalar})"):
                ops.assign(result, self.value(args[1]))
            with self.body.otherwise():
                ops.assign(result, self.value(args[2]))
            return result
        if dot := dots.macro_for(name, args, dtype):
            return ops.macro(dot[0], *map(self.value, dot[1]))
        if name == "reinterpret" and callee(args[0])[0].startswith("x86."):
            return self.value(args[0])  # a macro's result, which is in words already
        if name == "large_uint_imm":
            return ops.constant(int(args[0]) + (int(args[1]) << 32), dtype)
        if not re.fullmatch(r"[\w.]+", name) or any(not hasattr(x.ty, "dtype") for x in args):
            raise Unprintable(f"a call of {name}")
        values = [self.value(arg) for arg in args]
        if name == "reinterpret" and values[0].lanes == lanes:
            return ops.reinterpret(values[0], dtype)
        if name == "reinterpret" and itemsize(values[0].dtype) < 4 and dtype == "int32":
            return ops.words(values[0])
        if name.startswith(bfloat_instructions.PREFIX):
            macro = name.removeprefix("tvmpack_")
            return ops.map(dtype, lambda n, *xs: call(f"{macro}x{n}", *xs), *values)
        if name in ("likely", x86.IN_ORDER):
            return values[0]
        if name in ("fptosi.sat", "fptoui.sat"):
            return ops.function(f"saturate_{dtype}", dtype, *values)
        if name.startswith(neon.FUNCTION):
            lane = name.removeprefix(neon.FUNCTION)
            return ops.map(dtype, lambda _, *xs: call("FMA_LANE", *xs, lane), *values)
        if name == crossed.ACCUMULATE:
            return ops.macro("FMA", *values[1:], values[0])
        if name.startswith("arm.neon."):
            macro = name.removeprefix("arm.neon.").upper()
            return ops.map(dtype, lambda _, *xs: call(macro, *xs), *values)
        if name == "popcount":
            unsigned = ops.cast(values[0], f"uint{8 * itemsize(dtype)}")
            return ops.cast(ops.function("__builtin_popcountll", "int32", unsigned), dtype)
        if not values or not is_float(values[0].dtype):
            raise Unprintable(f"a call of {name}")
        wide = [ops.cast(x, arithmetic_type(x.dtype)) for x in values]
        return ops.cast(self._mathematics(name, wide), dtype)

    def _mathematics(self, name: str, values: Sequence[Value]) -> Value:
        ops, x = self.ops, values[0]
        one = ops.constant(1, x.dtype, x.lanes)
        match name:
            case "fmuladd":
                return ops.macro("FMA", *values)
            case "fabs" | "copysign" if all(len(span) > 1 for span in ops.spans(x.lanes)):
                return ops.macro(name.upper(), *values)
            case "isnan":
                x = ops.named(x)
                return ops.compare(x, "!=", x)
            case "round":
                return self._mathematics("nearbyint", values)
            case "rsqrt":
                return ops.arithmetic(one, "/", self._mathematics("sqrt", values))
            case "exp10":
                return self._mathematics("pow", [ops.constant(10, x.dtype, x.lanes), x])
            case "sigmoid":
                negated = ops.arithmetic(ops.constant(0, x.dtype, x.lanes), "-", x)
                below = ops.arithmetic(one, "+", self._mathematics("exp", [negated]))
                return ops.arithmetic(one, "/", below)
        known = _LIBM.split()
        if name not in known and name.removesuffix("f") not in known:
            raise Unprintable(f"a call of {c_text.comment(name)}")
        return ops.function(name + "f" * (name in known and x.dtype == "float32"), x.dtype, *values)


def type_of(node: Any) -> tuple[str, int]:
    return dtype_of(node), lanes_of(node)


def buffer_type(buffer: Any) -> tuple[str, int]:
    dtype, _, lanes = str(buffer.dtype).partition("x")
    return dtype, int(lanes or 1)


def callee(node: Any) -> tuple[str, list[Any]]:
    """What a call calls, without its namespace, and its arguments."""
    name = getattr(getattr(node, "op", None), "name", type(node).__name__).rpartition(".")[2]
    args = list(getattr(node, "args", []))
    if name in ("call_llvm_intrin", "call_llvm_pure_intrin"):
        return codegen.llvm_get_intrinsic_name(int(args[0])).removeprefix("llvm."), args[1:]
    if name in ("call_extern", "call_pure_extern"):
        return args[0].value, args[1:]
    return name, args


def _is_number(node: Any, number: int) -> bool:
    node = node.value if isinstance(node, tirx.Broadcast) else node
    return isinstance(node, tirx.IntImm) and node.value == number


def _is_flag(node: Any) -> bool:
    source = getattr(node, "source", None)
    return source is not None and source.name == FLAG and source.ty.layout is None


def _plus(index: Text, more: int) -> Text:
    if not more:
        return index
    # Into the constant that ends an index, if it has one.
    if index.level <= SUM and (found := re.fullmatch(r"(.* \+ )?(\d+)", index)):
        return Text(f"{found[1] or ''}{int(found[2]) + more}", index.level)
    return spelling.binary(index, "+", Text(str(more)))


def element_address(pointer: str, index: Text) -> Text:
    return Text(pointer if index == "0" else f"&{pointer}[{index}]", spelling.UNARY)
