"""A program's kernels as object files. If the cache has them all, TVM is never imported."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tvmpack import dims
from tvmpack.compiler import kernel_cache, parent
from tvmpack.compiler.choices import Choices, Offer
from tvmpack.compiler.kernel_unit import Unit
from tvmpack.compiler.levels import Level
from tvmpack.compiler.tvm_import import import_tvm
from tvmpack.dims import Dim
from tvmpack.program import Call, Program, kernel_symbol


def compile_kernels(
    program: Program,
    bodies: Sequence[Any],
    levels: Sequence[Level],
    choices: Sequence[Sequence[Choices]],
    work: Path,
    report: Callable[[str], None],
) -> tuple[Program, list[Path]]:
    """The program with its calls' scratch sizes, and the object files in `work`."""
    read = parent.fingerprint() if any(kernel.foreign for kernel in program.kernels) else ""
    units = [
        Unit(
            number,
            k.name,
            kernel_symbol(program.name, k.name, position),
            body,
            k.foreign,
            level,
            choices[position][number],
            read,
        )
        for position, level in enumerate(levels)
        for number, (k, body) in enumerate(zip(program.kernels, bodies, strict=True))
    ]
    contents = parent.cached([unit.key for unit in units])
    if missing := [unit for unit in units if unit.key not in contents]:
        import_tvm()
        from tvmpack.compiler.codegen import compile_units

        contents |= compile_units(missing, work, report)
    scratch: list[Dim] = [0] * len(bodies)
    objects = [work / f"kernel{position}.o" for position in range(len(units))]
    for unit, path in zip(units, objects, strict=True):
        code, size, offers = kernel_cache.unpacked(contents[unit.key], unit.symbol)
        unit.choices.offers = {name: Offer(taken, tuple(rest)) for name, (taken, rest) in offers}
        path.write_bytes(code)
        scratch[unit.number] = dims.maximum(scratch[unit.number], size)

    def with_scratch(call: Call) -> Call:
        symbols = bodies[call.kernel].symbols if call.sizes else ()
        sizes = dict(zip(symbols, call.sizes, strict=True))
        return replace(call, scratch=dims.substitute(scratch[call.kernel], sizes))

    entries = (replace(e, calls=tuple(map(with_scratch, e.calls))) for e in program.entries)
    return replace(program, entries=tuple(entries)), objects
