"""Describe a converted node as an `Operator`, with its attributes in one form for all opsets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from tvmpack import dims
from tvmpack.compiler.frontends.onnx import schemas
from tvmpack.compiler.frontends.onnx.node import TensorList
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.steps import Operator, Stage, Step
from tvmpack.compiler.offload import attributes, names
from tvmpack.dims import Dim

# Their second input only gives the output's shape.
_SHAPED_BY_INPUT = ("reshape", "expand", "squeeze", "unsqueeze", "split", "tile")


def record(
    graph: Graph,
    proto: onnx.NodeProto,
    opset: int,
    tensors: Mapping[str, Buffer | None],
    steps: list[Step],
) -> None:
    """`steps` are those that the node added. One that computes nothing at run time is left out."""
    inputs = [tensors.get(name) if name else None for name in proto.input]
    given = [tensors.get(name) if name else None for name in proto.output]
    while given and given[-1] is None:
        given.pop()
    outputs, written = [b for b in given if b], {b for step in steps for b in step.writes}
    has_body = any(attribute.HasField("g") for attribute in proto.attribute)
    schema = schemas.schema_of(proto, opset)
    is_plain = not has_body and not any(isinstance(buffer, TensorList) for buffer in inputs)
    if not is_plain or not schema or not outputs or len(written.intersection(given)) < len(given):
        return
    kind = names.kind_of(proto.op_type)
    declared = {name: item.default_value for name, item in schema.attributes.items()}
    defaults = {names.snake_case(n): _value(v) for n, v in declared.items() if v.type}
    values = {names.snake_case(attribute.name): _value(attribute) for attribute in proto.attribute}
    values = {**defaults, **values}
    if kind in names.WINDOWED and inputs[0]:
        _resolve_window(values, inputs, outputs[0])
        if len(outputs) == 1:
            values.pop("storage_order", None)  # it orders only a MaxPool's indices
        kind += f"{len(outputs[0].shape) - 2}d"
    elif kind in names.FLATTENING:
        values["flatten"] = int(opset < 13 and (values["axis"] + 1) % len(outputs[0].shape) > 0)
    elif kind == "clip":
        inputs = _as_attributes(values, inputs, ["min", "max"])
    elif kind.startswith("reduce_"):
        inputs = _as_attributes(values, inputs, ["axes"])
    elif kind in _SHAPED_BY_INPUT:
        inputs, values = inputs[:1], {"axis": values["axis"]} if kind == "split" else {}
    operator = attributes.described(
        graph.origin.name, kind, inputs, outputs, steps, values, defaults
    )
    graph.operators += _with_bias_apart(operator, graph)


def _value(attribute: onnx.AttributeProto) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(plain, value))
        if isinstance(value, onnx.TensorProto):
            return tuple(onnx.numpy_helper.to_array(value).reshape(-1).tolist())
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return plain(onnx.helper.get_attribute_value(attribute))


def _as_attributes(
    values: dict[str, Any], inputs: list[Buffer | None], keys: Sequence[str]
) -> list[Buffer | None]:
    """Newer opsets give these as inputs."""
    if any(buffer and buffer.data is None for buffer in inputs[1:]):
        return inputs
    for key, buffer in zip(keys, inputs[1:], strict=False):
        if buffer and buffer.data is not None:
            items = tuple(buffer.data.reshape(-1).tolist())
            values[key] = items if key == "axes" else items[0]
    return inputs[:1]


def _resolve_window(values: dict[str, Any], inputs: Sequence[Any], output: Buffer) -> None:
    """Spell out what `auto_pad` and the weights' shape imply."""
    rank, auto_pad = len(output.shape) - 2, values.pop("auto_pad")
    kernel = values["kernel_shape"] = values.get("kernel_shape") or tuple(inputs[1].shape[2:])
    if auto_pad == "NOTSET":
        return
    strides, dilations = (values.get(key) or (1,) * rank for key in ("strides", "dilations"))
    totals: list[Dim] = [0] * rank
    for axis in range(rank) if auto_pad != "VALID" else ():
        reach = (output.shape[2 + axis] - 1) * strides[axis] + (kernel[axis] - 1) * dilations[axis]
        totals[axis] = dims.maximum(reach + 1 - inputs[0].shape[2 + axis], 0)
    small, large = [total // 2 for total in totals], [total - total // 2 for total in totals]
    values["pads"] = (*small, *large) if auto_pad == "SAME_UPPER" else (*large, *small)
    if "ceil_mode" in values:
        values["ceil_mode"] = 0


def _with_bias_apart(operator: Operator, graph: Graph) -> list[Operator]:
    """So that a rule for a plain product or convolution takes these too."""
    family, (result, *_) = names.family(operator.kind), operator.outputs
    bias = operator.inputs[2] if len(operator.inputs) > 2 else None
    if family not in ("conv", "matmul") or bias is None or "beta" in operator.unusual:
        return [operator]
    axis = 1 if family == "conv" else len(result.shape) - 1
    if bias.shape not in ((result.shape[axis],), (1, result.shape[axis])):
        return [operator]
    product, axes = Buffer(result.name, result.dtype, result.shape), ir.new_axes(result.shape)
    index = [each.dim for each in axes]
    total = product[index] + bias[[0] * (len(bias.shape) - 1) + [index[axis]]]
    stage = Stage(result, axes, ir.rounded(total, result.dtype), (graph.origin,))
    operator.inputs, operator.outputs = operator.inputs[:2], [product]
    add = Operator(operator.name, "add", [product, bias], [result], operator.steps, {"axis": axis})
    add.bias_stage = stage
    return [operator, add]
