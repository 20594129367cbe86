"""A quantised ONNX model whose activations are no longer rounded to their steps.

They become floats that count steps, and keep their limits, which often stand for a ReLU. What the
weights lost cannot be had back.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tvmpack.verify.onnx_graphs import constant, graphs, replace_nodes, tensor_types

_RANGES: dict[int, np.iinfo[Any]] = {
    TensorProto.UINT8: np.iinfo("uint8"),
    TensorProto.INT8: np.iinfo("int8"),
    TensorProto.UINT16: np.iinfo("uint16"),
    TensorProto.INT16: np.iinfo("int16"),
}
_MOVES = {"Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "MaxPool", "Identity"}
_PRODUCTS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}
_FUSED = ("QLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM", "QAttention", "QGemm")


def unround(model: onnx.ModelProto) -> bool:
    """False, with the model spoilt, if it rounds in a way that this cannot undo."""
    return _Unrounder(model).run()


class _Unrounder:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph, self._types = model.graph, tensor_types(model)
        self._weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self._weights |= {
            node.output[0]: node.attribute[0].t
            for node in model.graph.node
            if node.op_type == "Constant"
        }
        self._serials = itertools.count()
        self._nodes: list[onnx.NodeProto] = []
        self._floats: set[str] = set()  # the tensors that were integers

    def run(self) -> bool:
        *inner, graph = graphs(self._graph)
        if any("Quantize" in node.op_type for body in inner for node in body.node):
            return False
        if not all(map(self._convert, graph.node)):
            return False
        replace_nodes(graph, self._nodes)
        del graph.value_info[:]
        return self._floats.isdisjoint(value.name for value in graph.output)

    def _convert(self, node: onnx.NodeProto) -> bool:
        op, y = node.op_type, node.output[0]
        x, rest = node.input[0] if node.input else "", list(node.input[1:]) + [""] * 3
        reads_floats = not self._floats.isdisjoint(node.input)
        if op == "QuantizeLinear" and x not in self._weights:
            limits = _RANGES.get(self._types.get(y, 0))
            if limits is None or not self._is_scalar(rest[0]):
                return False
            steps = self._add("Add", self._add("Div", x, rest[0]), self._float(rest[1]))
            steps = self._add("Max", steps, self._number(limits.min))
            self._add("Min", steps, self._number(limits.max), result=y)
        elif op == "DynamicQuantizeLinear":
            _, scale, zero = node.output
            self._nodes.append(helper.make_node(op, [x], [self._name(), scale, zero]))
            self._add("Add", self._add("Div", x, scale), self._float(zero), result=y)
        elif op == "DequantizeLinear" and reads_floats:
            self._add("Mul", self._add("Sub", x, self._float(rest[1])), rest[0], result=y)
            return True
        elif op in _PRODUCTS and reads_floats:
            if op == "ConvInteger" and rest[2] and not self._is_scalar(rest[2]):
                return False
            pairs = (x, rest[1]), (rest[0], rest[2])
            sides = [self._add("Sub", *map(self._float, pair)) for pair in pairs]
            self._add(_PRODUCTS[op], *sides, result=y)
            self._nodes[-1].attribute.extend(node.attribute)
        else:
            self._nodes.append(node)
            if not reads_floats or op in ("Cast", "Shape"):
                return not op.startswith(_FUSED)
            if op not in _MOVES:
                return False
        self._floats.add(y)
        return True

    def _is_scalar(self, name: str) -> bool:
        return name in self._weights and numpy_helper.to_array(self._weights[name]).size == 1

    def _name(self) -> str:
        return f"unrounded {next(self._serials)}"

    def _add(self, op: str, *inputs: str, result: str = "", **attributes: Any) -> str:
        self._nodes.append(helper.make_node(op, inputs, [result or self._name()], **attributes))
        return str(self._nodes[-1].output[0])

    def _number(self, value: float) -> str:
        self._nodes.append(constant(name := self._name(), np.float32(value)))
        return name

    def _float(self, name: str) -> str:
        """An absent zero point is 0."""
        return self._add("Cast", name, to=TensorProto.FLOAT) if name else self._number(0)
