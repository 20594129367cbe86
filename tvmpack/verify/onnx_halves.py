"""Run an ONNX model with 16-bit floats in float32, for which every reference has kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from tvmpack.dtypes import is_half
from tvmpack.model_files.onnx_functions import inline_functions
from tvmpack.verify.estimate import Estimate, estimate

_HALVES: dict[int, str] = {TensorProto.FLOAT16: "float16", TensorProto.BFLOAT16: "bfloat16"}

Inputs = Mapping[str, NDArray[Any]]
# Gives the reference's name, and its outputs for each of the inputs.
Run = Callable[[onnx.ModelProto, Sequence[Inputs]], tuple[str, Sequence[Sequence[Any]]]]


def halves_in(model: onnx.ModelProto) -> set[str]:
    """The 16-bit types of its inputs, constants and casts, from which all others follow."""
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    attributes = [attribute for node in nodes for attribute in node.attribute]
    types = {value.type.tensor_type.elem_type for value in model.graph.input}
    types.update(tensor.data_type for tensor in model.graph.initializer)
    types.update(a.i if a.name == "to" else a.t.data_type for a in attributes)
    return {name for code, name in _HALVES.items() if code in types}


def estimates(
    model: onnx.ModelProto, cases: Sequence[Inputs], run: Run
) -> tuple[str, list[list[Estimate]]]:
    halves = halves_in(model)
    model = onnx.shape_inference.infer_shapes(inline_functions(model))
    codes = [output.type.tensor_type.elem_type for output in model.graph.output]
    dtypes = [helper.tensor_dtype_to_np_dtype(code).name for code in codes]
    feeds = [
        {name: a.astype("float32") if is_half(a.dtype.name) else a for name, a in inputs.items()}
        for inputs in cases
    ]
    name, precise = run(_in_float32(model, stepwise=False), feeds)
    _, stepwise = run(_in_float32(model, stepwise=True), feeds)
    return f"{name} in float32", [
        [estimate(*output, halves) for output in zip(first, second, dtypes, strict=True)]
        for first, second in zip(precise, stepwise, strict=True)
    ]


def _in_float32(original: onnx.ModelProto, stepwise: bool) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(original)
    graph, narrow = model.graph, {}
    for value in [*graph.input, *graph.value_info, *graph.output]:
        if value.type.tensor_type.elem_type in _HALVES:
            narrow[value.name] = value.type.tensor_type.elem_type
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in [*graph.initializer, *(attribute.t for attribute in attributes)]:
        if tensor.data_type in _HALVES:
            values = numpy_helper.to_array(tensor).astype("float32")
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i in _HALVES:
            attribute.i = TensorProto.FLOAT
    nodes = []
    for node in graph.node:
        nodes.append(node)
        for position, name in enumerate(node.output):
            if name in narrow and (stepwise or node.op_type in ("Cast", "CastLike")):
                wide, half = f"{name} before rounding", f"{name} in 16 bits"
                node.output[position] = wide
                nodes.append(helper.make_node("Cast", [wide], [half], to=narrow[name]))
                nodes.append(helper.make_node("Cast", [half], [name], to=TensorProto.FLOAT))
    del graph.node[:]
    graph.node.extend(nodes)
    return model
