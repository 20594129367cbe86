"""GPU schedules. They write device source around the templates in `device/`."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from tvmpack import dims
from tvmpack.compiler.ir.kernel import KernelBody
from tvmpack.compiler.schedules.gpu.alignment import Alignment
from tvmpack.compiler.schedules.gpu.hopper import plan_hopper
from tvmpack.compiler.schedules.gpu.loops import plan_loops
from tvmpack.compiler.schedules.gpu.machine import Gpu
from tvmpack.compiler.schedules.gpu.matmul import plan_matmul
from tvmpack.compiler.schedules.gpu.plan import Grid, Plan
from tvmpack.compiler.schedules.gpu.products import tiled_product
from tvmpack.compiler.schedules.gpu.scope import Scope
from tvmpack.compiler.schedules.gpu.writer import Writer, stored_type
from tvmpack.dims import Dim

_HEADERS = ("hardware", "values", "reduce", "operands", "warp", "matmul")


@dataclass(frozen=True)
class Variant:
    """One device function of a kernel. A call runs the first whose conditions hold."""

    name: str
    source: str
    grid: Grid
    zeros: tuple[Dim, ...]
    aligned: tuple[int, ...]  # the tensors that must start on 16 bytes


def device_source(name: str) -> str:
    return (Path(__file__).parent / "device" / f"{name}.cuh").read_text()


def prelude() -> str:
    return "\n".join(map(device_source, _HEADERS))


def schedule(
    name: str, body: KernelBody, gpu: Gpu, callers: Collection[int], exact: bool
) -> list[Variant]:
    """`callers` are the positions of the tensors that the caller owns."""
    product = tiled_product(body.nest)
    if product:
        plans = plan_hopper(body, product, gpu, exact) + plan_matmul(body, product, gpu, exact)
    else:
        plans = plan_loops(body, gpu)
    variants: list[Variant] = []
    for plan in plans:
        impossible = any(dims.at_most(1, zero) for zero in plan.zeros)
        superseded = plan.optional and variants and not variants[-1].zeros
        if (impossible or superseded) and plan is not plans[-1]:
            continue
        for alignment, code, grid in _written(plan, callers):
            own = f"{name}_{len(variants)}"
            zeros = tuple(d for d in dict.fromkeys([*plan.zeros, *alignment.zeros]) if d != 0)
            source = _function(own, body, grid, code)
            variants.append(Variant(own, source, grid, zeros, tuple(sorted(alignment.pointers))))
        if not variants[-1].zeros and not plan.optional:
            break
    return variants


def _written(plan: Plan, callers: Collection[int]) -> Iterator[tuple[Alignment, Writer, Grid]]:
    """The aligned form, and then the general one if that differs."""
    for hopeful in (True, False):
        alignment, code = Alignment(hopeful, callers), Writer()
        grid = plan.write(Scope(code, alignment))
        yield alignment, code, grid
        if plan.optional or not alignment.is_conditional:
            return


def _function(name: str, body: KernelBody, grid: Grid, code: Writer) -> str:
    # Inputs are not __restrict__, which would let loads move above `await_previous_kernel`.
    *inputs, output = body.params
    parameters = [f"const {stored_type(param.dtype)} *t{param.position}" for param in inputs]
    parameters.append(f"{stored_type(output.dtype)} *__restrict__ t{output.position}")
    parameters += [f"int {symbol.name}" for symbol in body.symbols]
    parameters += ["tp::Scratch scratch", "tp::Faults faults"]
    parameters += [
        f"const __grid_constant__ tp::hopper::Map map{i}" for i in range(len(grid.views))
    ]
    # hopper.cuh does it later, when it has prepared what it can.
    start = [] if grid.views else ["  tp::await_previous_kernel();"]
    heading = f"TP_KERNEL({grid.threads}, {grid.resident}) {name}(\n    {', '.join(parameters)}) {{"
    return "\n".join([heading, *start, *code.lines, "}\n"])
