"""Which dot-product instruction multiplies a product's packed weights."""

from __future__ import annotations

from tvmpack.compiler.ir.contraction import PAIRS, Contraction
from tvmpack.compiler.schedules.cpu import x86
from tvmpack.compiler.schedules.cpu.dot import Dot
from tvmpack.compiler.schedules.cpu.machine import Machine


def dot_for(machine: Machine, product: Contraction) -> Dot | None:
    """None where each lane holds one point of the depth."""
    if product.packing == PAIRS:
        return x86.Pairs(machine)
    return None
