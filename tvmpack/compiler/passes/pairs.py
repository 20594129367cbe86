"""Store both sides of an integer product as int16, of which x86 multiplies pairs in one step.

It is for those that quads do not suit: of wider integers, or with a zero point for each row.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping

import numpy as np

from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import PAIRS, Contraction
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.steps import Stage
from tvmpack.compiler.passes.words import Words, panels_of_words, sum_of_words, weights_by_word
from tvmpack.dims import Interval

_INT32 = (-(2**31), 2**31 - 1)


def pair_integers(graph: Graph) -> None:
    producers, words = {stage.out: stage for stage in graph.stages}, Words()
    for step in graph.steps:
        product = step.nest.contraction if isinstance(step, Stage) else None
        if isinstance(step, Stage) and product and _suits(product, producers):
            paired = on_pairs(words.with_dense_rows(product, step), step, words)
            step.expr = ir.replace(step.expr, {product.reduction: paired})
        words.steps.append(step)
    graph.steps = words.steps


def on_pairs(product: Contraction, user: Stage, words: Words) -> Expr:
    counted = words.counted(product, user, "int16")
    return sum_of_words(counted, panels_of_words(counted, weights_by_word(product, 2), PAIRS))


def _suits(product: Contraction, producers: Mapping[Buffer, Stage]) -> bool:
    if product.reduction.dtype != "int32" or not product.has_weights or product.left.op != "load":
        return False
    bounds = (end for side in (product.left, product.right) for end in _bounds(side, producers))
    return not product.packing and all(-(2**15) <= bound < 2**15 for bound in bounds)


def _bounds(expr: Expr, producers: Mapping[Buffer, Stage]) -> Interval:
    """Numbers that an int32 expression is sure to lie between."""
    match expr.op:
        case "const":
            return expr.data, expr.data
        case "load" if expr.data.data is not None:
            return int(expr.data.data.min(initial=0)), int(expr.data.data.max(initial=0))
        case "load" if expr.data in producers:
            return _bounds(producers[expr.data].expr, producers)
        case "cast" if expr.args[0].dtype in ("int8", "uint8", "int16"):
            limits = np.iinfo(expr.args[0].dtype)
            return limits.min, limits.max
        case "guard" | "select":
            ends = [end for branch in expr.args[1:] for end in _bounds(branch, producers)]
            return min(ends), max(ends)
        case "sub" if all(arg.op != "load" or arg.data not in producers for arg in expr.args):
            sides = [_bounds(arg, producers) for arg in expr.args]
            ends = list(itertools.starmap(operator.sub, itertools.product(*sides)))
            return min(ends), max(ends)
    return _INT32
