"""Find the inputs that a graph uses as indices, so that valid ones can be made up."""

from __future__ import annotations

import functools

from tvmpack import dims
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.graph import Graph
from tvmpack.dims import Dim
from tvmpack.dtypes import is_float


def index_ranges(graph: Graph) -> tuple[tuple[str, Dim], ...]:
    """Each such input's name, and the length of the shortest axis that it indexes."""
    copies: dict[Buffer, set[str]] = {b: {b.name} for b in graph.inputs if not is_float(b.dtype)}
    ranges: dict[str, Dim] = {}

    @functools.cache
    def sources(expr: Expr) -> set[str]:
        """The inputs whose values `expr` passes on unchanged."""
        if is_float(expr.dtype) or expr.dtype == "bool":
            return set()
        if expr.op == "load":
            return copies.get(graph.model.storage(expr.data), set())
        passed = {"cast": expr.args, "select": expr.args[1:], "guard": expr.args[1:]}
        passed["store"] = expr.args
        return set().union(*map(sources, passed.get(expr.op, ())))

    stages = [stage for part in (graph, *graph.bodies) for stage in part.stages]
    for stage in stages if copies else ():
        copies[stage.out] = sources(stage.expr)
        indices = [index for part in ir.walk(stage.expr) for index in part.indices]
        for atom in (a for index in indices for a in dims.atoms(index) if isinstance(a, ir.Lookup)):
            for name in sources(atom.expr):
                ranges[name] = dims.minimum(ranges.get(name, atom.extent), atom.extent)
    return tuple(sorted(ranges.items()))
