"""Plan the arena: tensors whose lives do not overlap share a slot."""

from __future__ import annotations

from tvmpack import dims
from tvmpack.compiler.ir.expr import Buffer
from tvmpack.compiler.ir.graph import Graph
from tvmpack.dims import Dim
from tvmpack.dtypes import itemsize


def plan_memory(graph: Graph) -> tuple[dict[Buffer, int], list[Dim]]:
    """Each intermediate tensor's slot, and each slot's size in bytes."""
    born: dict[Buffer, int] = {}
    dies: dict[Buffer, int] = {}
    for time, step in enumerate(graph.steps):
        born.update({buffer: time for buffer in step.writes if buffer not in graph.outputs})
        dies.update(dict.fromkeys([*step.reads, *step.writes], time))

    slot_of: dict[Buffer, int] = {}
    sizes: list[Dim] = []
    tenants: list[list[Buffer]] = []
    # Largest first, into the first free slot: small tensors then reuse memory that is still cached.
    for buffer in sorted(born, key=lambda b: -dims.estimate(_bytes(b))):
        free = (
            slot
            for slot, others in enumerate(tenants)
            if all(dies[other] < born[buffer] or dies[buffer] < born[other] for other in others)
        )
        slot = slot_of[buffer] = next(free, len(sizes))
        if slot == len(sizes):
            sizes.append(0)
            tenants.append([])
        if all(_bytes(other) != _bytes(buffer) for other in tenants[slot]):
            sizes[slot] = dims.maximum(sizes[slot], _bytes(buffer))
        tenants[slot].append(buffer)
    return slot_of, sizes


def _bytes(buffer: Buffer) -> Dim:
    return buffer.size * itemsize(buffer.dtype)
