"""The passes, in order. Each rewrites a `Graph` in place."""

from __future__ import annotations

from collections.abc import Sequence

from tvmpack.compiler.dump import pass_runner
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.passes.bfloat import bfloat_stages, round_operands
from tvmpack.compiler.passes.concat import concatenate_in_place
from tvmpack.compiler.passes.cross import cross_products
from tvmpack.compiler.passes.fold import fold_scales_into_weights
from tvmpack.compiler.passes.fuse import fuse_attention, fuse_producers, inline_moves
from tvmpack.compiler.passes.integers import has_bytes, multiply_integers
from tvmpack.compiler.passes.layout import choose_layouts
from tvmpack.compiler.passes.pack import pack_weights
from tvmpack.compiler.passes.pairs import pair_integers
from tvmpack.compiler.passes.quads import pack_quads
from tvmpack.compiler.passes.requantise import fuse_into_quantisers, shorten_quantisers
from tvmpack.compiler.passes.separable import fuse_separable
from tvmpack.compiler.passes.views import flatten_and_drop_copies
from tvmpack.compiler.passes.widen import widen_operands
from tvmpack.compiler.schedules.cpu.machine import Machine


def optimise(
    graph: Graph, opt_level: int, machines: Sequence[Machine] = (), precision: str = "exact"
) -> None:
    """For a CPU. Widening, attention and packing suit only its schedules; the rest, any device."""
    across_operators, run = opt_level >= 1, pass_runner(graph)
    graph.remove_dead_steps()
    quantised = across_operators and bool(machines) and has_bytes(graph)
    if quantised:
        run(multiply_integers, signed=any(m.multiplies_by_lane for m in machines))
    if across_operators:
        run(choose_layouts)
    run(inline_moves, across_operators)
    if quantised:
        run(fuse_into_quantisers)
    run(fuse_producers, across_operators)
    if opt_level >= 2:
        run(fuse_attention)
    run(flatten_and_drop_copies)
    run(fold_scales_into_weights, widen=True)
    if quantised:
        run(shorten_quantisers)
        run(pack_quads, machines, use_winograd=opt_level >= 3)
    if narrow := bfloat_stages(graph, machines, may_round=precision == "bf16"):
        run(round_operands, machines, narrow)
    run(widen_operands, machines, narrow)
    if machines and all(machine.pair_lanes for machine in machines):
        run(pair_integers)
    if machines and opt_level >= 3:
        run(cross_products, machines)
    run(pack_weights, use_winograd=opt_level >= 3)
    # These come last, since the others expect a stage to hold one product and to fill its output.
    if machines and opt_level >= 2:
        run(fuse_separable, min(machine.l2_bytes for machine in machines))
        run(concatenate_in_place)
