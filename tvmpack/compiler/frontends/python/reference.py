"""Run a Python function through TVM's default pipeline and runtime, with none of our passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import relax, tirx

from tvmpack.compiler.frontends.python.float32 import halves_in, in_float32
from tvmpack.compiler.frontends.python.importer import legalised
from tvmpack.compiler.frontends.python.user_code import RelaxFunction, TirFunction, user_function
from tvmpack.dtypes import arithmetic_type
from tvmpack.job import EntrySpec
from tvmpack.verify.estimate import Estimate, estimate

Arrays = Sequence[NDArray[Any]]


def run_reference(
    spec: EntrySpec, cases: Sequence[tuple[Arrays, Arrays]]
) -> Sequence[Arrays | Sequence[Estimate]]:
    """Each case is the inputs, and arrays like the outputs."""
    return run_function(user_function(spec), cases)


def run_function(
    made: TirFunction | RelaxFunction, cases: Sequence[tuple[Arrays, Arrays]]
) -> Sequence[Arrays | Sequence[Estimate]]:
    if isinstance(made, TirFunction):
        module = tvm.IRModule({"main": made.function.with_attr("global_symbol", "main")})
        name = "main"
    else:
        module, name = legalised(made), made.name
    halves = halves_in(module)
    if not halves:
        return _run(module, name, cases)
    wide = [(_widened(inputs), _widened(like)) for inputs, like in cases]
    precise, stepwise = (_run(in_float32(module, each), name, wide) for each in (False, True))
    dtypes = _output_types(module[name], made)
    return [
        [estimate(*output, halves) for output in zip(first, second, dtypes, strict=True)]
        for first, second in zip(precise, stepwise, strict=True)
    ]


def _widened(arrays: Arrays) -> Arrays:
    return [array.astype(arithmetic_type(array.dtype.name)) for array in arrays]


def _output_types(function: Any, made: TirFunction | RelaxFunction) -> list[str]:
    def of_type(ty: Any) -> list[str]:
        several = isinstance(ty, tvm.ir.TupleType)
        return [t for field in ty.fields for t in of_type(field)] if several else [str(ty.dtype)]

    if isinstance(made, TirFunction):
        return [str(param.dtype) for param in list(function.params)[made.input_count :]]
    return of_type(function.body.body.ty)


def _run(module: Any, name: str, cases: Sequence[tuple[Arrays, Arrays]]) -> list[Arrays]:
    results: list[Arrays] = []
    if isinstance(module[name], tirx.PrimFunc):
        kernel = tirx.build(module, "llvm")[name]
        for inputs, like in cases:
            outputs = [tvm.runtime.tensor(np.zeros_like(array)) for array in like]
            kernel(*map(tvm.runtime.tensor, inputs), *outputs)
            results.append([output.numpy() for output in outputs])
        return results
    machine = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    return [_arrays(machine[name](*map(tvm.runtime.tensor, inputs))) for inputs, _ in cases]


def _arrays(value: Any) -> Arrays:
    return [value.numpy()] if hasattr(value, "numpy") else [a for v in value for a in _arrays(v)]
