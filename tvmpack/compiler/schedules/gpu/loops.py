"""The schedule of everything but matrix products: elementwise work, pooling, depthwise
convolution, reductions, softmax and normalisation.

The outer loops are units of work, each for a team of threads. The team shares the unit's
reductions, and then the loops that remain.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tvmpack import dims
from tvmpack.compiler.choices import Choices, scaled
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Expr
from tvmpack.compiler.ir.kernel import KernelBody
from tvmpack.compiler.ir.nest import scattered
from tvmpack.compiler.schedules.gpu.alignment import VECTOR_BYTES
from tvmpack.compiler.schedules.gpu.machine import Gpu
from tvmpack.compiler.schedules.gpu.plan import COUNTERS, Grid, Plan, dividing, excess
from tvmpack.compiler.schedules.gpu.scope import Scope, Team, steps_of
from tvmpack.compiler.schedules.gpu.teams import WARP, Teams
from tvmpack.compiler.schedules.gpu.writer import index, index_type
from tvmpack.dims import Axis, Dim
from tvmpack.dtypes import itemsize

THREADS = 128
# The threads that keep a multiprocessor's memory requests in flight.
BUSY_THREADS = 512
# A reduction this short is not worth sharing.
SHORT = 16
# The steps of a thread, below which dividing a reduction among blocks costs more than it saves.
DIVIDE_FROM_STEPS = 16


@dataclass(frozen=True)
class Layout:
    units: tuple[Axis, ...]
    team: int
    # Whether a team's threads are neighbours that read along its reductions. Else neighbouring
    # threads have neighbouring units.
    along: bool


def plan_loops(body: KernelBody, gpu: Gpu, choices: Choices) -> list[Plan]:
    nest = body.nest
    shared = _shared_reductions(body)
    if not shared:
        return [Plan(partial(_write, body, gpu, Layout(nest.loops, 1, along=False)))]
    units = max((nest.prefix(reduction) for reduction in shared), key=len)
    rest = nest.loops[len(units) :]
    length: Dim = ir.extent_of(rest)
    for reduction in shared:
        length = dims.maximum(length, ir.extent_of(reduction.axes))
    along = bool(rest) or not units or _reads_better_along(shared, units[-1])
    count, busy = ir.extent_of(units), gpu.processors * BUSY_THREADS

    def plan(team: int, *zeros: Dim) -> Plan:
        return Plan(partial(_write, body, gpu, Layout(units, team, along)), zeros)

    def picked(team: int, most: int) -> Plan:
        return plan(choices.pick(gpu.choice("team"), team, scaled(team, most, min(team, 2))))

    if gpu.threads == 1 or (dims.at_most(length, SHORT) and not rest):
        return [
            Plan(partial(_write, body, gpu, Layout(units, 1, along=along and gpu.threads == 1)))
        ]
    if along and isinstance(length, int):
        # With many units, small teams need no barriers; with few, large ones fill the GPU.
        most = _power_of_two(length // 4, gpu.threads)
        least = min(most, max(_power_of_two(length // 64, gpu.threads), WARP))
        if isinstance(count, int):
            team = max(_power_of_two(busy // max(count, 1), most), least)
            return [picked(team, _power_of_two(length, gpu.threads))]
        return [plan(least, excess(busy // least, count)), plan(most)][most == least :]
    if along:
        return [plan(WARP, excess(length, 1024)), plan(min(gpu.threads, 256))]
    team = _power_of_two(dims.interval(length)[1] // 4, 32)
    if isinstance(count, int):
        return [picked(_power_of_two(busy // max(count, 1), team), team)]
    return [plan(1, excess(busy, count)), plan(team)]


def _power_of_two(value: int, most: int) -> int:
    """The next one up, within `most`."""
    return min(1 << max(value - 1, 0).bit_length(), most)


def _shared_reductions(body: KernelBody) -> list[Expr]:
    """Those that the kernel's own loops decide, and that no guard may skip."""
    parts = ir.walk(body.nest.expr, stop=frozenset({"guard"}))
    return [e for e in parts if e.op == "reduce" and ir.free_axes(e).issubset(body.nest.loops)]


def _reads_better_along(reductions: Sequence[Expr], inner: Axis) -> bool:
    along = sum(len(scattered(reduction, reduction.axes[-1])) for reduction in reductions)
    return along < sum(len(scattered(reduction, inner)) for reduction in reductions)


def _lanes(scope: Scope, expr: Expr, axis: Axis, most: int = 8) -> int:
    """How many consecutive elements a thread takes at once."""
    sizes = [itemsize(e.dtype) for e in (expr, *ir.find(expr, "load")) if axis in e.leaves]
    return scope.alignment.widest(min(VECTOR_BYTES // min(sizes, default=4), most), axis.extent)


def _write(body: KernelBody, gpu: Gpu, layout: Layout, scope: Scope) -> Grid:
    code, nest, team = scope.code, body.nest, layout.team
    units, rest = list(layout.units), nest.loops[len(layout.units) :]
    shared = _shared_reductions(body)
    threads = max(THREADS, team) if layout.along else max(THREADS, min(team * WARP, gpu.threads))
    groups = threads // team
    teams = Teams(threads, team, 1 if layout.along else groups, gpu.is_nvidia)
    vector = units[-1] if units and not layout.along else None
    # With few results, more threads are worth more than wider ones.
    few = shared and dims.at_most(ir.extent_of(units), gpu.processors * BUSY_THREADS)
    lanes = _lanes(scope, nest.expr, vector, 1 if few else 8) if vector else 1
    count = steps_of(units, lanes)
    if vector and lanes > 1 and not shared:
        units = _for_transposition(nest.expr, units)

    kind = index_type(count + threads)
    if team == 1:
        member, unit = "0", code.let(kind, f"TP_GRID_THREAD({kind}, {threads})", "unit")
        code.line(f"if ({unit} >= {index(count)}) return;")
    else:
        member = code.let("int", teams.member, "member")
        unit = code.let(kind, f"({kind})BLOCK * {groups} + {teams.number}", "unit")
        # A thread without a unit must still reach its team's barriers.
        code.line(f"bool active = {unit} < {index(count)};")
        code.line(f"if (!active) {unit} = {index(count - 1)};")
    scope = scope.bind_flat(units, unit, vector, lanes)

    blocks = dims.ceildiv(count, groups)
    divisions: Dim = 1
    for reduction in shared if team > 1 else []:
        reading = _lanes(scope, reduction.args[0], reduction.axes[-1]) if layout.along else 1
        if len(shared) == 1 and not rest and gpu.is_nvidia:
            turns = steps_of(reduction.axes, reading) // (team * DIVIDE_FROM_STEPS)
            divisions = dividing(blocks, gpu.processors * 4, turns)
        sums = scope.accumulate(reduction, Team(member, team, divisions != 1), reading)
        for total in sums:
            teams.combine(code, reduction, total)
        if divisions != 1:
            teams.combine_blocks(code, reduction, sums)
        scope.ready[reduction] = sums

    output, position = body.params[-1].position, ir.position(nest.loops)
    if team > 1:
        code.line(f"if (!active{'' if rest else f' || {member}'}) return;")
    if rest:
        for reduction in shared:
            scope.value(reduction)
        writing = _lanes(scope, nest.expr, rest[-1])
        with scope.loop(steps_of(rest, writing), Team(member, team)) as at:
            scope.bind_flat(rest, at, rest[-1], writing).store(output, position, nest.expr)
    else:
        scope.store(output, position, nest.expr)
    partial_bytes = 0 if divisions == 1 else COUNTERS * groups * lanes * 8
    return Grid(blocks, threads, divisions, teams.shared_bytes, partial_bytes, any_group=team == 1)


def _for_transposition(expr: Expr, units: list[Axis]) -> list[Axis]:
    """Neighbouring threads then read neighbours, and each still writes a whole run."""
    loads = [load for load in ir.find(expr, "load") if units[-1] in load.leaves]
    for axis in units[:-1]:
        if loads and all(dims.stride(load.offset, axis) == 1 for load in loads):
            return [*(other for other in units if other != axis), axis]
    return units
