"""Run the user's callable, and put what it returns into one of two forms."""

from __future__ import annotations

import functools
import importlib.util
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import tvm
from tvm import relax, te, tirx

from tvmpack.compiler.frontends.python import arguments, statements
from tvmpack.errors import CompileError, InputError, suggest
from tvmpack.job import EntrySpec, PythonSource
from tvmpack.reads import watch


@dataclass(frozen=True)
class TirFunction:
    function: Any  # its parameters are the inputs, then the outputs
    input_count: int


@dataclass(frozen=True)
class RelaxFunction:
    module: Any
    name: str


def user_function(spec: EntrySpec) -> TirFunction | RelaxFunction:
    source, where = spec.source, spec.where
    assert isinstance(source, PythonSource)
    label = f"{source.path.name}:{source.callable}"
    watch.give([value for _, value in source.args])
    try:
        module = _module(source.path)
        if not hasattr(module, source.callable):
            names = [n for n, v in vars(module).items() if callable(v) and not n.startswith("_")]
            remedy = suggest(source.callable, names, "callables")
            raise InputError(
                f'{source.path} has no "{source.callable}"', where=where, remedy=remedy
            )
        made = getattr(module, source.callable)
        if source.args or not isinstance(made, tirx.PrimFunc | tvm.IRModule | relax.Function):
            made = made(**arguments.for_call(spec, source, made))
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise _raised(label, where, source, error) from error
    try:
        return _normalised(made, spec.function)
    except _Unusable as reason:
        raise InputError(f"{label} {reason}", where=where, remedy=_EXPECTED) from None
    except statements.ReadsItsOutput as name:
        raise CompileError(
            f'{label} reads "{name}" before it writes it, but a tensor is an input or an output',
            where=where,
            remedy="Initialise it in the function, or take the old value as a separate input.",
        ) from None


_EXPECTED = "It must return a list of TE tensors (inputs and outputs), a PrimFunc or an IRModule."


class _Unusable(Exception):
    pass


@functools.cache
def _module(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"tvmpack_user_{len(sys.modules)}", path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a Python file")
    # Compiled files are told apart by whole seconds, so a quick edit could be missed.
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(path.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _raised(label: str, where: str, source: PythonSource, error: BaseException) -> InputError:
    frames, path = traceback.extract_tb(error.__traceback__), source.path
    own = [f"{f.filename}:{f.lineno}   {f.line}" for f in frames if Path(f.filename) == path]
    text = str(error).strip()[-600:]
    message = f"{label} raised {type(error).__name__}" + (f": {text}" if text else "")
    remedy = arguments.remedy_for_text(source)
    return InputError(message, where=where, detail="".join(own[-1:]), remedy=remedy)


def _normalised(made: Any, function_name: str) -> TirFunction | RelaxFunction:
    if isinstance(made, list | tuple):
        return _from_tensors(made)
    if isinstance(made, tvm.s_tir.Schedule):
        made = made.mod
    if isinstance(made, relax.Function):
        made = tvm.IRModule({"main": made.with_attr("global_symbol", "main")})
    if isinstance(made, tvm.IRModule):
        functions = {name.name_hint: function for name, function in made.functions_items()}
        graphs = [n for n, function in functions.items() if isinstance(function, relax.Function)]
        names = graphs or list(functions)
        chosen = [n for n in (function_name, "main") if n in names] or names
        if len(chosen) != 1 and not {function_name, "main"} & set(names):
            raise _Unusable(f'returned a module that has no function "main", but {sorted(names)}')
        if graphs:
            return RelaxFunction(made, chosen[0])
        made = functions[chosen[0]]
    if not isinstance(made, tirx.PrimFunc):
        raise _Unusable(f"returned a {type(made).__name__}")
    if scalars := [p.name for p in made.params if not tirx.is_buffer_var(p)]:
        raise _Unusable(f'has the parameter "{scalars[0]}", but an entry takes only tensors')
    written = statements.written_params(made)
    if not written:
        raise _Unusable("returned a function that writes to none of its parameters")
    inputs = [p for p in made.params if not any(p.same_as(w) for w in written)]
    ordered = tirx.PrimFunc([*inputs, *written], made.body, made.ret_type, made.attrs)
    return TirFunction(ordered, len(inputs))


def _from_tensors(tensors: Any) -> TirFunction:
    if not all(isinstance(tensor, te.Tensor) for tensor in tensors):
        raise _Unusable("returned a list that holds more than TE tensors")
    inputs = [t for t in tensors if isinstance(t.op, te.PlaceholderOp)]
    outputs = [t for t in tensors if not isinstance(t.op, te.PlaceholderOp)]
    if not outputs:
        raise _Unusable("returned placeholders only")
    _refuse_partial_reductions(outputs)
    try:
        return TirFunction(te.create_prim_func([*inputs, *outputs]), len(inputs))
    except Exception as error:  # TVM raises several built-in types
        reason = str(error).strip().splitlines()[-1]
        raise _Unusable(f"returned tensors that make no function: {reason}") from None


def _refuse_partial_reductions(outputs: list[Any]) -> None:
    """TVM's `create_prim_func` drops a reduction's `where` and `init` without a word."""
    pending, seen = [tensor.op for tensor in outputs], set()
    while pending:
        op = pending.pop()
        if op in seen:
            continue
        seen.add(op)
        pending += [tensor.op for tensor in op.input_tensors]
        for body in op.body if isinstance(op, te.ComputeOp) else []:
            if not isinstance(body, tirx.Reduce):
                continue
            always = isinstance(body.condition, tirx.IntImm) and body.condition.value
            if len(body.init) or not always:
                raise CompileError(
                    f'the reduction "{op.name}" has a "where" or an "init", which TVM ignores',
                    remedy="Use if_then_else in its term, and apply the start in a later stage.",
                )
