"""Cut the statements of one layer out of a Python function, as a function of their own."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import relax, s_tir, tirx

from tvmpack.compiler.frontends.python import statements, tensor_names
from tvmpack.compiler.frontends.python.importer import lowered
from tvmpack.compiler.frontends.python.reference import run_function
from tvmpack.compiler.frontends.python.user_code import RelaxFunction, TirFunction, user_function
from tvmpack.emit.c_text import distinct
from tvmpack.errors import InputError
from tvmpack.job import EntrySpec
from tvmpack.layers.parts import Array, Tensors
from tvmpack.verify.estimate import Estimate

_LOADER = '''"""One layer of a larger function. layer.txt shows it."""

from pathlib import Path

import tvm


def layer():
    return tvm.ir.load_json(Path(__file__).with_name("layer.json").read_text())
'''


class TirModel:
    def __init__(self, made: TirFunction) -> None:
        self.digest, self._function = tensor_names.function_digest(made), made.function
        self._names = tensor_names.tir_names(made.function)
        self._params = list(made.function.params)[: made.input_count]
        self.inputs = [self._names[param] for param in self._params]

    def part(self, name: str, known: Collection[str]) -> PythonPart:
        body = self._function.body
        has_root = isinstance(body, s_tir.SBlockRealize) and not body.block.iter_vars
        inner = body.block.body if has_root else body
        nests = list(inner.seq) if isinstance(inner, tirx.SeqStmt) else [inner]
        result = next(buffer for buffer, other in self._names.items() if other == name)
        given = {buffer for buffer, other in self._names.items() if other in known}
        if _are_stages(nests):
            nests, used = _leading_to(result, given, [(_stored(n).pop(), n) for n in nests])
        else:
            given, used = set(self._params), set(self._names)
        inputs = [b for b in self._names if b in given and (b in used or self._gives_size(b))]
        temporaries = [b for b in self._names if b in used - given - {result}]
        if has_root or temporaries or len(nests) > 1:
            inner = tirx.SeqStmt(nests) if len(nests) > 1 else nests[0]
            root = s_tir.SBlock([], [], [], "root", inner, alloc_buffers=temporaries)
            body = s_tir.SBlockRealize([], True, root)
        whole = self._function
        function = tirx.PrimFunc([*inputs, result], body, whole.ret_type, whole.attrs)
        names = [self._names[buffer] for buffer in inputs]
        return PythonPart(TirFunction(function, len(inputs)), names, inputs)

    def _gives_size(self, buffer: Any) -> bool:
        return buffer in set(self._params) and _is_open(buffer.shape)


class RelaxModel:
    def __init__(self, made: RelaxFunction) -> None:
        self.digest, self._name = tensor_names.function_digest(made), made.name
        self._modules = lowered(made)
        function = self._modules[1][made.name]
        self._names, self._params = tensor_names.relax_names(function), list(function.params)
        self.inputs = [self._names[param] for param in self._params]

    def part(self, name: str, known: Collection[str]) -> PythonPart:
        result = next(variable for variable, other in self._names.items() if other == name)
        given = {variable for variable, other in self._names.items() if other in known}
        # With its operators as they were written, unless only their lowering has the tensor.
        module = next(m for m in self._modules if result in self._bindings(m))
        bindings = [(variable, b) for variable, b in self._bindings(module).items()]
        kept, used = _leading_to(result, given, bindings)
        used.update(param for param in self._params if _is_open(param.ty.shape.values))
        inputs = [variable for variable in self._names if variable in given & used]
        params = [relax.Var(self._names[variable], variable.ty) for variable in inputs]
        output = relax.Var(name, result.ty)
        first = map(relax.VarBinding, inputs, params)
        block = relax.DataflowBlock([*first, *kept, relax.VarBinding(output, result)])
        function = relax.Function(params, relax.SeqExpr([block], output), result.ty)
        module = module.clone()
        module[self._name] = function.with_attr("global_symbol", self._name)
        module = relax.transform.Normalize()(module)
        module = relax.transform.DeadCodeElimination([self._name])(module)
        names = [self._names[variable] for variable in inputs]
        return PythonPart(RelaxFunction(module, self._name), names, params)

    def _bindings(self, module: Any) -> dict[Any, Any]:
        return {b.var: b for block in module[self._name].body.blocks for b in block.bindings}


def python_model(spec: EntrySpec) -> TirModel | RelaxModel:
    made = user_function(spec)
    return TirModel(made) if isinstance(made, TirFunction) else RelaxModel(made)


class PythonPart:
    def __init__(
        self, made: TirFunction | RelaxFunction, inputs: list[str], params: Sequence[Any]
    ) -> None:
        self._made, self.inputs = made, inputs
        self.saved_inputs = distinct(param.name for param in params)

    def run(self, feeds: Sequence[Tensors], like: Sequence[Array]) -> Sequence[Array | Estimate]:
        inputs = [[feed[name] for name in self.inputs] for feed in feeds]
        cases = [(arrays, [result]) for arrays, result in zip(inputs, like, strict=True)]
        try:
            return [results[0] for results in run_function(self._made, cases)]
        except Exception as error:  # TVM raises several built-in types
            raise InputError(f"TVM says: {str(error).strip()}") from None

    def save(self, folder: Path, feed: Tensors, like: Array) -> dict[str, Any]:
        made = self._made
        code = made.function if isinstance(made, TirFunction) else made.module
        (folder / "layer.json").write_text(tvm.ir.save_json(code), "utf-8")
        (folder / "layer.txt").write_text(code.script() + "\n", "utf-8")
        (folder / "layer.py").write_text(_LOADER, "utf-8")
        return {"python": "layer.py:layer"}


def _is_open(shape: Sequence[Any]) -> bool:
    return not all(isinstance(size, tirx.IntImm) for size in shape)


def _stored(nest: Any) -> set[Any]:
    return {store.buffer for store in statements.nodes_of(nest, tirx.BufferStore)}


def _are_stages(nests: Sequence[Any]) -> bool:
    """Whether each defines one buffer of its own, so that they can be taken apart."""
    written = [_stored(nest) for nest in nests]
    opaque = any(statements.nodes_of(nest, tirx.Evaluate) for nest in nests)
    apart = len(set().union(*written)) == len(nests)
    return apart and not opaque and all(len(buffers) == 1 for buffers in written)


def _leading_to(
    result: Any, given: Collection[Any], definitions: Sequence[tuple[Any, Any]]
) -> tuple[list[Any], set[Any]]:
    """The definitions that lie between `given` and `result`, and all that those mention."""
    kept, used = [], {result}
    for variable, definition in reversed(definitions):
        if variable in used and variable not in given:
            kept.append(definition)
            used.update(statements.nodes_of(definition, tvm.ir.Var))
    return kept[::-1], used
