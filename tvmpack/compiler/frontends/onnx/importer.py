"""Turn an ONNX model into a `Graph`, or list everything in it that cannot be compiled."""

from __future__ import annotations

from typing import Any, cast

import onnx
import onnx.inliner

from tvmpack import onnx_file
from tvmpack.compiler.frontends.onnx import (  # noqa: F401  (they register their converters)
    elementwise,
    indexing,
    linear,
    movement,
    reductions,
    resize,
    windows,
)
from tvmpack.compiler.frontends.onnx.node import CONVERTERS, Node, constant_of, dtype_of
from tvmpack.compiler.frontends.signature import Dimensions
from tvmpack.compiler.ir.expr import Buffer
from tvmpack.compiler.ir.graph import Graph, InvalidModel, Origin, Unsupported
from tvmpack.dtypes import is_half
from tvmpack.errors import CompileError, InputError
from tvmpack.job import EntrySpec, PythonSource

# A later opset may change an operator's meaning, so it is refused until the converters are checked.
OPSETS = range(7, 30)
_STANDARD_DOMAINS = ("", "ai.onnx")


def import_onnx(spec: EntrySpec) -> Graph:
    assert not isinstance(spec.source, PythonSource)
    where = spec.places.get("source", "")
    model = onnx_file.read(onnx_file.locate(spec.source, where), where)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    importer = _Importer(model, spec)
    try:
        return importer.run()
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
        self.graph = Graph()
        versions = [o.version for o in model.opset_import if o.domain in _STANDARD_DOMAINS]
        self.opset = versions[0] if versions else OPSETS[-1]
        # None marks a tensor that comes from something unsupported.
        self.tensors: dict[str, Buffer | None] = {}
        self.refusals: dict[str, list[str]] = {}

    def run(self) -> Graph:
        if self.opset not in OPSETS:
            raise CompileError(
                f'the model of "{self.spec.name}" uses opset {self.opset}',
                where=self.spec.places.get("source", ""),
                remedy=f"Export or convert it to an opset from {OPSETS[0]} to {OPSETS[-1]}.",
            )
        nodes, needed = self._live_nodes()
        self._declare_inputs()
        for tensor in self.model.graph.initializer:
            if tensor.name in needed:
                try:
                    self.tensors[tensor.name] = constant_of(tensor.name, tensor)
                except Unsupported as reason:
                    self._refuse(str(reason), tensor.name, [tensor.name])
        for position, proto in nodes:
            self.graph.origin = Origin(proto.op_type, proto.name or f"{proto.op_type}_{position}")
            try:
                self._convert(proto, needed)
            except Unsupported as reason:
                what = ".".join(filter(None, [proto.domain, proto.op_type]))
                what += f" with {reason}" if str(reason) else ""
                self._refuse(what, self.graph.origin.name, list(proto.output))
        self.graph.origin = Origin("", "")
        if self.refusals:
            raise self._refusal()
        for output in self.model.graph.output:
            source = self._tensor(output.name)
            assert source is not None
            self.graph.add_output(output.name, source)
        return self.graph

    def _live_nodes(self) -> tuple[list[tuple[int, onnx.NodeProto]], set[str]]:
        """The nodes that the outputs depend on, and the tensors that those read."""
        needed = {output.name for output in self.model.graph.output}
        live = []
        for position, proto in reversed(list(enumerate(self.model.graph.node))):
            if needed.intersection(proto.output):
                needed.update(name for name in proto.input if name)
                live.append((position, proto))
        return live[::-1], needed

    def _declare_inputs(self) -> None:
        inputs = onnx_file.real_inputs(self.model)
        dimensions = Dimensions(self.spec, {v.name: onnx_file.declared_shape(v) for v in inputs})
        for value in inputs:
            try:
                if not value.type.HasField("tensor_type"):
                    raise Unsupported("inputs that are not tensors")
                shape = dimensions.shape(value.name)
                buffer = Buffer(value.name, dtype_of(value.type.tensor_type.elem_type), shape)
            except Unsupported as reason:
                self._refuse(str(reason), value.name, [value.name])
            else:
                self.tensors[value.name] = buffer
                self.graph.inputs.append(buffer)
        dimensions.check_all_used()

    def _tensor(self, name: str) -> Buffer | None:
        if name not in self.tensors:
            raise InvalidModel(f'nothing defines "{name}" before it is used')
        return self.tensors[name]

    def _convert(self, proto: onnx.NodeProto, needed: set[str]) -> None:
        if proto.domain not in _STANDARD_DOMAINS or proto.op_type not in CONVERTERS:
            raise Unsupported
        inputs = [self._tensor(name) if name else None for name in proto.input]
        if any(name and buffer is None for name, buffer in zip(proto.input, inputs, strict=True)):
            self.tensors.update(dict.fromkeys(proto.output))
            return
        types = self._check_against_schema(proto, inputs)
        node = Node(self.graph, proto, self.opset, inputs)
        result = CONVERTERS[proto.op_type](node)
        results = [result] if isinstance(result, Buffer) else list(result)
        if node.unread:
            raise Unsupported(f"the attribute {', '.join(sorted(node.unread))}")
        for position, name in enumerate(proto.output):
            if position < len(results):
                result, dtype = results[position], types[min(position, len(types) - 1)]
                narrower = is_half(dtype) and result.dtype != dtype
                self.tensors[name] = self.graph.rounded(result, dtype) if narrower else result
            elif name in needed:
                raise Unsupported(f"output {position} in use")

    def _check_against_schema(
        self, proto: onnx.NodeProto, inputs: list[Buffer | None]
    ) -> list[str]:
        """Returns the type of each formal output, or "" where no input decides it."""
        try:
            schema = onnx.defs.get_schema(proto.op_type, self.opset)
        except onnx.defs.SchemaError:
            raise InvalidModel(f"opset {self.opset} has no such operator") from None
        if not schema.min_input <= len(inputs) <= schema.max_input:
            raise InvalidModel(f"it cannot take {len(inputs)} inputs")
        given = {attribute.name: attribute.type for attribute in proto.attribute}
        for name, attribute in schema.attributes.items():
            if name not in given and attribute.required:
                raise InvalidModel(f"the attribute {name} is missing")
            if name in given and given[name] != cast(Any, attribute.type).value:
                raise InvalidModel(f"the attribute {name} has the wrong type")
        if unknown := sorted(set(given) - set(schema.attributes)):
            raise InvalidModel(f"it has no attribute {unknown[0]} in opset {self.opset}")
        bound: dict[str, str] = {}
        for position, buffer in enumerate(inputs):
            if buffer is not None:
                formal = schema.inputs[min(position, len(schema.inputs) - 1)]
                name = {"float32": "float", "float64": "double"}.get(buffer.dtype, buffer.dtype)
                same = bound.setdefault(formal.type_str, buffer.dtype) == buffer.dtype
                if f"tensor({name})" not in formal.types or not same:
                    raise InvalidModel(f"its input {formal.name} cannot be {buffer.dtype}")
        return [bound.get(formal.type_str, "") for formal in schema.outputs]

    def _refuse(self, what: str, name: str, outputs: list[str]) -> None:
        self.refusals.setdefault(what, []).append(name)
        self.tensors.update(dict.fromkeys(outputs))

    def _refusal(self) -> CompileError:
        lines = []
        for what, names in self.refusals.items():
            more = f" and {len(names) - 8} more" if len(names) > 8 else ""
            lines.append(f"{what}: {', '.join(names[:8])}{more}")
        return CompileError(
            f'the model of "{self.spec.name}" uses what tvmpack does not support',
            where=self.spec.places.get("source", ""),
            detail="\n".join(lines),
            remedy="Export it without these, or cut the model before them (onnx.utils).",
        )
