"""Turn a Python callable's TE, TIR or Relax into a `Graph`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from tvmpack.compiler.frontends.python import offloadable, statements, tensor_names
from tvmpack.compiler.frontends.python.lift import NotLiftable, lift, to_dim
from tvmpack.compiler.frontends.python.procedures import procedure_calls
from tvmpack.compiler.frontends.python.user_code import RelaxFunction, TirFunction, user_function
from tvmpack.compiler.frontends.signature import Dimensions
from tvmpack.compiler.ir.expr import Buffer, constant_buffer
from tvmpack.compiler.ir.graph import Graph, InvalidModel, Unsupported
from tvmpack.compiler.ir.steps import Foreign, Origin
from tvmpack.dims import Dim, Shape
from tvmpack.dtypes import DTYPES
from tvmpack.emit.c_text import distinct
from tvmpack.errors import CompileError, InputError
from tvmpack.job import EntrySpec


def import_python(spec: EntrySpec) -> Graph:
    made, where = user_function(spec), spec.where
    importer = _Importer(spec)
    importer.graph.model.digest = tensor_names.function_digest(made)
    try:
        if isinstance(made, TirFunction):
            importer.import_tir(made)
        else:
            importer.import_relax(made)
    except InvalidModel as error:
        raise InputError(f'"{spec.name}" is not valid: {error}', where=where) from None
    except Unsupported as reason:
        message = f'"{spec.name}" uses what tvmpack does not support: {reason}'
        raise CompileError(message, where=where) from None
    if spec.has_offloads:
        offloadable.record_stages(importer.graph)
    return importer.graph


def legalised(made: RelaxFunction) -> Any:
    """The module with every operator as a call of TIR."""
    return lowered(made)[1]


def lowered(made: RelaxFunction) -> tuple[Any, Any]:
    """The module with its operators, and then with calls of TIR for the same variables."""
    passes = relax.transform
    steps = [
        passes.InlinePrivateFunctions(),
        passes.DecomposeOpsForInference(),
        relax.backend.DispatchSortScan(),
    ]
    try:
        with tvm.target.Target("llvm"):
            module = tvm.transform.Sequential(steps)(made.module)
            return module, passes.LegalizeOps()(module)
    except Exception as error:  # TVM raises several built-in types
        raise Unsupported(f"TVM cannot lower it: {str(error).strip()[-600:]}") from error


def _dtype(name: str, dtype: Any) -> str:
    if str(dtype) not in DTYPES:
        raise Unsupported(f'"{name}" has the type {dtype}')
    return str(dtype)


class _Importer:
    def __init__(self, spec: EntrySpec) -> None:
        self.spec, self.graph = spec, Graph(origin=Origin(spec.function, spec.function))
        self.sizes: dict[Any, Dim] = {}

    def import_tir(self, made: TirFunction) -> None:
        params, count = list(made.function.params), made.input_count
        self._declare([(p.name, p.dtype, list(p.shape)) for p in params[:count]], made.function)
        shapes = [self._shape(p.shape, self.sizes) for p in params[count:]]
        tensors = self._call(made.function, self.graph.inputs, shapes, {})
        names = tensor_names.tir_names(made.function)
        for variable, buffer in tensors.items():
            if variable in names:
                node = "" if buffer in self.graph.inputs else names[variable]
                self.graph.model.name(buffer, names[variable], node)
        results = [tensors[param] for param in params[count:]]
        for name, result in zip(distinct(p.name for p in params[count:]), results, strict=True):
            self.graph.add_output(name, result)

    def import_relax(self, made: RelaxFunction) -> None:
        before, module = lowered(made)
        calls = {b.var: b.value for block in before[made.name].body.blocks for b in block.bindings}
        first_step = 0
        function = module[made.name]
        for param in function.params:
            if not isinstance(param.ty, relax.TensorType) or param.ty.shape is None:
                raise Unsupported(f'the parameter "{param.name}" is no tensor of known shape')
        tensors = [(p.name, p.ty.dtype, list(p.ty.shape.values)) for p in function.params]
        self._declare(tensors, None)
        values: dict[Any, Any] = dict(zip(function.params, self.graph.inputs, strict=True))
        names = tensor_names.relax_names(function)
        for param, buffer in values.items():
            self.graph.model.name(buffer, names[param])
        for block in function.body.blocks:
            for binding in block.bindings:
                if not isinstance(binding, relax.VarBinding):
                    raise Unsupported("match_cast")
                values[binding.var] = self._evaluate(
                    module, binding.value, binding.var.name, values
                )
                if isinstance(values[binding.var], Buffer):
                    name = names[binding.var]
                    self.graph.model.name(values[binding.var], name, name, self.graph.origin.op)
                if self.spec.has_offloads and binding.var in calls:
                    offloadable.record_relax(
                        self.graph,
                        binding.var.name,
                        calls[binding.var],
                        values[binding.var],
                        self.graph.steps[first_step:],
                        lambda argument: _flattened(self._evaluate(module, argument, "", values)),
                    )
                    first_step = len(self.graph.steps)
        results = _flattened(self._evaluate(module, function.body.body, "", values))
        for position, result in enumerate(results):
            self.graph.add_output(f"output{position}" if len(results) > 1 else "output", result)

    def _declare(self, tensors: Sequence[tuple[str, Any, list[Any]]], function: Any) -> None:
        def declared(size: Any) -> int | str | None:
            return int(size.value) if isinstance(size, tirx.IntImm) else getattr(size, "name", None)

        names = distinct(name for name, _, _ in tensors)
        shapes = {n: [declared(size) for size in t[2]] for n, t in zip(names, tensors, strict=True)}
        dimensions = Dimensions(self.spec, shapes)
        sizes = [size for _, _, shape in tensors for size in shape]
        sizes += [size for param in (function.params if function else []) for size in param.shape]
        for size in sizes:
            self.sizes.update(
                {v: dimensions.named(v.name) for v in statements.nodes_of(size, tirx.Var)}
            )
        for name, (_, dtype, shape) in zip(names, tensors, strict=True):
            buffer = Buffer(name, _dtype(name, dtype), self._shape(shape, self.sizes))
            self.graph.inputs.append(buffer)
            if name in dict(self.spec.inputs):
                for ours, given in zip(buffer.shape, dimensions.shape(name), strict=True):
                    self.graph.unify(
                        ours, given, f'the sizes of "{name}" in the code and the recipe'
                    )
        dimensions.check_all_used()

    def _shape(self, shape: Sequence[Any], sizes: dict[Any, Dim]) -> Shape:
        try:
            return tuple(to_dim(size, sizes) for size in shape)
        except NotLiftable:
            raise Unsupported(f"the shape {list(shape)} does not follow from the inputs") from None

    def _evaluate(self, module: Any, expr: Any, name: str, values: dict[Any, Any]) -> Any:
        """A buffer, or a list of such values."""
        if isinstance(expr, tvm.ir.Var) and expr in values:
            return values[expr]
        if isinstance(expr, tvm.ir.Tuple):
            return [self._evaluate(module, field, name, values) for field in expr.fields]
        if isinstance(expr, tvm.ir.TupleGetItem):
            return self._evaluate(module, expr.tuple_value, name, values)[expr.index]
        if isinstance(getattr(expr, "value", None), tvm.runtime.Tensor):
            _dtype(name, expr.value.dtype)
            return constant_buffer(name, expr.value.numpy())
        operator = getattr(getattr(expr, "op", None), "name", type(expr).__name__)
        if operator != "relax.call_tir":
            raise Unsupported(f'{operator}, for "{name}"')
        callee, several = expr.args[0], isinstance(expr.ty, tvm.ir.TupleType)
        self.graph.origin = Origin(callee.name_hint.rstrip("0123456789"), name)
        shapes = [
            self._shape(t.shape.values, self.sizes)
            for t in (expr.ty.fields if several else [expr.ty])
        ]
        # A size that no tensor's axis gives as it is, comes as an argument of its own.
        function, given, inputs = module[callee], {}, []
        for param, argument in zip(function.params, expr.args[1].fields, strict=False):
            if argument in self.sizes:
                given[param] = self.sizes[argument]
            else:
                inputs += _flattened(self._evaluate(module, argument, name, values))
        if given:
            tensors = [param for param in function.params if param not in given]
            function = tirx.PrimFunc(tensors, function.body, function.ret_type, function.attrs)
        buffers = self._call(function, inputs, shapes, given)
        results = [buffers[param] for param in list(function.params)[len(inputs) :]]
        return results if several else results[0]

    def _call(
        self,
        function: Any,
        inputs: Sequence[Buffer],
        shapes: Sequence[Shape],
        given: dict[Any, Dim],
    ) -> dict[Any, Buffer]:
        """The tensor of each of the function's parameters, and of what it allocates if lifted."""
        params = list(function.params)
        if len(params) != len(inputs) + len(shapes) or not all(map(tirx.is_buffer_var, params)):
            raise Unsupported(
                f"a call of {self.graph.origin.op} with arguments that are no tensors"
            )
        sizes = {**self.sizes, **given}
        for param, shape in zip(params, [*(x.shape for x in inputs), *shapes], strict=True):
            pairs = zip(param.shape, shape, strict=True)
            sizes.update({size: value for size, value in pairs if isinstance(size, tirx.Var)})
        steps_before = len(self.graph.steps)
        try:
            return lift(self.graph, function, inputs, sizes)
        except NotLiftable:
            del self.graph.steps[steps_before:]
        if given:
            raise Unsupported(f"{self.graph.origin.op} on sizes that are computed from open ones")
        outputs = [
            Buffer(param.name, _dtype(param.name, param.dtype), shape)
            for param, shape in zip(params[len(inputs) :], shapes, strict=True)
        ]
        tensors, why = dict(zip(params, [*inputs, *outputs], strict=True)), ""
        if self.spec.on_gpu:
            try:
                self.graph.steps += procedure_calls(self.graph, function, tensors, sizes)
                return tensors
            except NotLiftable as reason:
                why = str(reason)  # an offload may yet take it
        compiled = statements.with_element_alignment(function).without_attr("global_symbol")
        origins = (self.graph.origin,)
        self.graph.steps.append(Foreign(compiled, list(inputs), outputs, origins, not_for_gpu=why))
        return tensors


def _flattened(value: Any) -> list[Buffer]:
    return [value] if isinstance(value, Buffer) else [b for item in value for b in _flattened(item)]
