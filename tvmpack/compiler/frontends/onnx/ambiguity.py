"""Refuse a graph that can be read in two ways, as one that was merged or edited by hand may be."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import onnx

from tvmpack.compiler.frontends.onnx.node import expect, subgraphs


def check(graph: onnx.GraphProto) -> None:
    """An input may have a weight as its default. Of two constants the last counts, as elsewhere."""
    inputs = [value.name for value in graph.input]
    constants = {tensor.name for tensor in graph.initializer}
    computed: list[str] = []
    for node in graph.node:
        if node.op_type == "Constant":
            constants.update(node.output)
        else:
            computed += filter(None, node.output)
        if node.attribute:
            _once((a.name for a in node.attribute), f"a {node.op_type} node has the attribute")
            for body in subgraphs(node):
                check(body)
    _once([*inputs, *constants.difference(inputs), *computed], "it defines the tensor")


def _once(names: Iterable[str], what: str) -> None:
    for name, count in Counter(names).most_common(1):
        expect(count == 1, f'{what} "{name}" more than once')
