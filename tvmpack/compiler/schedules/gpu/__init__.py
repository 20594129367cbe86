"""GPU schedules. They write the C that CUDA and OpenCL share, after the headers in `device/`."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from tvmpack import dims
from tvmpack.compiler.choices import Choices, of_kernel
from tvmpack.compiler.ir.contraction import recognise_attention
from tvmpack.compiler.ir.kernel import KernelBody
from tvmpack.compiler.ir.procedure import Procedure
from tvmpack.compiler.schedules.gpu.alignment import Alignment
from tvmpack.compiler.schedules.gpu.attention import plan_attention
from tvmpack.compiler.schedules.gpu.heading import function_text
from tvmpack.compiler.schedules.gpu.hopper import plan_hopper
from tvmpack.compiler.schedules.gpu.loops import plan_loops
from tvmpack.compiler.schedules.gpu.machine import Gpu
from tvmpack.compiler.schedules.gpu.matmul import plan_matmul
from tvmpack.compiler.schedules.gpu.plan import Grid, Plan
from tvmpack.compiler.schedules.gpu.products import tiled_product
from tvmpack.compiler.schedules.gpu.scope import Scope
from tvmpack.compiler.schedules.gpu.statements import write_procedure
from tvmpack.compiler.schedules.gpu.writer import Writer
from tvmpack.dims import Dim


@dataclass(frozen=True)
class Variant:
    """One device function of a kernel. A call runs the first whose conditions hold."""

    body: KernelBody | Procedure
    code: Writer
    gpu: Gpu
    grid: Grid
    zeros: tuple[Dim, ...]
    aligned: tuple[int, ...]  # the tensors that must start on 16 bytes

    @property
    def name(self) -> str:
        return self.code.name

    @cached_property
    def source(self) -> str:
        return function_text(self.body, self.gpu, self.grid, self.code)

    @property
    def optional(self) -> bool:
        """Whether only some devices can run it."""
        return bool(self.grid.views) or (self.gpu.opencl and not self.grid.any_group)


def device_source(file: str) -> str:
    return (Path(__file__).parent / "device" / file).read_text()


def prelude(language: str) -> str:
    return "\n".join(map(device_source, (f"{language}.h", "tensor_cores.h", "values.h")))


def schedule(
    name: str,
    body: KernelBody | Procedure,
    tiers: Sequence[Gpu],
    callers: Collection[int],
    exact: bool,
) -> list[Variant]:
    """Each tier is for devices that cannot run the one before it.

    `callers` are the positions of the tensors that the caller owns.
    """
    variants: list[Variant] = []
    for gpu in tiers:
        plans, own = _plans(body, gpu, exact), list[Variant]()
        for plan in plans:
            impossible = any(dims.at_most(1, zero) for zero in plan.zeros)
            superseded = plan.optional and own and not own[-1].zeros
            if (impossible or superseded) and plan is not plans[-1]:
                continue
            own += _variants(f"{name}_", len(variants) + len(own), body, gpu, plan, callers)
            if not own[-1].zeros and not plan.optional:
                break
        variants += own
        if not own[-1].optional:
            break
    return variants


def _plans(body: KernelBody | Procedure, gpu: Gpu, exact: bool) -> list[Plan]:
    if isinstance(body, Procedure):
        return [Plan(partial(write_procedure, body))]
    # Each tier of OpenCL has choices of its own, and the last has none.
    choices = of_kernel() if gpu.shared_bytes else Choices()
    if attention := recognise_attention(body.nest.expr, body.nest.loops):
        return plan_attention(body, attention, gpu, exact, choices)
    product = tiled_product(body.nest)
    if product is None or not gpu.shared_bytes:
        return plan_loops(body, gpu, choices)
    plans = plan_hopper(body, product, gpu, exact, choices)
    # What only other GPUs would run cannot be measured on this one.
    is_settled = any(all(zero == 0 for zero in plan.zeros) for plan in plans)
    return plans + plan_matmul(body, product, gpu, exact, Choices() if is_settled else choices)


def _variants(
    stem: str,
    first: int,
    body: KernelBody | Procedure,
    gpu: Gpu,
    plan: Plan,
    callers: Collection[int],
) -> Iterator[Variant]:
    """The aligned form, and then the general one if that differs."""
    for number, hopeful in enumerate((True, False), first):
        alignment, code = Alignment(hopeful, callers), Writer(f"{stem}{number}")
        grid = plan.write(Scope(code, alignment))
        zeros = tuple(d for d in dict.fromkeys([*plan.zeros, *alignment.zeros]) if d != 0)
        yield Variant(body, code, gpu, grid, zeros, tuple(sorted(alignment.pointers)))
        if plan.optional or not alignment.is_conditional:
            return
