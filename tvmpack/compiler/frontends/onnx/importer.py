"""Turn an ONNX model into a `Graph`, or list everything in it that cannot be compiled."""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import onnx

from tvmpack import limits
from tvmpack.compiler.frontends.onnx import ambiguity, offloadable, schemas
from tvmpack.compiler.frontends.onnx.node import (
    AlreadyRefused,
    Node,
    TensorList,
    constant_of,
    dtype_of,
    expect,
    subgraphs,
)
from tvmpack.compiler.frontends.onnx.operators import CONVERTERS
from tvmpack.compiler.frontends.signature import Dimensions
from tvmpack.compiler.ir.expr import Buffer
from tvmpack.compiler.ir.graph import Graph, InvalidModel, Unsupported, check_size
from tvmpack.compiler.ir.room import FoldingRoom
from tvmpack.compiler.ir.steps import Origin
from tvmpack.dtypes import is_half
from tvmpack.errors import CompileError, InputError, first_few
from tvmpack.job import EntrySpec
from tvmpack.model_files import onnx_file
from tvmpack.model_files.onnx_functions import inline_functions
from tvmpack.model_files.onnx_identity import model_digest, node_name

# A later opset may change an operator's meaning, so it is refused until the converters are checked.
OPSETS = range(7, 30)
REFUSAL = "uses what tvmpack does not support"


def import_onnx(spec: EntrySpec, dimensions: Dimensions | None = None) -> Graph:
    """`dimensions` gives the inputs' shapes, in place of those that the model declares."""
    model = onnx_file.read_entry(spec)
    with ThreadPoolExecutor(1) as background:
        digest = background.submit(model_digest, model)
        if model.functions:
            digest.result()  # it is of the model as it came
            inline_functions(model)
        graph = _imported(_Importer(model, spec), dimensions)
    graph.model.digest = digest.result()
    return graph


def _imported(importer: _Importer, dimensions: Dimensions | None) -> Graph:
    spec, where = importer.spec, importer.spec.where
    try:
        return importer.run(dimensions)
    except InvalidModel as error:
        origin = importer.graph.origin
        at = f'{origin.op} node "{origin.name}"' if origin.op else "the graph"
        raise InputError(
            f'the model of "{spec.name}" is not valid at {at}: {error}',
            where=where,
            remedy="Check the shapes that the recipe gives, or export the model again.",
        ) from None


class _Importer:
    def __init__(self, model: onnx.ModelProto, spec: EntrySpec) -> None:
        self.model, self.spec = model, spec
        self.graph = Graph(limits={name: high for name, (_, high) in spec.dims}, on_gpu=spec.on_gpu)
        versions = [o.version for o in model.opset_import if o.domain in schemas.STANDARD_DOMAINS]
        self.opset = versions[0] if versions else OPSETS[-1]
        # None marks a tensor that comes from something unsupported.
        self.tensors: ChainMap[str, Buffer | None] = ChainMap()
        self.refusals: dict[str, list[str]] = {}
        # Whether the nodes are the parts of one operator, whose name they then share.
        self._expanding = False
        self.converted = 0

    def run(self, dimensions: Dimensions | None) -> Graph:
        if self.opset not in OPSETS:
            raise CompileError(
                f'the model of "{self.spec.name}" uses opset {self.opset}',
                where=self.spec.where,
                remedy=f"Export or convert it to an opset from {OPSETS[0]} to {OPSETS[-1]}.",
            )
        ambiguity.check(self.model.graph)
        dimensions = self._declare_inputs(dimensions)
        main, self.graph.room = self.model.graph, FoldingRoom()
        self._convert_all(main.node, main.initializer, [output.name for output in main.output])
        self.graph.origin, self.graph.room = Origin("", ""), None
        for output in main.output:
            if isinstance(self.tensors.get(output.name), TensorList):
                self._refuse("outputs that are not tensors", output.name, [])
        if self.refusals:
            raise self._refusal()
        dimensions.check_all_used(self.graph.variables)
        self._name_tensors()
        for output in self.model.graph.output:
            source = self._tensor(output.name)
            assert source is not None
            self.graph.add_output(output.name, source)
        if self.graph.variables:
            self._require_bounds()
        return self.graph

    def _require_bounds(self) -> None:
        if unbounded := self.graph.unbounded():
            lines = [f'{name}: for {at.op} node "{at.name}"' for name, at in unbounded.items()]
            raise CompileError(
                f'the model of "{self.spec.name}" has sizes that the data decides, with no bound',
                where=self.spec.where,
                detail="\n".join(lines),
                remedy=f"Bound each in the recipe, as in dims: {{{min(unbounded)}: 0..1000}}.",
            )

    def checkpoint(self) -> Callable[[], None]:
        undo_steps, refusals = self.graph.checkpoint(), copy.deepcopy(self.refusals)

        def undo() -> None:
            undo_steps()
            self.refusals = copy.deepcopy(refusals)

        return undo

    def _name_tensors(self) -> None:
        for buffer in self.graph.inputs:
            self.graph.model.name(buffer, buffer.name)
        for position, proto in enumerate(self.model.graph.node):
            for name in proto.output:
                if name and (result := self.tensors.get(name)):
                    self.graph.model.name(result, name, node_name(proto, position), proto.op_type)

    def enter(self, body: onnx.GraphProto, inputs: Sequence[Buffer]) -> list[Buffer]:
        expect(len(body.input) == len(inputs), f"its body must have {len(inputs)} inputs")
        names = [value.name for value in body.input]
        outputs = [value.name for value in body.output]
        with self._scope(self.tensors.new_child(dict(zip(names, inputs, strict=True)))):
            self._convert_all(body.node, body.initializer, outputs)
            return self._results(outputs)

    def expand(
        self,
        nodes: Sequence[onnx.NodeProto],
        inputs: Mapping[str, Buffer],
        outputs: Sequence[str],
        opset: int,
    ) -> list[Buffer]:
        with self._scope(ChainMap(dict(inputs))):
            self.opset, self._expanding = opset, True
            self._convert_all(nodes, [], outputs)
            return self._results(outputs)

    @contextmanager
    def _scope(self, tensors: ChainMap[str, Buffer | None]) -> Iterator[None]:
        outer = self.tensors, self.opset, self._expanding, self.graph.origin
        self.tensors = tensors
        try:
            yield
        finally:
            self.tensors, self.opset, self._expanding, self.graph.origin = outer

    def _results(self, names: Sequence[str]) -> list[Buffer]:
        results = [buffer for buffer in map(self._tensor, names) if buffer is not None]
        if len(results) < len(names):
            raise AlreadyRefused
        return results

    def _convert_all(
        self,
        nodes: Sequence[onnx.NodeProto],
        weights: Iterable[onnx.TensorProto],
        outputs: Sequence[str],
    ) -> None:
        live, needed = _live_nodes(nodes, outputs)
        self.converted += 0 if self._expanding else len(live)
        if self.converted > limits.NODES:
            raise CompileError(
                f'the model of "{self.spec.name}" unrolls to more than {limits.NODES:,} nodes',
                where=self.spec.where,
                remedy="Give its loops their trip counts as inputs.",
            )
        for tensor in weights:
            if tensor.name in needed:
                try:
                    self.tensors[tensor.name] = constant_of(tensor.name, tensor)
                except Unsupported as reason:
                    self._refuse(str(reason), tensor.name, [tensor.name])
        for position, proto in live:
            if self._expanding:
                self._convert(proto, needed)
                continue
            self.graph.origin = Origin(proto.op_type, node_name(proto, position))
            try:
                first_step = len(self.graph.steps)
                self._convert(proto, needed)
                if self.spec.has_offloads:
                    steps = self.graph.steps[first_step:]
                    offloadable.record(self.graph, proto, self.opset, self.tensors, steps)
            except Unsupported as reason:
                what = schemas.operator_name(proto) + (f" with {reason}" if str(reason) else "")
                self._refuse(what, self.graph.origin.name, list(proto.output))
            except AlreadyRefused:
                self.tensors.update(dict.fromkeys(proto.output))
            if any(self.tensors.get(name, name) is None for name in proto.output):
                self._refuse_unknown_operators_inside(proto)

    def _refuse_unknown_operators_inside(self, outer: onnx.NodeProto) -> None:
        for body in subgraphs(outer):
            for position, proto in enumerate(body.node):
                if schemas.operator_name(proto) not in CONVERTERS:
                    self._refuse(schemas.operator_name(proto), node_name(proto, position), [])
                self._refuse_unknown_operators_inside(proto)

    def _declare_inputs(self, given: Dimensions | None) -> Dimensions:
        inputs = onnx_file.real_inputs(self.model)
        declared = {value.name: onnx_file.declared_shape(value) for value in inputs}
        dimensions = given or Dimensions(self.spec, declared)
        for value in inputs:
            try:
                if not value.type.HasField("tensor_type"):
                    raise Unsupported("inputs that are not tensors")
                check_size(shape := dimensions.shape(value.name))
                buffer = Buffer(value.name, dtype_of(value.type.tensor_type.elem_type), shape)
            except Unsupported as reason:
                self._refuse(str(reason), value.name, [value.name])
            else:
                self.tensors[value.name] = buffer
                self.graph.inputs.append(buffer)
        # The names of measured sizes have a dot, and are known only at the end.
        dimensions.check_all_used([name for name in self.graph.limits if "." in name])
        return dimensions

    def _tensor(self, name: str) -> Buffer | None:
        if name not in self.tensors:
            raise InvalidModel(f'nothing defines "{name}" before it is used')
        return self.tensors[name]

    def _convert(self, proto: onnx.NodeProto, needed: set[str]) -> None:
        operator = schemas.operator_name(proto)
        if operator not in CONVERTERS:
            raise Unsupported(f"{operator} in its definition" if self._expanding else "")
        inputs = [self._tensor(name) if name else None for name in proto.input]
        if any(name and buffer is None for name, buffer in zip(proto.input, inputs, strict=True)):
            self.tensors.update(dict.fromkeys(proto.output))
            return
        types = schemas.check(proto, self.opset, inputs)
        node = Node(self, proto, inputs, [name in needed for name in proto.output])
        result = CONVERTERS[operator](node)
        results = [result] if isinstance(result, Buffer) else list(result)
        if node.unread:
            raise Unsupported(f"the attribute {', '.join(sorted(node.unread))}")
        for position, name in enumerate(proto.output):
            value = results[position] if position < len(results) else None
            if value is not None:
                dtype = types[min(position, len(types) - 1)]
                narrower = is_half(dtype) and value.dtype != dtype
                self.tensors[name] = self.graph.rounded(value, dtype) if narrower else value
            elif name in needed:
                raise Unsupported(f"output {position} in use")

    def _refuse(self, what: str, name: str, outputs: list[str]) -> None:
        if name not in self.refusals.setdefault(what, []):
            self.refusals[what].append(name)
        self.tensors.update(dict.fromkeys(outputs))

    def _refusal(self) -> CompileError:
        lines = [f"{what}: {first_few(names)}" for what, names in self.refusals.items()]
        return CompileError(
            f'the model of "{self.spec.name}" {REFUSAL}',
            where=self.spec.where,
            detail="\n".join(lines),
            remedy="Export it without these, or cut the model before them (onnx.utils).",
        )


def _live_nodes(
    nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]
) -> tuple[list[tuple[int, onnx.NodeProto]], set[str]]:
    """The nodes that the outputs depend on, and the tensors that those read."""
    needed, live = set(outputs), []
    for position, proto in reversed(list(enumerate(nodes))):
        if needed.intersection(proto.output):
            needed.update(name for name in proto.input if name)
            for body in subgraphs(proto):
                needed |= _live_nodes(body.node, [value.name for value in body.output])[1]
            live.append((position, proto))
    return live[::-1], needed
