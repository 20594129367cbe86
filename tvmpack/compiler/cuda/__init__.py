"""Schedule a program's kernels for CUDA, and compile them for each architecture."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

from tvmpack.compiler.choices import Choices
from tvmpack.compiler.cuda.compilers import Compiler
from tvmpack.compiler.launches import device_function, schedule_all, with_launches
from tvmpack.compiler.schedules import gpu
from tvmpack.compiler.schedules.gpu.machine import gpu_for
from tvmpack.job import GpuTarget
from tvmpack.machine import usable_cores
from tvmpack.program import DeviceCode, DeviceFunction, DeviceImage, Program

# Fixed, so that the library's bytes do not depend on the number of cores.
FUNCTIONS_PER_UNIT = 8
# The runtime knows these by their numbers.
_BUILT_IN = [
    DeviceFunction(name, 0, 256, 0, headers=("strided",))
    for name in ("tp_copy_strided", "tp_pad_rows", "tp_pause")
]


class _Unit(NamedTuple):
    source: str
    for_hopper: bool


def compile_kernels(
    program: Program,
    bodies: Sequence[Any],
    choices: Sequence[Choices],
    target: GpuTarget,
    compiler: Compiler,
    report: Callable[[str], None],
) -> Program:
    """The program with its device code, and with each call's launches."""
    report(f"scheduling {len(bodies)} kernels")
    machine = gpu_for(target.architectures)
    machine = replace(machine, has_hopper=machine.has_hopper and compiler.version >= (12, 1))
    variants = schedule_all(program, bodies, choices, [machine])
    everywhere = [variant for own in variants for variant in own if not variant.grid.views]
    on_hopper = [variant for own in variants for variant in own if variant.grid.views]
    groups = [*(_in_groups(everywhere) or [[]]), *_in_groups(on_hopper)]
    functions = _BUILT_IN + [
        device_function(variant, unit) for unit, group in enumerate(groups) for variant in group
    ]
    units = [_unit([f for f in functions if f.unit == unit]) for unit in range(len(groups))]
    images = _compile(units, target, compiler, report)
    device = DeviceCode(
        tuple(functions),
        images,
        compiler.name,
        compiler.version,
        target.cuda_graph,
        prelude=gpu.prelude("cuda"),
        headers=tuple((name, _header(name)) for name in ("strided", "hopper")),
    )
    return replace(with_launches(program, bodies, variants, functions), device=device)


def _header(name: str) -> str:
    return gpu.device_source(f"{name}.cuh")


def _in_groups(variants: list[gpu.Variant]) -> list[list[gpu.Variant]]:
    starts = range(0, len(variants), FUNCTIONS_PER_UNIT)
    return [variants[start : start + FUNCTIONS_PER_UNIT] for start in starts]


def _unit(functions: Sequence[DeviceFunction]) -> _Unit:
    headers = dict.fromkeys(name for function in functions for name in function.headers)
    parts = [gpu.prelude("cuda"), *map(_header, headers), *(f.source for f in functions)]
    return _Unit("\n".join(filter(None, parts)), "hopper" in headers)


def _compile(
    units: Sequence[_Unit], target: GpuTarget, compiler: Compiler, report: Callable[[str], None]
) -> tuple[DeviceImage, ...]:
    """Machine code for each architecture, the latest first, and then PTX for later ones."""

    def compiled(task: tuple[_Unit, int]) -> tuple[bytes, bytes]:
        unit, architecture = task
        if not unit.for_hopper:
            return compiler.compile(unit.source, f"sm_{architecture}")
        return compiler.compile(unit.source, "sm_90a")[0] if architecture == 90 else b"", b""

    architectures = sorted(target.architectures, reverse=True)
    tasks = [(unit, arch) for arch in architectures for unit in units]
    results = []
    with ThreadPoolExecutor(usable_cores()) as pool:
        report(f"compiling {len(tasks)} files of kernels with {compiler.name}")
        for result in pool.map(compiled, tasks):
            results.append(result)
            if len(results) % 4 == 0 and len(results) < len(tasks):
                report(f"compiling {len(tasks)} files of kernels ({len(results)} done)")
    each = [results[i : i + len(units)] for i in range(0, len(results), len(units))]
    images = [
        DeviceImage(arch, False, tuple(cubin for cubin, _ in own))
        for arch, own in zip(architectures, each, strict=True)
    ]
    return (*images, DeviceImage(architectures[0], True, tuple(ptx for _, ptx in each[0])))
