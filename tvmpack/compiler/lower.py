"""Merge optimised graphs into one `Program`, with each distinct kernel and weight once."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvmpack import dims
from tvmpack.compiler import parent
from tvmpack.compiler.costs import cost_of
from tvmpack.compiler.flow import Timeline
from tvmpack.compiler.indices import index_ranges
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.algorithms import Routine
from tvmpack.compiler.ir.bfloat import BFLOAT, multiplies_bfloats
from tvmpack.compiler.ir.contraction import any_product
from tvmpack.compiler.ir.expr import Buffer
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.kernel import KernelBody, anonymise
from tvmpack.compiler.ir.nest import Nest
from tvmpack.compiler.ir.procedure import Procedure, ProcedureCall
from tvmpack.compiler.ir.steps import Foreign, Stage, Step
from tvmpack.compiler.ir.text import kernel_text
from tvmpack.compiler.layers import find_layers
from tvmpack.compiler.offload.code import RegionCall
from tvmpack.compiler.passes.memory import plan_memory
from tvmpack.dims import Dim, Measured, Symbol
from tvmpack.errors import CompileError
from tvmpack.job import EntrySpec, Job
from tvmpack.program import (
    Call,
    CpuLevel,
    Entry,
    Kernel,
    Placement,
    Program,
    SymbolSource,
    Tensor,
    VendorCall,
    Weight,
)

# A step of a loop that waits for memory takes about as long as this many multiply-adds of a tile.
MEMORY_STEP_COST = 4


class GpuBody(NamedTuple):
    kernel: KernelBody | Procedure
    callers: frozenset[int]  # the positions of the tensors that may start anywhere
    exact: bool


class Lowered(NamedTuple):
    """One entry that has no foreign kernel, as a builder of its own has it."""

    entry: Entry
    kernels: tuple[Kernel, ...]
    bodies: tuple[Any, ...]
    weights: tuple[Weight, ...]
    regions: tuple[Kernel, ...]
    region_calls: dict[int, Call]


class ProgramBuilder:
    def __init__(self, job: Job, levels: Sequence[CpuLevel]) -> None:
        self._job, self._levels = job, levels
        self._entries: list[Entry] = []
        self._kernels: list[Kernel] = []
        self._kernel_numbers: dict[Hashable, int] = {}
        self._weights: dict[Hashable, tuple[int, Weight]] = {}
        # For each kernel, its `KernelBody` or `GpuBody`, or the TIR of a foreign one.
        self.bodies: list[Any] = []
        # Regions and routines need no scheduling, so they join the program after it.
        self._region_calls: dict[str, dict[int, Call]] = {}
        self._regions: dict[Hashable, tuple[int, Kernel]] = {}

    def program(self) -> Program:
        weights = tuple(weight for _, weight in self._weights.values())
        levels = tuple(self._levels)
        return Program(self._job.name, tuple(self._entries), tuple(self._kernels), weights, levels)

    def with_regions(self, program: Program) -> Program:
        """`program` is the result of `program()`, scheduled."""
        entries = []
        for entry in program.entries:
            calls = list(entry.calls)
            for position, call in self._region_calls[entry.name].items():
                calls.insert(position, replace(call, kernel=len(program.kernels) + call.kernel))
            entries.append(replace(entry, calls=tuple(calls)))
        kernels = (*program.kernels, *(kernel for _, kernel in self._regions.values()))
        return replace(program, entries=tuple(entries), kernels=kernels)

    def lowered(self) -> Lowered:
        program, regions = self.program(), tuple(kernel for _, kernel in self._regions.values())
        [entry] = program.entries
        calls = self._region_calls[entry.name]
        return Lowered(entry, program.kernels, tuple(self.bodies), program.weights, regions, calls)

    def add_lowered(self, lowered: Lowered) -> None:
        """To the same effect as `add_entry`. All that differs are numbers, and names with them."""
        kernels, regions, weights = [], [], []
        for own, (kernel, body) in enumerate(zip(lowered.kernels, lowered.bodies, strict=True)):
            number = self._kernel_numbers.setdefault(body, len(self._kernels))
            if number == len(self._kernels):
                self._kernels.append(_renumbered(kernel, own, number))
                self.bodies.append(body)
            kernels.append((number, self._kernels[number]))
        for own, kernel in enumerate(lowered.regions):
            fresh = len(self._regions), _renumbered(kernel, own, len(self._regions))
            regions.append(self._regions.setdefault(replace(kernel, name=""), fresh))
        for weight in lowered.weights:
            name = f"__w{len(self._weights)}.{weight.name.partition('.')[2]}"
            new = len(self._weights), replace(weight, name=name)
            weights.append(self._weights.setdefault((weight.data.dtype, weight.digest), new))

        def moved(value: Any, callees: Sequence[tuple[int, Kernel]]) -> Any:
            if isinstance(value, Tensor):
                if value.home != "weight":
                    return value
                number, weight = weights[value.index]
                return replace(value, index=number, name=weight.name)
            if type(value) is tuple:
                return tuple(moved(item, callees) for item in value)
            if not is_dataclass(value) or isinstance(value, type):
                return value
            parts = {f.name: moved(getattr(value, f.name), callees) for f in fields(value)}
            if isinstance(value, Call):
                number, kernel = callees[value.kernel]
                parts |= {"kernel": number, "name": f"{value.name.partition('_')[0]}_{kernel.name}"}
            return replace(value, **parts)

        self._entries.append(moved(lowered.entry, kernels))
        calls = lowered.region_calls.items()
        self._region_calls[lowered.entry.name] = {at: moved(call, regions) for at, call in calls}

    def add_entry(self, spec: EntrySpec, graph: Graph, placement: Placement | None = None) -> None:
        timeline = Timeline(graph)
        in_place = not self._job.gpu and self._job.opt_level >= 2
        slot_of, slots = plan_memory(graph, timeline, in_place)
        tensors = {
            buffer: Tensor(
                buffer.name, buffer.dtype, buffer.in_memory_order(buffer.shape), "arena", slot
            )
            for buffer, slot in slot_of.items()
        }
        for i, buffer in enumerate(graph.inputs):
            tensors[buffer] = Tensor(buffer.name, buffer.dtype, buffer.shape, "input", i)
        for i, buffer in enumerate(graph.outputs):
            tensors[buffer] = Tensor(buffer.name, buffer.dtype, buffer.shape, "output", i)

        read = (timeline.storage(buffer)[0] for step in timeline.calls for buffer in step.reads)
        constants = list(dict.fromkeys(buffer for buffer in read if buffer.data is not None))
        contents = dict(zip(constants, parent.on_threads(_content, constants), strict=True))

        def place(buffer: Buffer) -> Tensor:
            storage, offset = timeline.storage(buffer)
            if storage not in tensors:
                tensors[storage] = self._weight(
                    storage, *(contents.get(storage) or _content(storage))
                )
            if storage is not buffer and storage.data is None:
                return replace(tensors[storage], shape=buffer.shape, offset=offset)
            return tensors[storage]

        calls, self._region_calls[spec.name] = [], {}
        for position, step in enumerate(timeline.calls):
            if isinstance(step, Foreign) and isinstance(step.function, RegionCall):
                self._region_calls[spec.name][position] = self._region_call(step, position, place)
            elif isinstance(step, Foreign) and isinstance(step.function, Routine):
                self._region_calls[spec.name][position] = self._routine_call(step, position, place)
            else:
                calls.append(self._call(spec, step, position, place))
        sources = _symbol_sources(spec, graph)
        self._entries.append(
            Entry(
                name=spec.name,
                function=spec.function,
                inputs=tuple(map(place, graph.inputs)),
                outputs=tuple(map(place, graph.outputs)),
                symbols=tuple(sources),
                symbol_sources=tuple(sources.values()),
                requirements=tuple(timeline.first_requirements),
                slots=tuple(slots),
                calls=tuple(calls),
                placement=placement,
                layers=find_layers(graph, place, timeline.spans),
                model_digest=graph.model.digest,
                index_ranges=index_ranges(graph),
                flow=timeline.flow(place),
                measured=tuple(timeline.sizes),
            )
        )

    def _region_call(self, step: Foreign, position: int, place: Callable[[Buffer], Tensor]) -> Call:
        region, sizes, host_workspace, _ = step.function
        buffers = [*step.reads, *step.writes]
        number, dtypes = len(self._regions), tuple(buffer.dtype for buffer in buffers)
        name = f"{region.offload}_{_label(step)}_region{number}"
        fresh = Kernel(name, dtypes, len(step.writes), len(sizes), region=region)
        number, kernel = self._regions.setdefault(replace(fresh, name=""), (number, fresh))
        return Call(
            kernel=number,
            name=f"{position}_{kernel.name}",
            nodes=tuple(dict.fromkeys(origin.name for origin in step.origins)),
            tensors=tuple(map(place, buffers)),
            sizes=sizes,
            scratch=0,
            work=0,
            host_workspace=host_workspace,
        )

    def _routine_call(
        self, step: Foreign, position: int, place: Callable[[Buffer], Tensor]
    ) -> Call:
        routine, buffers = step.function, [*step.reads, *step.writes]
        number, dtypes = len(self._regions), tuple(buffer.dtype for buffer in buffers)
        name = f"{_label(step)}_{routine.name}{number}"
        fresh = Kernel(name, dtypes, len(step.writes), len(routine.sizes), routine=routine.name)
        number, kernel = self._regions.setdefault(replace(fresh, name=""), (number, fresh))
        return Call(
            kernel=number,
            name=f"{position}_{kernel.name}",
            nodes=tuple(origin.name for origin in step.origins),
            tensors=tuple(map(place, buffers)),
            sizes=routine.sizes,
            scratch=routine.scratch,
            work=routine.work,
        )

    def _call(
        self, spec: EntrySpec, step: Step, position: int, place: Callable[[Buffer], Tensor]
    ) -> Call:
        symbols: list[Symbol] = []
        work: Dim = 0
        body: Any
        vendor, exact = None, spec.precision == "exact"
        if isinstance(step, Stage):
            body, reads, symbols = anonymise(step.nest)
            if self._job.gpu:
                tensors = enumerate(map(place, (*reads, step.out)))
                callers = frozenset(
                    i for i, t in tensors if t.home in ("input", "output") or t.offset != 0
                )
                body = GpuBody(body, callers, exact)
            key, work = body, _work(step.nest)
        elif isinstance(step, ProcedureCall):
            reads, symbols, work = (
                step.reads,
                list(step.sizes),
                dims.total(x.size for x in step.writes),
            )
            key = body = GpuBody(step.function, frozenset(), exact)
        elif isinstance(step.function, VendorCall):
            vendor, reads = replace(step.function, exact=exact), step.reads
            key = body = (vendor, *(buffer.dtype for buffer in (*reads, *step.writes)))
        else:
            import tvm_ffi

            key, body, reads = tvm_ffi.StructuralKey(step.function), step.function, step.reads
        buffers = [*reads, *step.writes]
        number = self._kernel_numbers.setdefault(key, len(self._kernels))
        if number == len(self._kernels):
            name, dtypes = f"{_label(step)}_{number}", tuple(buffer.dtype for buffer in buffers)
            name = f"{vendor.library}_{name}" if vendor else name
            foreign = type(step) is Foreign and not vendor
            text = kernel_text(step, reads) if isinstance(step, Stage) else ""
            text = step.function.definition if isinstance(step, ProcedureCall) else text
            text = body.script() if foreign else text
            counts = len(step.writes), len(symbols)
            self._kernels.append(Kernel(name, dtypes, *counts, foreign, definition=text))
            self.bodies.append(body)
        return Call(
            kernel=number,
            name=f"{position}_{self._kernels[number].name}",
            nodes=tuple(dict.fromkeys(origin.name for origin in step.origins)),
            tensors=tuple(map(place, buffers)),
            sizes=tuple(symbol.dim for symbol in symbols),
            scratch=0,  # known once the kernel is scheduled
            work=work,
            vendor=vendor,
            cost=cost_of(step),
            rounds_to="" if exact else self._rounding(step, bool(vendor)),
        )

    def _rounding(self, step: Step, is_vendors: bool) -> str:
        if not isinstance(step, Stage):
            return "tf32" if is_vendors and step.reads[0].dtype == "float32" else ""
        if not self._job.gpu:
            return BFLOAT if multiplies_bfloats(step.nest) else ""
        product = any_product(step.nest.expr, step.nest.loops)
        return "tf32" if product and "float32" in (product.left.dtype, product.right.dtype) else ""

    def _weight(self, buffer: Buffer, data: NDArray[Any], digest: str) -> Tensor:
        number = len(self._weights)
        label = re.sub(r"[^\w.]+", "_", buffer.name, flags=re.ASCII)[-60:]
        fresh = Weight(f"__w{number}.{label}", data, digest)
        number, weight = self._weights.setdefault((data.dtype, digest), (number, fresh))
        return Tensor(weight.name, data.dtype.name, data.shape, "weight", number)


def _renumbered(kernel: Kernel, old: int, new: int) -> Kernel:
    return replace(kernel, name=f"{kernel.name.removesuffix(str(old))}{new}")


def _content(buffer: Buffer) -> tuple[NDArray[Any], str]:
    """A constant as it is stored, and its digest."""
    assert buffer.data is not None
    # The params format changed its code for bool, so neither spelling loads everywhere.
    data = np.asarray(buffer.data, "uint8" if buffer.dtype == "bool" else buffer.dtype, order="C")
    return data, hashlib.sha256(data.reshape(-1).view("uint8").data).hexdigest()


def _label(step: Step) -> str:
    words = dict.fromkeys(re.sub(r"[^a-z0-9]", "", origin.op.lower()) for origin in step.origins)
    return "_".join(list(filter(None, words))[:5]) or "copy"


def _work(nest: Nest) -> Dim:
    steps = dims.total(runs for _, runs, _ in nest.reads())
    return steps // 2 if nest.contraction else (steps + ir.extent_of(nest.loops)) * MEMORY_STEP_COST


def _symbol_sources(spec: EntrySpec, graph: Graph) -> dict[Symbol, SymbolSource]:
    sources: dict[Symbol, SymbolSource] = {}
    for position, buffer in enumerate(graph.inputs):
        for axis, size in enumerate(buffer.shape):
            for symbol in dims.leaves(size):
                scale = dims.stride(size, symbol)
                shift = size - symbol.dim * scale if isinstance(scale, int) else None
                if isinstance(symbol, Symbol) and isinstance(scale, int) and isinstance(shift, int):
                    sources.setdefault(symbol, SymbolSource(position, axis, scale, shift))
    sizes = [size for b in graph.inputs + graph.outputs for size in b.shape]
    sizes += [size for step in graph.steps for b in step.writes for size in b.shape]
    used = {leaf for size in sizes for leaf in dims.leaves(size)}
    used.update(leaf for stage in graph.stages for leaf in stage.expr.leaves)
    used = {leaf for leaf in used if not isinstance(leaf, Measured)}
    if unknown := sorted(s.name for s in used if isinstance(s, Symbol) and s not in sources):
        raise CompileError(
            f'no input of "{spec.name}" has an axis that gives the dimension "{unknown[0]}"',
            where=spec.where,
            remedy=f"Fix it in the recipe, as in dims: {{{unknown[0]}: 16}}.",
        )
    return sources
