"""CPU schedules: one description of each, fitted to the vector width, registers and cache."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tvmpack.compiler.choices import Choices
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.bfloat import in_words, multiplies_bfloats
from tvmpack.compiler.ir.contraction import Contraction, recognise_attention
from tvmpack.compiler.ir.crossed import BALANCE
from tvmpack.compiler.ir.integer_winograd import INTEGER_PACKINGS
from tvmpack.compiler.ir.kernel import KernelBody
from tvmpack.compiler.ir.winograd import PACKINGS
from tvmpack.compiler.schedules.cpu.machine import Machine
from tvmpack.dims import Dim


def schedule(body: KernelBody, machine: Machine, choices: Choices | None = None) -> tuple[Any, Dim]:
    """The kernel's TIR, and the bytes of scratch memory that each thread needs for it."""
    # They import TVM, which this package's `Machine` must be had without.
    from tvmpack.compiler.schedules.cpu.attention import schedule_attention
    from tvmpack.compiler.schedules.cpu.crossed import schedule_balance
    from tvmpack.compiler.schedules.cpu.frame import Frame
    from tvmpack.compiler.schedules.cpu.integer_winograd import IntegerWinogradSchedule
    from tvmpack.compiler.schedules.cpu.loops import schedule_loops
    from tvmpack.compiler.schedules.cpu.matmul import MatmulSchedule
    from tvmpack.compiler.schedules.cpu.windows import schedule_windows
    from tvmpack.compiler.schedules.cpu.winograd import WinogradSchedule

    frame = Frame(body, machine, choices or Choices())
    nest = frame.nest
    converting = in_words if multiplies_bfloats(nest) else _converting
    for _ in frame.code.when(frame.code.less(0, ir.extent_of(nest.loops))):
        if attention := recognise_attention(nest.expr, nest.loops):
            scores, output = map(converting, (attention.scores, attention.output))
            schedule_attention(frame, replace(attention, scores=scores, output=output))
        elif nest.contraction and nest.contraction.packing in PACKINGS:
            WinogradSchedule(frame, nest.contraction).emit()
        elif nest.contraction and nest.contraction.packing in INTEGER_PACKINGS:
            IntegerWinogradSchedule(frame, nest.contraction).emit()
        elif nest.contraction:
            MatmulSchedule(frame, converting(nest.contraction)).emit()
        elif nest.expr.op == "reduce" and nest.expr.data == BALANCE:
            schedule_balance(frame)
        elif nest.slides_window:
            schedule_windows(frame)
        else:
            schedule_loops(frame)
    return frame.code.function(), frame.code.scratch_bytes


def _converting(product: Contraction) -> Contraction:
    """`product`, with a 16-bit right-hand side widened as it is packed."""
    return product if product.has_weights else replace(product, right=ir.widened(product.right))
