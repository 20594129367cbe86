"""Merge neighbouring steps into groups, so that the groups can still run one after another."""

from __future__ import annotations

import heapq
from collections.abc import Hashable, Mapping, Sequence

from tvmpack.compiler.ir.steps import Step


def merged(steps: Sequence[Step], owners: Mapping[Step, Hashable]) -> list[list[Step]]:
    """A step joins one whose result it reads, if they have the same owner and no cycle results.

    Each group, and the list of them, is in an order that can run.
    """
    writer = {buffer: number for number, step in enumerate(steps) for buffer in step.writes}
    sources = [sorted({writer[b] for b in step.reads if b in writer}) for step in steps]
    # A size, and the checks on it, come before all that followed them.
    latest: list[int] = []
    for number, step in enumerate(steps):
        sources[number] = sorted({*sources[number], *latest})
        latest = [number] if step.defines else latest
    # A group goes by the number of its last step.
    group_of = list(range(len(steps)))
    members = {number: [number] for number in group_of}

    def before(group: int) -> set[int]:
        return {group_of[s] for member in members[group] for s in sources[member]} - {group}

    def has_detour(start: int, end: int) -> bool:
        pending = list(before(end) - {start})
        seen = set(pending)
        while pending and start not in seen:
            found = before(pending.pop()) - seen
            seen |= found
            pending += found
        return start in seen

    for number, step in enumerate(steps):
        # The latest first: a path through it is no detour once it has joined.
        for source in reversed(sources[number]) if step in owners else ():
            other = group_of[source]
            same_owner = owners.get(steps[source]) == owners[step]
            if same_owner and other != number and not has_detour(other, number):
                for member in members[other]:
                    group_of[member] = number
                members[number] = sorted(members[number] + members.pop(other))

    waiting = {group: before(group) for group in members}
    followers: dict[int, list[int]] = {group: [] for group in members}
    for group, earlier in waiting.items():
        for other in earlier:
            followers[other].append(group)
    ready, order = sorted(group for group in members if not waiting[group]), []
    while ready:
        order.append(group := heapq.heappop(ready))
        for follower in followers[group]:
            waiting[follower].remove(group)
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    return [[steps[member] for member in members[group]] for group in order]
