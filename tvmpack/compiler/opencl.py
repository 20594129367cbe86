"""Schedule a program's kernels for OpenCL. The device's driver compiles their source."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tvmpack.compiler.chains import with_chains
from tvmpack.compiler.choices import Choices
from tvmpack.compiler.launches import device_function, schedule_all, with_launches
from tvmpack.compiler.schedules import gpu
from tvmpack.compiler.schedules.gpu.machine import OPENCL_TIERS
from tvmpack.program import DeviceCode, Program


def schedule_kernels(
    program: Program,
    bodies: Sequence[Any],
    choices: Sequence[Choices],
    report: Callable[[str], None],
) -> Program:
    """The program with its device code, and with each call's launches."""
    report(f"scheduling {len(bodies)} kernels")
    variants = schedule_all(program, bodies, choices, OPENCL_TIERS)
    every = (variant for own in variants for variant in own)
    functions = [device_function(variant, unit) for unit, variant in enumerate(every)]
    launched = with_launches(program, bodies, variants, functions).entries
    entries = with_chains(launched, variants, functions)
    prelude = gpu.prelude("opencl")
    device = DeviceCode(tuple(functions), (), "OpenCL C", (1, 2), False, "opencl", prelude)
    return replace(program, entries=entries, device=device)
