"""What follows a product's sums: bias, residual, activation, and the store."""

from __future__ import annotations

from dataclasses import replace

from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import Contraction
from tvmpack.compiler.ir.kernel import KernelBody
from tvmpack.compiler.schedules.gpu.alignment import VECTOR_BYTES, Alignment
from tvmpack.compiler.schedules.gpu.scope import Scope
from tvmpack.compiler.schedules.gpu.writer import index, type_name
from tvmpack.dtypes import itemsize


def write_epilogue(scope: Scope, body: KernelBody, product: Contraction) -> str:
    """Names a function that gives its argument the `tp::Epilogue` to use.

    The kernel itself chooses between the aligned and the general one, since they are short.
    """
    code, hoped = scope.code, Alignment(True, scope.alignment.callers)
    aligned = _epilogue(replace(scope, alignment=hoped), body, product)
    tests = [f"{index(zero)} == 0" for zero in hoped.zeros]
    tests += [f"tp::on_16(t{tensor})" for tensor in sorted(hoped.pointers)]
    general = tests and _epilogue(
        replace(scope, alignment=Alignment(False, hoped.callers)), body, product
    )
    with code.block("auto with_epilogue = [&](auto apply)", "};"):
        code.line(f"if ({' && '.join(tests)}) " * bool(tests) + f"apply({aligned});")
        if general:
            code.line(f"else apply({general});")
    return "with_epilogue"


def _epilogue(scope: Scope, body: KernelBody, product: Contraction) -> str:
    expr, column, name = body.nest.expr, product.column, scope.code.fresh("finish")
    lanes = scope.alignment.widest(min(VECTOR_BYTES // itemsize(expr.dtype), 8), column.extent)
    sums = f"tp::Pack<{type_name(product.reduction.dtype)}, {lanes}> sums"
    with scope.code.block(f"auto {name} = [&](int batch, int row, int column, {sums})", "};"):
        inner = scope.bind_flat(product.batch, "batch").bind_flat(product.rows, "row")
        inner = inner.bind_flat([column], f"column / {lanes}u", column, lanes)
        inner.ready[product.reduction] = [f"sums.lane[{i}]" for i in range(lanes)]
        inner.store(body.params[-1].position, ir.position(body.nest.loops), expr)
    return f"tp::epilogue<{lanes}>({name})"
