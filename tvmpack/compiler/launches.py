"""Schedule a program's kernels for a GPU, and give each call its launches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tvmpack import dims
from tvmpack.compiler import dump
from tvmpack.compiler.choices import Choices, for_kernel
from tvmpack.compiler.lower import GpuBody
from tvmpack.compiler.schedules import gpu
from tvmpack.compiler.schedules.gpu.machine import Gpu
from tvmpack.dims import Atom, Dim
from tvmpack.program import Call, DeviceFunction, Kernel, Launch, Program

_VENDOR_SCRATCH = {"cublas": 8 << 20, "cudnn": 32 << 20}


def schedule_all(
    program: Program, bodies: Sequence[Any], choices: Sequence[Choices], tiers: Sequence[Gpu]
) -> list[list[gpu.Variant]]:
    """Each kernel's variants."""

    def scheduled(kernel: Kernel, body: Any, own: Choices) -> list[gpu.Variant]:
        if not isinstance(body, GpuBody):
            return []
        name = f"{program.name}_{kernel.name}"
        with for_kernel(own):
            return gpu.schedule(name, body.kernel, tiers, body.callers, body.exact)

    return [scheduled(*each) for each in zip(program.kernels, bodies, choices, strict=True)]


def device_function(variant: gpu.Variant, unit: int) -> DeviceFunction:
    grid, opencl = variant.grid, variant.gpu.opencl
    dump.device_source(variant.name, variant.source, "opencl" if opencl else "cuda")
    return DeviceFunction(
        variant.name,
        unit,
        grid.threads,
        grid.shared_bytes,
        variant.source,
        headers=("hopper",) * bool(grid.views),
        needs_nvidia=opencl and variant.gpu.is_nvidia and not grid.any_group,
        any_group=opencl and grid.any_group,
    )


def with_launches(
    program: Program,
    bodies: Sequence[Any],
    variants: Sequence[Sequence[gpu.Variant]],
    functions: Sequence[DeviceFunction],
) -> Program:
    numbers = {function.name: number for number, function in enumerate(functions)}

    def launched(call: Call) -> Call:
        if call.vendor:
            return replace(call, scratch=_VENDOR_SCRATCH[call.vendor.library])
        return _launched(call, bodies[call.kernel], variants[call.kernel], numbers)

    entries = (replace(e, calls=tuple(map(launched, e.calls))) for e in program.entries)
    return replace(program, entries=tuple(entries))


def _launched(
    call: Call, body: GpuBody, variants: Sequence[gpu.Variant], numbers: Mapping[str, int]
) -> Call:
    sizes: dict[Atom, Dim] = dict(zip(body.kernel.symbols, call.sizes, strict=True))

    def at_call(*values: Dim) -> tuple[Dim, ...]:
        return tuple(dims.substitute(d, sizes) for d in values)

    launches, scratch = [], call.scratch
    for variant in variants:
        grid, number = variant.grid, numbers[variant.name]
        blocks, divisions, own = at_call(grid.blocks, grid.divisions, grid.scratch_bytes)
        views = tuple(
            replace(
                view,
                start=dims.substitute(view.start, sizes),
                shape=at_call(*view.shape),
                strides=at_call(*view.strides),
                padded_bytes=dims.substitute(view.padded_bytes, sizes),
            )
            for view in grid.views
        )
        zeros = at_call(*variant.zeros)
        launches.append(
            Launch(number, blocks, divisions, zeros, variant.aligned, views, variant.optional)
        )
        # Only where the variant may run, since a padded copy can be large.
        unfit = dims.minimum(dims.total(zeros), 1) if views else 0
        scratch = dims.maximum(scratch, own * (1 - unfit))
    return replace(call, launches=tuple(launches), scratch=scratch)
