"""Have an ONNX model's products round their operands to bfloat16, as `precision: bf16` allows.

A bundle folds scales into its weights first, so its roundings fall differently. The reference
therefore runs several times, and each time scales the operands by another number while it rounds.
"""

from __future__ import annotations

import itertools

import numpy as np
import onnx
from onnx import TensorProto, helper

from tvmpack.verify.onnx_graphs import graphs, replace_nodes, tensor_types
from tvmpack.verify.onnx_quantised import Inputs

# How many of each operator's first inputs are multiplied.
_OPERANDS = {
    **dict.fromkeys(["MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "FusedMatMul"], 2),
    **dict.fromkeys(["Attention", "MultiHeadAttention", "GroupQueryAttention"], 3),
    **dict.fromkeys(["RNN", "GRU", "LSTM"], 3),
}
_SCALE = "rounding scale"
RUNS = 4


def round_operands(model: onnx.ModelProto) -> None:
    """The model then takes the inputs that `with_scales` gives."""
    types, serials = tensor_types(model), itertools.count()
    for graph in graphs(model.graph):
        nodes = []
        for node in graph.node:
            for position, name in enumerate(node.input[: _OPERANDS.get(node.op_type, 0)]):
                if name and types.get(name, TensorProto.FLOAT) == TensorProto.FLOAT:
                    node.input[position] = f"rounded {next(serials)}"
                    nodes += _rounded(name, node.input[position])
            nodes.append(node)
        replace_nodes(graph, nodes)
    model.graph.input.append(helper.make_tensor_value_info(_SCALE, TensorProto.FLOAT, []))


def with_scales(feeds: list[Inputs]) -> list[Inputs]:
    """Each with a scale of its own, from 1 down to a half."""
    scales = (np.array(2 ** (-i / len(feeds)), "float32") for i in range(len(feeds)))
    return [{**inputs, _SCALE: scale} for inputs, scale in zip(feeds, scales, strict=True)]


def _rounded(x: str, result: str) -> list[onnx.NodeProto]:
    scaled, narrow, wide = (f"{result}.{step}" for step in range(3))
    return [
        helper.make_node("Mul", [x, _SCALE], [scaled]),
        helper.make_node("Cast", [scaled], [narrow], to=TensorProto.BFLOAT16),
        helper.make_node("Cast", [narrow], [wide], to=TensorProto.FLOAT),
        helper.make_node("Div", [wide, _SCALE], [result]),
    ]
