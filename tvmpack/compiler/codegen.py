"""Compile kernels' TIR to object files with TVM's LLVM back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx
from tvm.target import Target

from tvmpack.compiler.levels import Level
from tvmpack.errors import CompileError
from tvmpack.program import Program, kernel_symbol

KERNELS_PER_OBJECT = 8
# Our kernels come vectorised and unrolled; doing either again only costs time and registers.
_LLVM_OPTIONS = [
    "-vectorize-loops:bool=false",
    "-vectorize-slp:bool=false",
    "-unroll-max-count:uint=1",
    "-unroll-full-max-count:uint=1",
    "-unroll-allow-peeling:bool=false",
]
# The hooks of TVM's runtime that ours does not have.
_MISSING_HOOKS = ("@__TVMBackendParallelBarrier", "@__TVMFFIFunctionCall")


def compile_kernels(
    program: Program,
    functions: Sequence[Sequence[Any]],
    levels: Sequence[Level],
    work: Path,
    report: Callable[[str], None],
) -> list[Path]:
    objects: list[Path] = []

    def save(module: Any) -> None:
        objects.append(work / f"kernels{len(objects)}.o")
        module.write_to_file(str(objects[-1]))

    for number, level in enumerate(levels):
        own = {}
        for position, (kernel, versions) in enumerate(zip(program.kernels, functions, strict=True)):
            symbol = kernel_symbol(program.name, kernel.name, number)
            function = versions[number].with_attr("global_symbol", symbol)
            if not kernel.foreign:
                own[symbol] = function
            if kernel.foreign or len(own) == 1:
                report(f"compiling kernel {position + 1} of {len(functions)} for {level.needs.cpu}")
            if kernel.foreign:
                save(_compile_foreign(kernel.name, symbol, function, level))
            if own and (len(own) == KERNELS_PER_OBJECT or position == len(functions) - 1):
                save(_compile_own(own, level))
                own = {}
    return objects


def _compile_own(functions: dict[str, Any], level: Level) -> Any:
    target = Target({**level.config, "cl-opt": _LLVM_OPTIONS})
    attributes = {"target": target, "tirx.noalias": True}
    module = tvm.IRModule({name: f.with_attr(attributes) for name, f in functions.items()})
    return tvm.get_global_func("target.build.llvm")(module, target)


def _compile_foreign(name: str, symbol: str, function: Any, level: Level) -> Any:
    # With a second function TVM marks neither as the entry, and defines no __tvm_ffi_main.
    spare = tirx.PrimFunc([], tirx.Evaluate(0)).with_attr("global_symbol", f"{symbol}_spare")
    module = tvm.IRModule({symbol: function, f"{symbol}_spare": spare})
    try:
        compiled = tirx.build(module, Target(level.config))
    except Exception as error:  # TVM raises several built-in types
        message = f'TVM cannot compile the TIR function "{name}"'
        raise CompileError(message, detail=str(error).strip()[-1000:]) from error
    if compiled.imports or any(hook in compiled.inspect_source("ll") for hook in _MISSING_HOOKS):
        raise CompileError(
            f'the TIR function "{name}" needs TVM\'s runtime, which a bundle does not have',
            remedy="Write it without packed calls (as in sort, top-k and contrib) and barriers.",
        )
    return compiled
