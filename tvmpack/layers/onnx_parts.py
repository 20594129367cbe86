"""Cut the nodes of one layer out of an ONNX model, as a model of their own."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from tvmpack.job import EntrySpec
from tvmpack.layers.parts import Array, Tensors
from tvmpack.model_files import onnx_file
from tvmpack.model_files.onnx_functions import inline_functions
from tvmpack.model_files.onnx_identity import model_digest, node_name
from tvmpack.verify import onnx_halves, onnx_operands, onnx_quantised
from tvmpack.verify.estimate import Estimate
from tvmpack.verify.precision import UNITS
from tvmpack.verify.references import run_onnx

# Before it, every weight had to be listed as an input too.
_IR_WITH_CONSTANTS = 4


class OnnxModel:
    def __init__(self, spec: EntrySpec) -> None:
        model = onnx_file.read_entry(spec)
        self.spec, self.digest = spec, model_digest(model)
        self.proto = inline_functions(model)
        self.inputs = [value.name for value in onnx_file.real_inputs(self.proto)]
        graph = self.proto.graph
        self._writers = {name: i for i, node in enumerate(graph.node) for name in node.output}
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        for position, node in enumerate(graph.node):
            node.name = node_name(node, position)

    def part(self, name: str, known: Collection[str]) -> OnnxPart:
        needed, positions, pending = {name: None}, set(), [name]
        while pending:
            tensor = pending.pop()
            if tensor in self._writers and tensor not in known:
                positions.add(self._writers[tensor])
                reads = _reads(self.proto.graph.node[self._writers[tensor]])
                fresh = dict.fromkeys(read for read in reads if read and read not in needed)
                needed |= fresh
                pending += fresh
        nodes = [self.proto.graph.node[position] for position in sorted(positions)]
        inputs = [tensor for tensor in needed if tensor in known]
        weights = [self._weights[tensor] for tensor in needed if tensor in self._weights]
        return OnnxPart(self, name, nodes, inputs, weights)


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """A body may read the tensors around it."""
    yield from node.input
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        yield from (value.name for value in body.output)
        yield from (name for inner in body.node for name in _reads(inner))


class OnnxPart:
    def __init__(
        self,
        model: OnnxModel,
        name: str,
        nodes: list[onnx.NodeProto],
        inputs: list[str],
        weights: list[onnx.TensorProto],
    ) -> None:
        self._model, self._name, self._nodes, self._weights = model, name, nodes, weights
        self.inputs = self.saved_inputs = inputs

    def run(self, feeds: Sequence[Tensors], like: Sequence[Array]) -> Sequence[Array | Estimate]:
        proto, run = (
            self._proto(feeds[0], like[0], fixed=False),
            partial(run_onnx, self._model.spec),
        )
        if onnx_quantised.is_quantised(proto):
            onnx_quantised.avoid_saturation(proto)
        if onnx_halves.halves_in(proto):
            return [results[0] for results in onnx_halves.estimates(proto, feeds, run)[1]]
        return [results[0] for results in run(proto, feeds)[1]]

    def spreads(self, feeds: Sequence[Tensors], exact: Sequence[Array]) -> Sequence[float]:
        proto = self._proto(feeds[0], exact[0], fixed=False)
        onnx_quantised.avoid_saturation(proto)
        onnx_operands.round_operands(proto)
        count, half_unit, limits = onnx_operands.RUNS, UNITS["bfloat16"] / 2, []
        scaled = [each for feed in feeds for each in onnx_operands.with_scales([feed] * count)]
        results = [outputs[0] for outputs in run_onnx(self._model.spec, proto, scaled)[1]]
        for i, wanted in enumerate(exact):
            found = onnx_quantised.spread(wanted, results[i * count : (i + 1) * count])
            # Its result may be stored as bfloat16 too.
            limits.append(max(found.largest, half_unit) + half_unit)
        return limits

    def save(self, folder: Path, feed: Tensors, like: Array) -> dict[str, Any]:
        onnx.save(self._proto(feed, like, fixed=True), folder / "layer.onnx")
        return {"model": "layer.onnx"}

    def _proto(self, feed: Tensors, like: Array, fixed: bool) -> onnx.ModelProto:
        def value(name: str, array: Array) -> onnx.ValueInfoProto:
            shape = array.shape if fixed else [None] * array.ndim
            code = helper.np_dtype_to_tensor_dtype(array.dtype)
            return helper.make_tensor_value_info(name, code, shape)

        inputs = [value(name, feed[name]) for name in self.inputs]
        outputs = [value(self._name, like)]
        graph = helper.make_graph(self._nodes, "layer", inputs, outputs, self._weights)
        for node in graph.node:
            # A node with several results may be here for one, while another is an input.
            node.output[:] = [f"{n} again" if n in self.inputs else n for n in node.output]
        whole = self._model.proto
        version = max(whole.ir_version, _IR_WITH_CONSTANTS)
        return helper.make_model(graph, opset_imports=whole.opset_import, ir_version=version)
