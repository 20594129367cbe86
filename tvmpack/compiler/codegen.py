"""Schedule kernels and compile them to object files with TVM's LLVM back end, on all cores."""

from __future__ import annotations

import ctypes
import gc
import multiprocessing
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx
from tvm.target import Target

from tvmpack.compiler import dump, kernel_cache, parent
from tvmpack.compiler.kernel_unit import Unit
from tvmpack.compiler.levels import Level
from tvmpack.compiler.objects import adapt
from tvmpack.compiler.schedules.code import ASSEMBLY
from tvmpack.compiler.schedules.cpu import schedule
from tvmpack.dims import Dim
from tvmpack.errors import CompileError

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
# These CPUs reorder by themselves, and LLVM's order makes some tiles spill.
_X86_OPTIONS = ["-enable-misched:bool=false"]
# The hooks of TVM's runtime that ours does not have.
_MISSING_HOOKS = ("@__TVMBackendParallelBarrier", "@__TVMFFIFunctionCall")


# Forked processes find their work here; expressions are interned, and cannot be pickled.
_pending: list[Unit] = []


def compile_units(
    units: Sequence[Unit], work: Path, report: Callable[[str], None]
) -> dict[str, bytes]:
    """By their keys, and as the cache keeps them."""
    _pending[:] = units
    total, contents, shown = len(_pending), {}, 0
    report(f"compiling {total} kernels")
    gc.freeze()  # or each process would copy every page that its collector visits
    context = multiprocessing.get_context("fork")
    processes = min(parent.cores(), total, MAX_PROCESSES)
    pool = ProcessPoolExecutor(processes, context, initializer=_end_with_parent)
    try:
        results = pool.map(partial(_compile_unit, work), range(total))
        for done, (unit, content) in enumerate(zip(_pending, results, strict=True), 1):
            contents[unit.key] = content
            parent.keep(unit.key, content)
            if done < total and done - shown >= max(total // 10, 10):
                report(f"compiling {total} kernels ({(shown := done)} done)")
    except BrokenProcessPool:
        remedy = "If your own Python builds TIR, check that first; else please report it."
        raise CompileError("TVM crashed while compiling kernels", remedy=remedy) from None
    finally:
        pool.shutdown(cancel_futures=True)
    return contents


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def _compile_unit(work: Path, position: int) -> bytes:
    unit, path = _pending[position], work / f"unnamed{position}.o"
    function = unit.body
    scratch: Dim = 0
    if not unit.foreign:
        function, scratch = schedule(unit.body, unit.level.machine, unit.choices)
    symbol = unit.symbol if unit.foreign else kernel_cache.PLACEHOLDER
    functions = {symbol: function.with_attr("global_symbol", symbol)}
    _dump(unit, "tir.py", functions[symbol].script)
    try:
        module = (_compile_foreign if unit.foreign else compile_own)(functions, unit.level)
        needs_runtime = unit.foreign and _needs_runtime(module)
        module.write_to_file(str(path))
    except Exception as error:  # TVM raises several built-in types
        detail = str(error).strip()[-1000:]
        raise CompileError(f'TVM cannot compile the kernel "{unit.name}"', detail=detail) from error
    if needs_runtime:
        raise CompileError(
            f'the TIR function "{unit.name}" needs TVM\'s runtime, which a bundle does not have',
            remedy="Write it without packed calls (as in sort, top-k and contrib) and barriers.",
        )
    _dump(unit, "ll", partial(module.inspect_source, "ll"))
    _dump(unit, "s", partial(module.inspect_source, "asm"))
    return kernel_cache.packed(path.read_bytes(), scratch, unit.choices.offers)


def _dump(unit: Unit, ending: str, text: Callable[[], str]) -> None:
    if dump.is_wanted():
        named = text().replace(kernel_cache.PLACEHOLDER, unit.symbol)
        dump.write(named, "kernels", unit.level.needs.cpu, f"{unit.name}.{ending}")


def compile_own(functions: dict[str, Any], level: Level) -> Any:
    """Ours are already in the form that LLVM takes, so none of TVM's passes run."""
    options = _LLVM_OPTIONS + _ARMV7_OPTIONS * level.machine.is_armv7
    options += _X86_OPTIONS * level.machine.is_x86
    target = Target({**level.config, "cl-opt": options})
    attributes = {"target": target, "tirx.noalias": True}
    module = tvm.IRModule({name: f.with_attr(attributes) for name, f in functions.items()})
    built = tvm.get_global_func("target.build.llvm")(module, target)
    recorded = (function.attrs.get(ASSEMBLY, {}) for function in module.functions.values())
    return adapt(built, level.triple, [item for own in recorded for item in own.items()])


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
