"""Check an ONNX model's size and names, before anything is done for each of its nodes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import onnx

from tvmpack import limits

FunctionKey = tuple[str, str, str]
TOO_MANY_NODES = f"has more than {limits.NODES:,} nodes, counting each call of its functions"


class Unfit(Exception):
    """Its arguments are what the model does, and the remedy."""


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """With those of their branches and loops."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g.node)


def check(model: onnx.ModelProto) -> None:
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    counts: dict[FunctionKey, int] = {}

    def count(nodes: Sequence[onnx.NodeProto], callers: tuple[FunctionKey, ...]) -> int:
        total = 0
        for node in all_nodes(nodes) if len(nodes) <= limits.NODES else ():
            _check_names([node.name, node.op_type, node.domain, *node.input, *node.output])
            for attribute in node.attribute:
                _check_names([attribute.name])
                if attribute.HasField("g"):
                    _check_graph(attribute.g)
            key = (node.domain, node.op_type, node.overload)
            if key in callers or len(callers) > limits.FUNCTION_DEPTH:
                problem = (
                    f"has functions that call themselves, or nest {limits.FUNCTION_DEPTH} deep"
                )
                raise Unfit(problem, "Export it without functions.")
            if key in functions and key not in counts:
                counts[key] = count(functions[key].node, (*callers, key))
            total += 1 + counts.get(key, 0)
            if total > limits.NODES:
                break
        if max(total, len(nodes)) > limits.NODES:
            raise Unfit(TOO_MANY_NODES, "Cut it into parts (onnx.utils), or export loops as Loop.")
        return total

    _check_graph(model.graph)
    count(model.graph.node, ())


def _check_graph(graph: onnx.GraphProto) -> None:
    for value in (*graph.input, *graph.output):
        _check_names([value.name, *(axis.dim_param for axis in value.type.tensor_type.shape.dim)])
    for tensor in graph.initializer:
        _check_names([tensor.name])


def _check_names(names: Iterable[str | bytes]) -> None:
    """Protobuf gives bytes for what is not UTF-8, and in C a name would end at a NUL."""
    for name in names:
        if isinstance(name, bytes) or "\0" in name:
            raise Unfit(f"has the name {name[:80]!r}, which is not UTF-8 text", "Rename it.")
