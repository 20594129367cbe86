"""Make a quantised ONNX model a sound reference.

A value that lies within a rounding error of the middle between two steps may go either way, and
later layers amplify that. How much is measured, by running the reference with such errors added.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from tvmpack.verify.difference import relative_error, rms_error
from tvmpack.verify.onnx_graphs import constant, graphs, replace_nodes, tensor_types

# The input that each operator's rounding depends on: its data, or the scale of its result.
_ROUNDED_INPUT = {
    **dict.fromkeys(["QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul"], 0),
    **dict.fromkeys(["QLinearMatMul", "QLinearConv"], 6),
}
# The positions of each product's right-hand side and of its zero point.
_RIGHT_SIDE = {
    **dict.fromkeys(["MatMulInteger", "ConvInteger", "DynamicQuantizeMatMul"], (1, 3)),
    **dict.fromkeys(["QLinearMatMul", "QLinearConv"], (3, 5)),
    "MatMulIntegerToFloat": (1, 5),
}
# A few units in float32's last place: what another order of a sum gives.
NOISE = 2.0**-20
# The first two push every value up and down. The others are fine-grained patterns.
_PATTERNS = [(0, 0), (0, np.pi), *((1009 * k, k) for k in range(1, 7))]
_FREQUENCY, _PHASE = "noise frequency", "noise phase"
# A limit is this many times the largest deviation seen, and the second is never above the cap.
_MARGIN, _RMS_MARGIN, _MAX_RMS = 3, 2, 0.25

Inputs = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Spread:
    """How far a right result may be from the reference, by each measure."""

    largest: float
    rms: float


def spread(wanted: NDArray[Any], noisy: Sequence[NDArray[Any]]) -> Spread:
    usable = [other for other in noisy if np.isfinite(relative_error(other, wanted))]
    largest = max((relative_error(other, wanted) for other in usable), default=0)
    rms = max((rms_error(other, wanted) for other in usable), default=0)
    return Spread(_MARGIN * largest, min(_RMS_MARGIN * rms, _MAX_RMS))


def is_quantised(model: onnx.ModelProto) -> bool:
    nodes = [node for graph in graphs(model.graph) for node in graph.node]
    nodes += [node for function in model.functions for node in function.node]
    return any(node.op_type in _ROUNDED_INPUT or node.op_type in _RIGHT_SIDE for node in nodes)


def avoid_saturation(model: onnx.ModelProto) -> None:
    """Shift the int8 side of each uint8 × int8 product to uint8, which changes no result.

    On x86 without VNNI, ONNX Runtime adds such products in pairs that saturate at 16 bits.
    """
    types, serials = tensor_types(model), itertools.count()
    for graph in graphs(model.graph):
        nodes = []
        for node in graph.node:
            right, zero = _RIGHT_SIDE.get(node.op_type, (0, 0))
            is_mixed = right and types.get(node.input[right]) == TensorProto.INT8
            if is_mixed and types.get(node.input[0]) != TensorProto.INT8:
                node.input.extend([""] * (zero + 1 - len(node.input)))
                for position in (right, zero):
                    name = f"unsigned {next(serials)}"
                    nodes += _unsigned(node.input[position], name)
                    node.input[position] = name
            nodes.append(node)
        replace_nodes(graph, nodes)


def add_noise(model: onnx.ModelProto) -> None:
    """The model then takes the inputs that `with_noise` gives."""
    types, serials = tensor_types(model), itertools.count()
    weights = {tensor.name for graph in graphs(model.graph) for tensor in graph.initializer}
    for graph in graphs(model.graph):
        nodes = []
        for node in graph.node:
            position = _ROUNDED_INPUT.get(node.op_type)
            source = "" if position is None else node.input[position]
            # Both sides quantise a weight from the very same bits.
            is_exact = position == 0 and source in weights
            if position is not None and not is_exact and types.get(source, 1) == TensorProto.FLOAT:
                node.input[position] = f"noisy {next(serials)}"
                nodes += _noisy(source, node.input[position])
            nodes.append(node)
        replace_nodes(graph, nodes)
    for name in (_FREQUENCY, _PHASE):
        model.graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, []))


def with_noise(inputs: Inputs) -> list[Inputs]:
    return [
        {**inputs, _FREQUENCY: np.array(frequency, "float32"), _PHASE: np.array(phase, "float32")}
        for frequency, phase in _PATTERNS
    ]


def _noisy(x: str, result: str) -> list[onnx.NodeProto]:
    """x + NOISE * size * cos(frequency * x / size + phase), where size is |x| + mean |x|."""
    own = [f"{result}.{step}" for step in range(12)]
    return [
        constant(own[0], np.float32(NOISE)),
        constant(own[1], np.float32(1e-30)),
        helper.make_node("Abs", [x], [own[2]]),
        helper.make_node("ReduceMean", [own[2]], [own[3]], keepdims=0),
        helper.make_node("Add", [own[3], own[1]], [own[4]]),
        helper.make_node("Add", [own[2], own[4]], [own[5]]),
        helper.make_node("Div", [x, own[5]], [own[6]]),
        helper.make_node("Mul", [own[6], _FREQUENCY], [own[7]]),
        helper.make_node("Add", [own[7], _PHASE], [own[8]]),
        helper.make_node("Cos", [own[8]], [own[9]]),
        helper.make_node("Mul", [own[9], own[5]], [own[10]]),
        helper.make_node("Mul", [own[10], own[0]], [own[11]]),
        helper.make_node("Add", [x, own[11]], [result]),
    ]


def _unsigned(signed: str, result: str) -> list[onnx.NodeProto]:
    if not signed:
        return [constant(result, np.uint8(128))]
    offset, wide, shifted = (f"{result}.{step}" for step in range(3))
    return [
        constant(offset, np.int32(128)),
        helper.make_node("Cast", [signed], [wide], to=TensorProto.INT32),
        helper.make_node("Add", [wide, offset], [shifted]),
        helper.make_node("Cast", [shifted], [result], to=TensorProto.UINT8),
    ]
