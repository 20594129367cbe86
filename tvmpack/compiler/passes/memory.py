"""Plan the arena: tensors whose lives do not overlap share a slot."""

from __future__ import annotations

import bisect

from tvmpack import bounds, dims
from tvmpack.compiler.flow import Timeline
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.kernel import anonymise
from tvmpack.compiler.ir.steps import Stage
from tvmpack.dims import Dim
from tvmpack.dtypes import itemsize


def plan_memory(
    graph: Graph, timeline: Timeline | None = None, in_place: bool = False
) -> tuple[dict[Buffer, int], list[Dim]]:
    """Each intermediate tensor's slot, and each slot's size in bytes.

    With `in_place`, which suits only the CPU's schedules, a product may overwrite its residual.
    """
    timeline = timeline or Timeline(graph)
    written = {timeline.storage(x)[0] for step in timeline.calls for x in step.writes}
    shared = written.difference(graph.outputs, *timeline.pairs)
    born: dict[Buffer, int] = {}
    dies: dict[Buffer, int] = {}
    for time, buffers in enumerate(timeline.moments):
        for buffer in buffers:
            if buffer in shared:
                born.setdefault(buffer, time)
                dies[buffer] = time

    # A result that overwrites a tensor carries on its life.
    first_tenant: dict[Buffer, Buffer] = {}
    for stage in timeline.calls if in_place else ():
        if not isinstance(stage, Stage) or stage.out not in born:
            continue
        storages = [timeline.storage(buffer)[0] for buffer in stage.reads]
        for buffer in stage.reads:
            is_last = dies.get(buffer) == born[stage.out] and storages.count(buffer) == 1
            if is_last and _may_overwrite(stage, buffer):
                first = first_tenant[stage.out] = first_tenant.get(buffer, buffer)
                dies[first] = dies[stage.out]
                del born[stage.out]
                break

    slot_of: dict[Buffer, int] = {}
    sizes: list[Dim] = []
    lives: list[list[tuple[int, int]]] = []  # of each slot's tenants, in order
    held: set[tuple[int, Dim]] = set()
    # Largest first, into the first free slot: small tensors then reuse memory that is still cached.
    for buffer in sorted(born, key=lambda b: -dims.estimate(_bytes(b))):
        life, size = (born[buffer], dies[buffer]), _bytes(buffer)
        free = (slot for slot, others in enumerate(lives) if _fits_between(life, others))
        slot = slot_of[buffer] = next(free, len(sizes))
        if slot == len(sizes):
            sizes.append(0)
            lives.append([])
        if (slot, size) not in held:
            sizes[slot] = dims.maximum(sizes[slot], size)
        held.add((slot, size))
        bisect.insort(lives[slot], life)
    slot_of.update({buffer: slot_of[first] for buffer, first in first_tenant.items()})
    for old, new in timeline.pairs:
        slot_of[old], slot_of[new] = len(sizes), len(sizes) + 1
        sizes += [dims.maximum(_bytes(old), _bytes(new))] * 2
    return slot_of, sizes


def _may_overwrite(stage: Stage, buffer: Buffer) -> bool:
    """Whether each element of `buffer` is read only to give the element that would replace it.

    Schedules of products store each element once. That store depends on the load, so the order
    holds even though LLVM takes a kernel's pointers to be distinct.
    """
    if (buffer.dtype, buffer.size) != (stage.out.dtype, stage.out.size):
        return False
    nest = stage.nest
    loads = [load for load in ir.find(nest.expr, "load") if load.data is buffer]
    if nest.expr.op == "store" or any(x.offset != ir.position(nest.loops) for x in loads):
        return False
    if any(x in loop.below for loop in ir.loop_nodes(nest.expr) for x in loads):
        return False
    # The schedule is chosen for the anonymous nest, where only packed constants count as weights.
    return anonymise(nest)[0].nest.contraction is not None


def _fits_between(life: tuple[int, int], others: list[tuple[int, int]]) -> bool:
    place = bisect.bisect(others, life)
    neighbours = others[max(place - 1, 0) : place + 1]
    return all(end < life[0] or life[1] < start for start, end in neighbours)


def _bytes(buffer: Buffer) -> Dim:
    return bounds.largest_size(buffer.shape) * itemsize(buffer.dtype)
