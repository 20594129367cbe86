"""The plan: each entry's calls and tensors, and each kernel's source, for `inspect --html`.

The graph JSON cannot say where a call runs, nor what is inside a branch or a loop.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from tvmpack import bounds, dims, shape_rules
from tvmpack.dtypes import itemsize
from tvmpack.program import Branch, Call, Cost, Entry, Flow, Program, Repeat, Swap, Tensor

FORMAT_VERSION = 1

# For each place in memory, the tensors that may be there.
Holders = dict[tuple[str, int], list[int]]


def plan_text(program: Program) -> str:
    sources: dict[tuple[str, str], int] = {}
    kernels: dict[str, dict[str, Any]] = {}
    for call in (call for entry in program.entries for call in entry.calls):
        described = kernels.setdefault(
            program.kernels[call.kernel].name, {"vendor": program.vendor_of(call), "sources": []}
        )
        numbers = (sources.setdefault(source, len(sources)) for source in _sources(program, call))
        described["sources"] = list(dict.fromkeys([*described["sources"], *numbers]))
    plan = {
        "format_version": FORMAT_VERSION,
        "entries": {entry.name: _Walk(program, entry).plan() for entry in program.entries},
        "kernels": kernels,
        "sources": [{"title": title, "text": text} for title, text in sources],
    }
    return json.dumps(plan, ensure_ascii=False, separators=(",", ":")) + "\n"


def _sources(program: Program, call: Call) -> Iterator[tuple[str, str]]:
    """Each one's title and text."""
    kernel, device = program.kernels[call.kernel], program.device
    if kernel.region:
        text = "\n".join(filter(None, [kernel.region.definitions, kernel.region.body]))
        yield "C", re.sub(r"(?m)^#line .*\n", "", text)
    if call.vendor:
        sizes = dims.render_shape(call.vendor.sizes)
        yield "call", f"// {call.vendor.library} computes this, given the sizes {sizes}.\n"
    if kernel.definition:
        yield "TIR" if kernel.foreign else "definition", kernel.definition
    if device and call.launches:
        functions = [device.functions[launch.function] for launch in call.launches]
        for function in functions:
            yield function.name, function.source
        yield "prelude", device.prelude
        used = {name for function in functions for name in function.headers}
        yield from ((name, text) for name, text in device.headers if name in used)


class _Walk:
    """Follows an entry's flow, to find which calls' results each call may read."""

    def __init__(self, program: Program, entry: Entry) -> None:
        self._program, self._entry = program, entry
        self._tensors: list[dict[str, Any]] = []
        self._calls: dict[int, dict[str, Any]] = {}
        self._loops: list[tuple[int, int]] = []
        self._weights: dict[int, int] = {}

    def plan(self) -> dict[str, Any]:
        entry = self._entry
        holders: Holders = {(t.home, t.index): [self._new(t)] for t in entry.inputs}
        holders = self._follow(entry.whole_flow, holders, [])
        return {
            "tensors": self._tensors,
            "calls": [self._calls[position] for position in range(len(entry.calls))],
            "outputs": [self._found(tensor, holders) for tensor in entry.outputs],
            "slots": [dims.render(size) for size in entry.slots],
            "loops": self._loops,
        }

    def _follow(self, flow: Flow, before: Holders, within: list[str]) -> Holders:
        holders = dict(before)
        for item in flow:
            if isinstance(item, int):
                self._calls[item] = self._call(self._entry.calls[item], holders, within)
            elif isinstance(item, Swap):
                a, b = ("arena", item.first), ("arena", item.second)
                holders[a], holders[b] = holders.get(b, []), holders.get(a, [])
            elif isinstance(item, Branch):
                if_true = self._follow(item.if_true, holders, [*within, "then"])
                holders = _either(if_true, self._follow(item.if_false, holders, [*within, "else"]))
            elif isinstance(item, Repeat):
                first = len(self._calls)
                holders = self._follow(item.body, holders, [*within, "loop"])
                self._loops.append((first, len(self._calls) - 1))
        return holders

    def _call(self, call: Call, holders: Holders, within: list[str]) -> dict[str, Any]:
        kernel = self._program.kernels[call.kernel]
        reads = [n for t in call.tensors[: -kernel.outputs] for n in self._found(t, holders)]
        written = [(t, self._new(t)) for t in call.tensors[-kernel.outputs :]]
        holders.update({(t.home, t.index): [number] for t, number in written})
        return {
            "kernel": kernel.name,
            "nodes": call.nodes,
            "reads": reads,
            "writes": [number for _, number in written],
            "scratch": dims.render(bounds.largest(call.scratch)),
            "within": within,
            "cost": call.cost and self._cost(call.cost),
        }

    def _cost(self, cost: Cost) -> dict[str, Any] | None:
        """None if it depends on sizes that the data decides."""
        counts = {key: d for key, d in vars(cost).items() if not isinstance(d, str)}
        if not all(dims.leaves(d).issubset(self._entry.symbols) for d in counts.values()):
            return None
        return vars(cost) | {key: shape_rules.rule_for(self._entry, d) for key, d in counts.items()}

    def _found(self, tensor: Tensor, holders: Holders) -> list[int]:
        if tensor.home != "weight":
            return holders.get((tensor.home, tensor.index), [])
        if tensor.index not in self._weights:
            self._weights[tensor.index] = self._new(tensor)
        return [self._weights[tensor.index]]

    def _new(self, tensor: Tensor) -> int:
        described = {
            "name": tensor.name,
            "dtype": tensor.dtype,
            "shape": dims.shape_to_json(tensor.shape),
            "bytes": dims.render(bounds.largest_size(tensor.shape) * itemsize(tensor.dtype)),
            "home": tensor.home,
            "slot": tensor.index if tensor.home == "arena" else None,
        }
        self._tensors.append(described)
        return len(self._tensors) - 1


def _either(first: Holders, second: Holders) -> Holders:
    return {key: sorted({*first.get(key, []), *second.get(key, [])}) for key in first | second}
