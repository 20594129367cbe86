"""What a converter sees of an ONNX node, and the registry of converters."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from tvmpack import dims
from tvmpack.arrays import numpy_type
from tvmpack.compiler.frontends.onnx.sizes import sizes_in
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.graph import Graph, InvalidModel, Unsupported
from tvmpack.dims import Dim, Shape
from tvmpack.dtypes import DTYPES

_OPSET_OF_CALLS = 23


def dtype_of(element_type: int) -> str:
    if element_type not in onnx.TensorProto.DataType.values():
        raise InvalidModel(f"{element_type} is no ONNX element type")
    name = onnx.TensorProto.DataType.Name(element_type).lower()
    name = {"float": "float32", "double": "float64"}.get(name, name)
    if name not in DTYPES:
        raise Unsupported(f"tensors of type {name}")
    return name


def element_type(dtype: str) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(numpy_type(dtype)))


def subgraphs(proto: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in proto.attribute if attribute.HasField("g")]


def constant_of(name: str, tensor: onnx.TensorProto) -> Buffer:
    dtype_of(tensor.data_type)
    try:
        return ir.constant_buffer(name, numpy_helper.to_array(tensor))
    except ValueError:
        raise InvalidModel(f'the data of "{name}" does not fill its shape') from None


@dataclass(eq=False)
class TensorList(Buffer):
    """A sequence: `parts`, or else the rows of `stack`. It is never stored itself."""

    parts: tuple[Buffer, ...] = ()
    stack: Buffer | None = None


class AlreadyRefused(Exception):
    """A body's result comes from a node that has been listed as unsupported."""


class Importer(Protocol):
    graph: Graph
    opset: int
    converted: int  # how many nodes, counting a body's each time that it is entered

    def checkpoint(self) -> Callable[[], None]:
        """A function that takes back all that is added or refused from now on."""

    def enter(self, body: onnx.GraphProto, inputs: Sequence[Buffer]) -> list[Buffer]:
        """Add a subgraph's nodes, which also see the tensors around them. Returns its outputs."""

    def expand(
        self,
        nodes: Sequence[onnx.NodeProto],
        inputs: Mapping[str, Buffer],
        outputs: Sequence[str],
        opset: int,
    ) -> list[Buffer]:
        """Add nodes as the parts of the current one."""


class Node:
    def __init__(
        self,
        importer: Importer,
        proto: onnx.NodeProto,
        inputs: list[Buffer | None],
        used: Sequence[bool],
    ) -> None:
        self.importer, self.proto, self._used = importer, proto, used
        self.graph = importer.graph
        self.op = proto.op_type
        self.opset = importer.opset
        self.output_count = len(proto.output)
        self._inputs = inputs
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}
        # The importer refuses a node with an attribute that its converter never looked at.
        self.unread = set(self._attributes)

    @property
    def inputs(self) -> list[Buffer]:
        return [buffer for buffer in self._inputs if buffer is not None]

    def with_inputs(self, *inputs: Buffer | None) -> Node:
        """The same attributes, for another operator's converter."""
        other = copy.copy(self)
        other._inputs = list(inputs)
        return other

    def is_used(self, output: int) -> bool:
        return output < len(self._used) and self._used[output]

    def call(self, op: str, *inputs: Buffer | None, **attributes: Any) -> Buffer:
        """The first result of a standard operator, with all its checks."""
        return self.calls(op, 1, *inputs, **attributes)[0]

    def calls(self, op: str, count: int, *inputs: Buffer | None, **attributes: Any) -> list[Buffer]:
        names = ["" if x is None else f"x{position}" for position, x in enumerate(inputs)]
        given = {name: x for name, x in zip(names, inputs, strict=True) if x is not None}
        outputs = [f"y{position}" for position in range(count)]
        proto = onnx.helper.make_node(op, names, outputs, **attributes)
        return self.importer.expand([proto], given, outputs, _OPSET_OF_CALLS)

    def optional(self, position: int) -> Buffer | None:
        return self._inputs[position] if position < len(self._inputs) else None

    def __getitem__(self, position: int) -> Buffer:
        buffer = self.optional(position)
        if buffer is None:
            raise InvalidModel(f"input {position} is missing")
        return buffer

    def attr(self, name: str, default: Any = None) -> Any:
        self.unread.discard(name)
        if name not in self._attributes:
            return default
        value = onnx.helper.get_attribute_value(self._attributes[name])
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def choice(self, name: str, *known: Any) -> Any:
        """An attribute that must be one of `known`, the first of which is its default."""
        value = self.attr(name, known[0])
        if value not in known:
            raise Unsupported(f"{name}={value}")
        return value

    def ignore(self, *names: str) -> None:
        """Attributes that cannot change the result for the types and modes that we admit."""
        self.unread.difference_update(names)

    def array(self, position: int, what: str) -> NDArray[Any]:
        data = self[position].data
        if data is None:
            raise Unsupported(f'"{what}" that is not a constant')
        return data

    def sizes(
        self, position: int, what: str, *, signed: bool = False, saturating: bool = False
    ) -> list[Dim]:
        """An input that decides a shape. If the data does, the options say how it is read."""
        return sizes_in(self.graph, self[position], what, signed, saturating)

    def ints(self, name: str, position: int) -> list[int] | None:
        """A list that older opsets give as an attribute and newer ones as an input."""
        if self.optional(position) is None:
            value = self.attr(name)
            return None if value is None else list(value)
        return [int(value) for value in self.array(position, name).flat]

    def constant(self, data: Any, dtype: str) -> Buffer:
        return ir.constant_buffer(self.graph.origin.name, np.asarray(data, numpy_type(dtype)))

    def compute(self, shape: Sequence[Dim], body: Callable[[list[Dim]], Expr]) -> Buffer:
        return self.graph.compute(shape, body)

    def broadcast_shape(self, *shapes: Sequence[Dim]) -> Shape:
        rank = max(map(len, shapes))
        result: list[Dim] = [1] * rank
        for shape in shapes:
            for axis, size in enumerate(shape, rank - len(shape)):
                if result[axis] == 1:
                    result[axis] = size
                elif size != 1:
                    result[axis] = self._broadcast_size(result[axis], size)
        return tuple(result)

    def _broadcast_size(self, a: Dim, b: Dim) -> Dim:
        for small, large in ((a, b), (b, a)):
            # Such as the length of x[-1:], which is 1 unless x is empty.
            if _is_at_most_one(small) and not _is_at_most_one(large) and small != 0:
                problem = f"an empty axis cannot be broadcast to {dims.render(large)}"
                self.graph.require(dims.minimum(large, 1), small, problem)
                return large
        return self.graph.unify(a, b, "broadcast sizes")

    def map(self, body: Callable[..., Expr], *inputs: Buffer) -> Buffer:
        """An elementwise operation, with NumPy's broadcasting."""
        shape = self.broadcast_shape(*(buffer.shape for buffer in inputs))
        return self.compute(shape, lambda i: body(*(broadcast(x, i) for x in inputs)))


def _is_at_most_one(size: Dim) -> bool:
    return dims.interval(size)[1] <= 1


def broadcast_index(shape: Sequence[Dim], index: Sequence[Dim]) -> list[Dim]:
    if len(shape) > len(index):
        raise InvalidModel(f"cannot broadcast {len(shape)} axes to {len(index)}")
    tail = index[len(index) - len(shape) :]
    return [0 if _is_at_most_one(size) else i for size, i in zip(shape, tail, strict=True)]


def broadcast(buffer: Buffer, index: Sequence[Dim]) -> Expr:
    return buffer[broadcast_index(buffer.shape, index)]


def axis_in(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidModel(f"axis {axis} is out of range for {rank} axes")
    return axis % rank


def axes_in(axes: Sequence[int], rank: int) -> list[int]:
    result = [axis_in(axis, rank) for axis in axes]
    if len(set(result)) != len(result):
        raise InvalidModel(f"axes {list(axes)} name an axis twice")
    return result


def put(items: Sequence[Dim], axes: Sequence[int], values: Sequence[Dim]) -> list[Dim]:
    """`items` with those at `axes` replaced."""
    replacements = dict(zip(axes, values, strict=True))
    return [replacements.get(axis, item) for axis, item in enumerate(items)]


def expect(condition: bool, problem: str) -> None:
    if not condition:
        raise InvalidModel(problem)


# It may give None for an output that it cannot compute.
Converter = Callable[[Node], Buffer | Sequence[Buffer | None]]
CONVERTERS: dict[str, Converter] = {}
_C = TypeVar("_C", bound=Converter)


def converts(*operators: str) -> Callable[[_C], _C]:
    def register(converter: _C) -> _C:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return register
