"""Schedule kernels and compile them to object files with TVM's LLVM back end, on all cores."""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx
from tvm.target import Target

from tvmpack import dims
from tvmpack.compiler.levels import Level
from tvmpack.compiler.objects import adapt
from tvmpack.compiler.schedules.cpu import schedule
from tvmpack.dims import Dim
from tvmpack.errors import CompileError
from tvmpack.program import Call, Program, kernel_symbol

# Fixed, so that the library's bytes do not depend on the number of cores.
KERNELS_PER_OBJECT = 3
MAX_PROCESSES = 16
_SET_PARENT_DEATH_SIGNAL = 1
# Our kernels come vectorised and unrolled; doing either again only costs time and registers.
_LLVM_OPTIONS = [
    "-vectorize-loops:bool=false",
    "-vectorize-slp:bool=false",
    "-unroll-max-count:uint=1",
    "-unroll-full-max-count:uint=1",
    "-unroll-allow-peeling:bool=false",
]
# Loop strength reduction gives each of a tile's loads a register there, and runs out of them.
_ARMV7_OPTIONS = ["-disable-lsr:bool=true"]
# The hooks of TVM's runtime that ours does not have.
_MISSING_HOOKS = ("@__TVMBackendParallelBarrier", "@__TVMFFIFunctionCall")


@dataclass(frozen=True)
class _Batch:
    """The kernels of one object file: each one's number, name, symbol and body."""

    kernels: Sequence[tuple[int, str, str, Any]]
    foreign: bool
    level: Level
    path: Path


# Forked processes find their work here; expressions are interned, and cannot be pickled.
_batches: list[_Batch] = []


def compile_kernels(
    program: Program,
    bodies: Sequence[Any],
    levels: Sequence[Level],
    work: Path,
    report: Callable[[str], None],
) -> tuple[Program, list[Path]]:
    """The program with its calls' scratch sizes, and the object files in `work`."""
    _batches[:] = _divide(program, bodies, levels, work)
    scratch: list[Dim] = [0] * len(bodies)
    processes = max(min(len(os.sched_getaffinity(0)), len(_batches), MAX_PROCESSES), 1)
    total, done, shown = len(bodies) * len(levels), 0, 0
    report(f"compiling {total} kernels")
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(processes, context, initializer=_end_with_parent)
    try:
        for results in pool.map(_compile_batch, range(len(_batches))):
            for number, size in results:
                scratch[number] = dims.maximum(scratch[number], size)
            done += len(results)
            if done < total and done - shown >= max(total // 10, 10):
                report(f"compiling {total} kernels ({(shown := done)} done)")
    except BrokenProcessPool:
        remedy = "If your own Python builds TIR, check that first; else please report it."
        raise CompileError("TVM crashed while compiling kernels", remedy=remedy) from None
    finally:
        pool.shutdown(cancel_futures=True)

    def with_scratch(call: Call) -> Call:
        symbols = bodies[call.kernel].symbols if call.sizes else ()
        sizes = dict(zip(symbols, call.sizes, strict=True))
        return replace(call, scratch=dims.substitute(scratch[call.kernel], sizes))

    entries = (replace(e, calls=tuple(map(with_scratch, e.calls))) for e in program.entries)
    return replace(program, entries=tuple(entries)), [batch.path for batch in _batches]


def _divide(
    program: Program, bodies: Sequence[Any], levels: Sequence[Level], work: Path
) -> list[_Batch]:
    own = [number for number, kernel in enumerate(program.kernels) if not kernel.foreign]
    groups = [own[i : i + KERNELS_PER_OBJECT] for i in range(0, len(own), KERNELS_PER_OBJECT)]
    groups += [[number] for number, kernel in enumerate(program.kernels) if kernel.foreign]
    batches: list[_Batch] = []
    for position, level in enumerate(levels):
        for group in groups:
            names = [(n, program.kernels[n].name) for n in group]
            kernels = [
                (n, s, kernel_symbol(program.name, s, position), bodies[n]) for n, s in names
            ]
            foreign = program.kernels[group[0]].foreign
            batches.append(_Batch(kernels, foreign, level, work / f"kernels{len(batches)}.o"))
    return batches


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def _compile_batch(position: int) -> list[tuple[int, Dim]]:
    """Writes the object file, and returns each kernel's number and scratch bytes."""
    batch = _batches[position]
    functions, scratch = {}, []
    for number, _, symbol, body in batch.kernels:
        function, size = (body, 0) if batch.foreign else schedule(body, batch.level.machine)
        functions[symbol] = function.with_attr("global_symbol", symbol)
        scratch.append((number, size))
    names = ", ".join(f'"{name}"' for _, name, _, _ in batch.kernels)
    try:
        module = (_compile_foreign if batch.foreign else compile_own)(functions, batch.level)
        needs_runtime = batch.foreign and _needs_runtime(module)
        module.write_to_file(str(batch.path))
    except Exception as error:  # TVM raises several built-in types
        detail = str(error).strip()[-1000:]
        raise CompileError(f"TVM cannot compile the kernel {names}", detail=detail) from error
    if needs_runtime:
        raise CompileError(
            f"the TIR function {names} needs TVM's runtime, which a bundle does not have",
            remedy="Write it without packed calls (as in sort, top-k and contrib) and barriers.",
        )
    return scratch


def compile_own(functions: dict[str, Any], level: Level) -> Any:
    """Ours are already in the form that LLVM takes, so none of TVM's passes run."""
    options = _LLVM_OPTIONS + _ARMV7_OPTIONS * level.machine.is_armv7
    target = Target({**level.config, "cl-opt": options})
    attributes = {"target": target, "tirx.noalias": True}
    module = tvm.IRModule({name: f.with_attr(attributes) for name, f in functions.items()})
    return adapt(tvm.get_global_func("target.build.llvm")(module, target), level.triple)


def _compile_foreign(functions: dict[str, Any], level: Level) -> Any:
    # With a second function TVM marks neither as the entry, and defines no __tvm_ffi_main.
    name = f"{next(iter(functions))}_spare"
    spare = tirx.PrimFunc([], tirx.Evaluate(0)).with_attr("global_symbol", name)
    module = tirx.build(tvm.IRModule({**functions, name: spare}), Target(level.config))
    # One that imports device code is refused, and must keep its imports to be recognised.
    return module if module.imports else adapt(module, level.triple)


def _needs_runtime(module: Any) -> bool:
    code = module.inspect_source("ll")
    return bool(module.imports) or any(hook in code for hook in _MISSING_HOOKS)
