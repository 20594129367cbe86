"""Rarer operators, through the bodies that ONNX defines for them in terms of simpler ones."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import onnx

from tvmpack.compiler.frontends.onnx.node import Node, converts, element_type, subgraphs
from tvmpack.compiler.ir.expr import Buffer
from tvmpack.compiler.ir.graph import InvalidModel


@converts(
    "AffineGrid",
    "BlackmanWindow",
    "CausalConvWithState",
    "CenterCropPad",
    "GeGLU",
    "GroupedMatMul",
    "HammingWindow",
    "HannWindow",
    "LinearAttention",
    "MeanVarianceNormalization",
    "NegativeLogLikelihoodLoss",
    "Pack",
    "SoftmaxCrossEntropyLoss",
    "SwiGLU",
    "Unpack",
)
def through_its_body(n: Node) -> list[Buffer]:
    schema = onnx.defs.get_schema(n.op, n.opset)
    function = _body(n, schema)
    defaults = [a.default_value for a in schema.attributes.values() if a.default_value.type]
    _fill_in(function.node, {a.name: a for a in [*defaults, *n.proto.attribute]})
    n.ignore(*schema.attributes)
    inputs = {name: n.optional(position) for position, name in enumerate(function.input)}
    for proto in function.node:
        proto.input[:] = ["" if inputs.get(name, name) is None else name for name in proto.input]
    opset = next((o.version for o in function.opset_import if not o.domain), n.opset)
    given = {name: buffer for name, buffer in inputs.items() if buffer is not None}
    return n.importer.expand(function.node, given, function.output[: n.output_count], opset)


def _body(n: Node, schema: Any) -> onnx.FunctionProto:
    def nearest(versions: list[int]) -> int:
        return max((version for version in versions if version <= n.opset), default=min(versions))

    if not schema.has_context_dependent_function:
        text = schema.get_function_with_opset_version(nearest(schema.function_opset_versions))
        return onnx.FunctionProto.FromString(text)
    types = [_type_of(n.optional(k)).SerializeToString() for k in range(len(n.proto.input))]
    version = nearest(schema.context_dependent_function_opset_versions)
    problem = "ONNX does not define it for these inputs and attributes"
    try:
        text = schema.get_context_dependent_function_with_opset_version(
            version, n.proto.SerializeToString(), types
        )
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
        raise InvalidModel(f"{problem}: {error}") from None
    function = onnx.FunctionProto.FromString(text)
    if not function.node:
        raise InvalidModel(problem)
    return function


def _type_of(buffer: Buffer | None) -> onnx.TypeProto:
    if buffer is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in buffer.shape]
    return onnx.helper.make_tensor_type_proto(element_type(buffer.dtype), shape)


def _fill_in(nodes: Iterable[onnx.NodeProto], values: Mapping[str, onnx.AttributeProto]) -> None:
    """Replace references to the caller's attributes by their values."""
    for proto in nodes:
        for graph in subgraphs(proto):
            _fill_in(graph.node, values)
        for attribute in list(proto.attribute):
            name, source = attribute.name, attribute.ref_attr_name
            if source in values:
                attribute.CopyFrom(values[source])
                attribute.name = name
            elif source:
                proto.attribute.remove(attribute)
