"""Let consecutive short calls share one launch on NVIDIA's OpenCL.

A launch costs the host about 10 µs there, which is more than such a kernel takes, and OpenCL has
no graphs. `schedules/gpu/device/chain.h` says how the stages wait for each other.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tvmpack import dims
from tvmpack.compiler.ir.procedure import Procedure
from tvmpack.compiler.schedules import gpu
from tvmpack.compiler.schedules.gpu.heading import chain_text
from tvmpack.compiler.schedules.gpu.plan import excess
from tvmpack.dims import Dim, Symbol
from tvmpack.program import Call, Chain, DeviceFunction, Entry, Launch

# A longer kernel hides its own launch, and would lose by sharing its registers with others.
MOST_WORK, MOST_BLOCKS = 40_000_000, 528
# The longest is TP_MOST_STAGES.
LENGTHS = range(8, 15)


class _Stage(NamedTuple):
    position: int
    call: Call
    launch: Launch
    variant: gpu.Variant

    @property
    def zeros(self) -> tuple[Dim, ...]:
        blocks = self.launch.blocks * self.launch.divisions
        return *self.launch.zeros, excess(self.call.work, MOST_WORK), excess(blocks, MOST_BLOCKS)

    def must_follow(self, earlier: _Stage) -> bool:
        """Whether one writes memory that the other uses. The scratch memory is common too."""
        own, other = ([(t.home, t.index) for t in s.call.tensors] for s in (self, earlier))
        both_divide = self.launch.divisions != 1 and earlier.launch.divisions != 1
        return both_divide or own[-1] in other or other[-1] in own


def with_chains(
    entries: Sequence[Entry],
    variants: Sequence[Sequence[gpu.Variant]],
    functions: list[DeviceFunction],
) -> tuple[Entry, ...]:
    """The chains' functions are added to `functions`, each once."""
    numbers: dict[Hashable, int] = {}
    return tuple(
        replace(
            entry, chains=tuple(_chain(p, functions, numbers) for p in _pieces(entry, variants))
        )
        for entry in entries
    )


def _pieces(entry: Entry, variants: Sequence[Sequence[gpu.Variant]]) -> list[Sequence[_Stage]]:
    if entry.placement or entry.flow:
        return []
    stages = [_stage(position, call, variants) for position, call in enumerate(entry.calls)]
    groups = itertools.groupby(stages, lambda stage: stage and stage.variant.grid.threads)
    runs = [[stage for stage in group if stage] for _, group in groups]
    # The driver compiles each distinct chain, so a length that the layers repeat with is best.
    return min((list(_cut(runs, length)) for length in reversed(LENGTHS)), key=_distinct_stages)


def _stage(position: int, call: Call, variants: Sequence[Sequence[gpu.Variant]]) -> _Stage | None:
    """With symbolic sizes, the variant for the smallest, since those are when launches count."""
    for launch, variant in zip(call.launches, variants[call.kernel], strict=True):
        stage = _Stage(position, call, launch, variant)
        if not any(map(_at_smallest, launch.zeros)):
            fits = variant.gpu.is_nvidia and not any(map(_at_smallest, stage.zeros))
            # How long a procedure takes is not known, and it may write several tensors.
            fits = fits and not isinstance(variant.body, Procedure)
            # A fault is reported by the name of its launch.
            return stage if fits and not variant.code.reports_faults else None
    return None


def _at_smallest(d: Dim) -> int:
    symbols = (leaf for leaf in dims.leaves(d) if isinstance(leaf, Symbol))
    return dims.evaluate(d, {symbol.name: max(symbol.interval[0], 1) for symbol in symbols})


def _cut(runs: Sequence[Sequence[_Stage]], length: int) -> Iterator[Sequence[_Stage]]:
    for run in runs:
        step = length if len(run) > LENGTHS[-1] else LENGTHS[-1]
        yield from (run[start : start + step] for start in range(0, len(run) - 1, step))


def _distinct_stages(pieces: Sequence[Sequence[_Stage]]) -> int:
    return sum(map(len, {tuple(stage.variant.name for stage in piece) for piece in pieces}))


def _chain(
    stages: Sequence[_Stage], functions: list[DeviceFunction], numbers: dict[Hashable, int]
) -> Chain:
    # Each buffer among its arguments makes a launch dearer.
    tensors = list(dict.fromkeys(tensor for stage in stages for tensor in stage.call.tensors))
    places = [[tensors.index(tensor) for tensor in stage.call.tensors] for stage in stages]
    variants = [stage.variant for stage in stages]
    threads = variants[0].grid.threads
    shared = max(4, *(variant.grid.shared_bytes for variant in variants))

    likeness = tuple((v.name, tuple(own)) for v, own in zip(variants, places, strict=True))
    if (number := numbers.setdefault(likeness, len(functions))) == len(functions):
        name = f"chain{number}"
        parts = [(v.body, v.code, own) for v, own in zip(variants, places, strict=True)]
        source = gpu.device_source("chain.h") + "\n" + chain_text(name, parts, threads, shared)
        functions.append(DeviceFunction(name, number, threads, shared, source, needs_nvidia=True))
    blocks = dims.total(stage.launch.blocks * stage.launch.divisions for stage in stages)
    zeros = tuple(dict.fromkeys(zero for stage in stages for zero in stage.zeros if zero != 0))
    aligned = {own[i] for s, own in zip(stages, places, strict=True) for i in s.launch.aligned}
    launch = Launch(number, blocks, 1, zeros, tuple(sorted(aligned)), optional=True)
    sizes: list[Dim] = []
    for count, stage in enumerate(stages):
        awaits = sum(1 << i for i in range(count) if stage.must_follow(stages[i]))
        sizes += [stage.launch.blocks, stage.launch.divisions, awaits, *stage.call.sizes]
    call = replace(stages[0].call, tensors=tuple(tensors), sizes=tuple(sizes), launches=(launch,))
    return Chain(stages[0].position, len(stages), call)
