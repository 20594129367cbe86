"""Run a Python function through TVM's default pipeline and runtime, with none of our passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import relax, tirx

from tvmpack.compiler.frontends.python.importer import legalised
from tvmpack.compiler.frontends.python.user_code import TirFunction, user_function
from tvmpack.job import EntrySpec

Arrays = Sequence[NDArray[Any]]


def run_reference(spec: EntrySpec, cases: Sequence[tuple[Arrays, Arrays]]) -> list[Arrays]:
    """Each case is the inputs, and arrays like the outputs."""
    made = user_function(spec)
    results: list[Arrays] = []
    if isinstance(made, TirFunction):
        kernel = tirx.build(made.function.with_attr("global_symbol", "main"), "llvm")["main"]
        for inputs, like in cases:
            outputs = [tvm.runtime.tensor(np.zeros_like(array)) for array in like]
            kernel(*map(tvm.runtime.tensor, inputs), *outputs)
            results.append([output.numpy() for output in outputs])
        return results
    machine = relax.VirtualMachine(tvm.compile(legalised(made), "llvm"), tvm.cpu())
    return [_arrays(machine[made.name](*map(tvm.runtime.tensor, inputs))) for inputs, _ in cases]


def _arrays(value: Any) -> Arrays:
    return [value.numpy()] if hasattr(value, "numpy") else [a for v in value for a in _arrays(v)]
