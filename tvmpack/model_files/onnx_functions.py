"""Put a model's local functions in the place of their calls."""

from __future__ import annotations

import copy
from collections.abc import Iterable

import onnx
import onnx.inliner

from tvmpack.model_files.onnx_outline import FunctionKey, all_nodes


def inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Changes and returns `model`. ONNX's inliner, which cannot take 2 GB, sees no weights."""
    if not model.functions:
        return model
    graph = model.graph
    weights = [onnx.ValueInfoProto(name=tensor.name) for tensor in graph.initializer]
    outline = onnx.ModelProto(
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        functions=model.functions,
        graph=onnx.GraphProto(node=graph.node, input=[*graph.input, *weights], output=graph.output),
    )
    _spell_out_defaults(outline)
    inlined = onnx.inliner.inline_local_functions(outline)
    del graph.node[:], model.opset_import[:], model.functions[:]
    graph.node.extend(inlined.graph.node)
    model.opset_import.extend(inlined.opset_import)
    model.functions.extend(inlined.functions)
    return model


def _spell_out_defaults(model: onnx.ModelProto) -> None:
    """The inliner ignores the defaults of a function's attributes.

    What a function hands on to another may be absent, and then has that one's default. So it gets a
    copy for each set of attributes that it is called with.
    """
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    copies: dict[tuple[FunctionKey, frozenset[str]], onnx.FunctionProto] = {}

    def visit(nodes: Iterable[onnx.NodeProto]) -> None:
        for call in all_nodes(nodes):
            name = (call.domain, call.op_type, call.overload)
            if name not in functions:
                continue
            given = {attribute.name for attribute in call.attribute}
            call.attribute.extend(a for a in functions[name].attribute_proto if a.name not in given)
            present = frozenset(attribute.name for attribute in call.attribute)
            if (name, present) not in copies:
                own = copies[name, present] = copy.deepcopy(functions[name])
                own.overload = str(len(copies))
                for node in all_nodes(own.node):
                    for attribute in list(node.attribute):
                        if attribute.ref_attr_name and attribute.ref_attr_name not in present:
                            node.attribute.remove(attribute)
                visit(own.node)
            call.overload = copies[name, present].overload

    visit(model.graph.node)
    del model.functions[:]
    model.functions.extend(copies.values())
