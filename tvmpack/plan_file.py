"""Read a bundle's plan. For one from before there were plans, its graph JSON gives the most."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sized
from contextlib import suppress
from typing import Any, Literal

from pydantic import BaseModel

from tvmpack import integrity
from tvmpack.bundle import MANIFEST, Bundle
from tvmpack.dtypes import itemsize
from tvmpack.emit.plan import FORMAT_VERSION
from tvmpack.errors import COPY_AGAIN, BundleError


class Tensor(BaseModel):
    name: str
    dtype: str
    shape: list[int | str]
    bytes: str
    home: Literal["input", "output", "weight", "arena"]
    slot: int | None


class Cost(BaseModel):
    """The counts are rules of `shape_rules`."""

    operations: Any
    arithmetic: str
    weight_bytes: Any
    other_bytes: Any


class Call(BaseModel):
    kernel: str
    nodes: list[str]
    reads: list[int]
    writes: list[int]
    scratch: str = "0"
    within: list[str] = []
    cost: Cost | None = None


class Entry(BaseModel):
    tensors: list[Tensor]
    calls: list[Call]
    outputs: list[list[int]]  # for each, the tensors that it may be
    slots: list[str]
    loops: list[tuple[int, int]] = []  # each one's first and last call


class Source(BaseModel):
    title: str
    text: str


class Kernel(BaseModel):
    vendor: str | None
    sources: list[int] = []


class Plan(BaseModel):
    entries: dict[str, Entry]
    kernels: dict[str, Kernel]
    sources: list[Source] = []


def read_plan(bundle: Bundle) -> Plan:
    name = bundle.manifest.get("plan")
    try:
        if name is None:
            return _checked(_from_graphs(bundle), bundle)
        content = _read(bundle, name)
        if (version := content["format_version"]) > FORMAT_VERSION:
            message = f"{bundle.path / name} has format version {version}"
            remedy = "Upgrade tvmpack, or build the bundle again with this one."
            raise BundleError(
                f"{message}; this tvmpack reads up to {FORMAT_VERSION}", remedy=remedy
            )
        return _checked(Plan.model_validate(content), bundle)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        raise BundleError(f"{bundle.path / MANIFEST} is damaged", remedy=COPY_AGAIN) from None


def call_nodes(bundle: Bundle, entry: str) -> list[list[str]]:
    """The model's nodes that each call computes; none if the bundle has lost its plan."""
    count = len(bundle.manifest["entries"][entry]["calls"])
    with suppress(BundleError, KeyError):
        if len(calls := read_plan(bundle).entries[entry].calls) == count:
            return [list(call.nodes) for call in calls]
    return [[] for _ in range(count)]


def _checked(plan: Plan, bundle: Bundle) -> Plan:
    """Raises unless each number and name stands for something that is there."""

    def check(numbers: Iterable[int], items: Sized) -> None:
        if not all(0 <= number < len(items) for number in numbers):
            raise ValueError

    check((number for kernel in plan.kernels.values() for number in kernel.sources), plan.sources)
    for name, entry in plan.entries.items():
        uses = [*entry.outputs, *(call.reads + call.writes for call in entry.calls)]
        check((number for numbers in uses for number in numbers), entry.tensors)
        check((tensor.slot for tensor in entry.tensors if tensor.slot is not None), entry.slots)
        outputs = bundle.manifest["entries"][name]["outputs"]
        has_kernels = all(call.kernel in plan.kernels for call in entry.calls)
        if not has_kernels or not outputs or len(outputs) != len(entry.outputs):
            raise ValueError
    return plan


def _read(bundle: Bundle, name: str) -> Any:
    if problem := integrity.problem(bundle.path / name, integrity.recorded(bundle)[name]):
        raise BundleError(f"{bundle.path / name} {problem}", remedy=COPY_AGAIN)
    return json.loads((bundle.path / name).read_bytes())


def _from_graphs(bundle: Bundle) -> Plan:
    plan = Plan(entries={}, kernels={})
    for name, entry in bundle.manifest["entries"].items():
        plan.entries[name] = _from_graph(_read(bundle, entry["graph"]), len(entry["inputs"]))
        vendors = sorted(entry.get("vendor_calls", ()), key=len, reverse=True)
        for call in plan.entries[name].calls:
            # A vendor's kernels have always begun with its name.
            vendor = next((v for v in vendors if call.kernel.startswith(f"{v}_")), None)
            plan.kernels[call.kernel] = Kernel(vendor=vendor)
    return plan


def _from_graph(graph: dict[str, Any], inputs: int) -> Entry:
    rows, metadata = graph["node_row_ptr"], graph["metadata"]
    dtypes, storage = graph["attrs"]["dltype"][1], graph["attrs"]["storage_id"][1]
    heads = [rows[node] + output for node, output, _ in graph["heads"]]
    slots: dict[int, list[str]] = {}
    entry = Entry(tensors=[], calls=[], outputs=[[head] for head in heads], slots=[])
    for position, node in enumerate(graph["nodes"]):
        writes = list(range(len(dtypes))[rows[position] : rows[position + 1]])
        for number in writes:
            shape, dtype = metadata["shapes"][number], dtypes[number]
            size = " * ".join(f"({factor})" for factor in (itemsize(dtype), *shape))
            home: Any = "input" if position < inputs else "weight"
            if node["op"] != "null":
                home = "output" if storage[number] in {storage[h] for h in heads} else "arena"
            slot = None
            if home == "arena":
                slots.setdefault(storage[number], []).append(size)
                slot = list(slots).index(storage[number])
            entry.tensors.append(
                Tensor(
                    name=node["name"], dtype=dtype, shape=shape, bytes=size, home=home, slot=slot
                )
            )
        if node["op"] != "null":
            call = Call(
                kernel=re.sub(r"^\d+_", "", node["name"]),
                nodes=metadata["source_nodes"][position],
                reads=[rows[source] + output for source, output, _ in node["inputs"]],
                writes=writes,
            )
            entry.calls.append(call)
    entry.slots = [f"max(0, {', '.join(dict.fromkeys(sizes))})" for sizes in slots.values()]
    return entry
