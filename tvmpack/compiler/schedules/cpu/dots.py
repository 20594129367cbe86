"""Which dot-product instruction multiplies a product's packed weights."""

from __future__ import annotations

from tvmpack.compiler.ir import bfloat, integer_winograd
from tvmpack.compiler.ir.contraction import PAIRS, Contraction
from tvmpack.compiler.ir.crossed import CROSSED
from tvmpack.compiler.ir.quads import QUAD_PACKINGS, Quads
from tvmpack.compiler.schedules.cpu import neon_quads, x86
from tvmpack.compiler.schedules.cpu.bfloat import dot_for_bfloats
from tvmpack.compiler.schedules.cpu.crossed import Crossed
from tvmpack.compiler.schedules.cpu.dot import Dot
from tvmpack.compiler.schedules.cpu.machine import Machine
from tvmpack.compiler.schedules.cpu.quads import PlainQuads, QuadDot


def dot_for(machine: Machine, product: Contraction) -> Dot | None:
    """None where each lane holds one point of the depth."""
    if product.packing in (PAIRS, *integer_winograd.INTEGER_PACKINGS):
        return x86.Pairs(machine)
    if quads := QUAD_PACKINGS.get(product.packing):
        return _for_quads(machine, quads)(machine, product, quads)
    if product.packing in bfloat.POINTS:
        return dot_for_bfloats(machine, product.packing)
    if product.packing == CROSSED:
        return Crossed(machine, product.depth[0].extent)
    return None


def _for_quads(machine: Machine, quads: Quads) -> type[QuadDot]:
    if machine.multiplies_by_lane:
        return neon_quads.SignedDot if machine.quad_lanes else neon_quads.LongProducts
    if machine.quad_lanes:
        return x86.Vnni
    if machine.byte_lanes and quads.run:
        return x86.Halves
    return x86.WidenedQuads if machine.pair_lanes else PlainQuads
