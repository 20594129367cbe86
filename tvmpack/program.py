"""What the compiler decided, as plain data. Every file of a bundle is made from it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tvmpack.dims import Dim, Measured, Shape, Symbol, leaves


@dataclass(frozen=True)
class Tensor:
    """A dense row-major tensor of an entry, and where it lives."""

    name: str
    dtype: str
    shape: Shape
    home: Literal["input", "output", "weight", "arena"]
    index: int  # into the entry's inputs, outputs or slots, or into the program's weights
    offset: Dim = 0  # in elements, for one turn's part of what a loop collects


@dataclass(frozen=True)
class Region:
    """Neighbouring operators that one offload computes, as a function of `runtime/offload.h`."""

    offload: str
    body: str
    definitions: str  # for the file's scope
    on_device: bool
    capture: bool  # whether a CUDA graph may replay its work in place of calling it
    has_memory: bool  # whether its last tensor holds its temporaries and its workspace


@dataclass(frozen=True)
class Placed:
    """Operators that an offload took."""

    offload: str
    rule: str
    region: int  # counted within the entry
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Declined:
    """An operator that a rule nearly matched."""

    offload: str
    rule: str
    node: str
    reason: str


@dataclass(frozen=True)
class Placement:
    placed: tuple[Placed, ...] = ()
    declined: tuple[Declined, ...] = ()
    kept: tuple[str, ...] = ()  # the operators that stay on our kernels


@dataclass(frozen=True)
class Kernel:
    """A compiled function, shared by all the calls that need the same computation.

    Ours are `f(pointers..., sizes..., scratch, status, part, parts)`, and do their share of the
    work. A foreign one is TIR as its author scheduled it, called with TVM's packed convention.
    """

    name: str
    dtypes: tuple[str, ...]  # of its tensors: inputs, then outputs
    outputs: int
    sizes: int
    foreign: bool = False
    region: Region | None = None  # with it, the function is C that calls a vendor's library
    definition: str = field(default="", compare=False)  # what it computes, for a person to read
    routine: str = ""  # with it, the function is the one of this name in `runtime/routines/`


@dataclass(frozen=True)
class MatrixView:
    """A batch of matrices in one of a call's tensors, for a GPU's copy engine.

    Axes are listed from the innermost, whose stride is 1. It fetches one `box` at a time.
    """

    tensor: int
    item: int  # the bytes of an element
    start: Dim
    shape: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    box: tuple[int, int]
    padded_bytes: Dim  # unless 0, it is first copied to scratch memory, with rows of whole 16 bytes


@dataclass(frozen=True)
class Launch:
    """One way to run a call on a GPU."""

    function: int
    blocks: Dim
    divisions: Dim  # the blocks that share each result
    # It may be used where all these are 0, and these of the call's tensors start on 16 bytes.
    zeros: tuple[Dim, ...]
    aligned: tuple[int, ...]
    views: tuple[MatrixView, ...] = ()
    optional: bool = False  # only some devices can run the function


@dataclass(frozen=True)
class VendorCall:
    """A product or convolution for a GPU vendor's library. The runtime names the sizes."""

    library: str
    sizes: tuple[Dim, ...]
    exact: bool = True


@dataclass(frozen=True)
class Cost:
    """The least that a call must do. A multiply-add is two operations."""

    operations: Dim
    arithmetic: str  # a product's type of float, "integer", or "elementwise" without a product
    weight_bytes: Dim
    other_bytes: Dim


@dataclass(frozen=True)
class Call:
    kernel: int
    name: str
    nodes: tuple[str, ...]  # the model's nodes that it computes
    tensors: tuple[Tensor, ...]
    sizes: tuple[Dim, ...]
    scratch: Dim  # bytes for each thread of a CPU, or for a whole GPU
    work: Dim  # about the count of arithmetic operations, which decides how many threads pay
    launches: tuple[Launch, ...] = ()  # on a GPU, the first that may be used is
    vendor: VendorCall | None = None
    host_workspace: Dim = 0  # in bytes, for a region on a GPU's host
    cost: Cost | None = None
    rounds_to: str = ""  # the type that `precision` lets it round a product's operands to


@dataclass(frozen=True)
class Layer:
    """One of the model's own tensors that a run stores, and what it takes to compute it."""

    name: str
    dtype: str
    shape: Shape
    order: tuple[int, ...] | None  # its axes in memory, from the outermost; None is row-major
    nodes: tuple[tuple[str, str], ...]  # the name and operator of each, since the earlier layers
    calls: tuple[int, ...]  # likewise
    reads: tuple[int, ...]  # those earlier layers
    after: int  # the call that completes it
    stored: Tensor | None  # None for one that an offload's region shows by itself, midway


@dataclass(frozen=True)
class Chain:
    """One launch that may take the place of `count` calls, from the one at `first`."""

    first: int
    count: int
    call: Call


@dataclass(frozen=True)
class Requirement:
    """`low <= high` must hold for the model to make sense."""

    low: Dim
    high: Dim
    message: str


@dataclass(frozen=True)
class Measure:
    """Read a size from one element of an int64 tensor. Larger values count as `MAX_DIM`."""

    size: Measured
    tensor: Tensor
    position: int


@dataclass(frozen=True)
class Assign:
    """Give sizes new values, all of which are computed first."""

    values: tuple[tuple[Measured, Dim], ...]


@dataclass(frozen=True)
class Swap:
    """Two slots of the arena trade their memory."""

    first: int
    second: int


@dataclass(frozen=True)
class Branch:
    condition: Dim
    if_true: Flow
    if_false: Flow


@dataclass(frozen=True)
class Repeat:
    """Run `body` up to `count` times, while `condition` is not 0."""

    counter: Measured
    count: Dim
    condition: Dim
    body: Flow


# A number is the position of a call.
Instruction: TypeAlias = int | Requirement | Measure | Assign | Swap | Branch | Repeat
Flow: TypeAlias = tuple[Instruction, ...]


def instructions(flow: Flow) -> Iterator[Instruction]:
    """All of them, with those in branches and loops."""
    for item in flow:
        yield item
        if isinstance(item, Branch):
            yield from instructions(item.if_true + item.if_false)
        elif isinstance(item, Repeat):
            yield from instructions(item.body)


class SymbolSource(NamedTuple):
    """Where a call finds a symbol's value: that axis of that input is `scale * value + shift`."""

    input: int
    axis: int
    scale: int
    shift: int


@dataclass(frozen=True)
class Entry:
    name: str
    function: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    symbols: tuple[Symbol, ...]
    symbol_sources: tuple[SymbolSource, ...]
    requirements: tuple[Requirement, ...]
    slots: tuple[Dim, ...]  # the arena, as the bytes of each of its reusable parts
    calls: tuple[Call, ...]
    placement: Placement | None = None  # for a target with offloads
    layers: tuple[Layer, ...] = ()
    model_digest: str = ""
    # Each input that is used as an index, and the length of what it indexes.
    index_ranges: tuple[tuple[str, Dim], ...] = ()
    # The order of the calls, each of which it names once. Empty if they simply follow each other.
    flow: Flow = ()
    measured: tuple[Measured, ...] = ()  # the sizes that the flow sets
    chains: tuple[Chain, ...] = ()  # only without a flow

    @property
    def whole_flow(self) -> Flow:
        """An entry without branches and loops makes its calls in order."""
        return self.flow or tuple(range(len(self.calls)))

    @property
    def sizes(self) -> tuple[Symbol, ...]:
        """All that its expressions may use."""
        return self.symbols + self.measured

    @property
    def finds_shapes(self) -> bool:
        """Whether an output's shape is known only once the entry has run."""
        sizes = (size for tensor in self.outputs for size in tensor.shape)
        return any(isinstance(leaf, Measured) for size in sizes for leaf in leaves(size))

    @property
    def reads_back(self) -> bool:
        """Whether the host needs a kernel's result, for which it has to wait on a GPU."""
        return any(isinstance(item, Measure) for item in instructions(self.flow))

    @property
    def looseness(self) -> int:
        """Orders variants: fewer symbolic input axes first, then fewer bounded ones."""
        open_axes = [leaves(size) for t in self.inputs for size in t.shape if leaves(size)]
        bounded = {symbol for symbol in self.symbols if symbol.is_bounded}
        return sum(1 if axis <= bounded else 1 << 16 for axis in open_axes)


@dataclass(frozen=True)
class Weight:
    name: str
    data: NDArray[Any]
    digest: str  # of the data


@dataclass(frozen=True)
class KeptWeight(Weight):
    """One whose `data` is empty, since a file has it: the cache's, or the params at `offset`."""

    shape: tuple[int, ...]
    offset: int = 0

    def filled(self, content: memoryview) -> Weight:
        data = np.frombuffer(content, self.data.dtype, math.prod(self.shape))
        return Weight(self.name, data.reshape(self.shape), self.digest)


@dataclass(frozen=True)
class CpuLevel:
    """One compilation of all the kernels, and the features that it needs."""

    cpu: str
    features: tuple[str, ...]
    multiplies_bfloat16: bool = False


@dataclass(frozen=True)
class DeviceFunction:
    name: str
    unit: int
    threads: int
    shared_bytes: int
    source: str = ""  # it follows the prelude, and the headers that it names
    headers: tuple[str, ...] = ()
    needs_nvidia: bool = False  # OpenCL C with inline PTX
    any_group: bool = False  # its threads never meet, so they may be grouped in any way


@dataclass(frozen=True)
class DeviceImage:
    """All the device functions for one architecture, in units that were compiled apart."""

    architecture: int
    is_ptx: bool
    units: tuple[bytes, ...]  # empty for one that is for another architecture


@dataclass(frozen=True)
class DeviceCode:
    functions: tuple[DeviceFunction, ...]
    images: tuple[DeviceImage, ...]  # in the order in which the library tries them
    compiler: str
    cuda_version: tuple[int, int]
    cuda_graph: bool
    # OpenCL has no images: its driver compiles each function's source when that is first needed.
    language: Literal["cuda", "opencl"] = "cuda"
    prelude: str = ""
    headers: tuple[tuple[str, str], ...] = ()  # each one's name and text


@dataclass(frozen=True)
class TuningUse:
    """What a build made of its tuning records."""

    machines: tuple[str, ...]  # as records name them
    tuned: int  # how many kernels had one
    untuned: tuple[str, ...]  # the others that have something to choose
    other_machines: dict[str, int]  # how many records are for each
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Program:
    name: str
    entries: tuple[Entry, ...]
    kernels: tuple[Kernel, ...]
    weights: tuple[Weight, ...]
    levels: tuple[CpuLevel, ...]  # the most demanding first
    device: DeviceCode | None = None
    tuning: TuningUse | None = None

    @property
    def vendor_libraries(self) -> list[str]:
        return sorted({c.vendor.library for e in self.entries for c in e.calls if c.vendor})

    @property
    def regions(self) -> dict[str, Region]:
        """By the names of their kernels."""
        return {kernel.name: kernel.region for kernel in self.kernels if kernel.region}

    @property
    def offloads(self) -> list[str]:
        return list(dict.fromkeys(region.offload for region in self.regions.values()))

    def uncaptured(self, entry: Entry) -> list[Region]:
        """The regions whose code must run at every call of the entry."""
        regions = (self.kernels[call.kernel].region for call in entry.calls)
        return [region for region in regions if region and not region.capture]

    def vendor_of(self, call: Call) -> str | None:
        """The offload or the GPU library that computes a call."""
        region = self.kernels[call.kernel].region
        return region.offload if region else call.vendor.library if call.vendor else None

    def label(self, call: Call) -> str:
        """How messages name a call."""
        names = call.nodes[:6] + ("...",) * (len(call.nodes) > 6)
        return ", ".join(names) or self.kernels[call.kernel].name

    def dispatchers(self) -> dict[str, list[Entry]]:
        """The functions that have variants, each with them."""
        functions: dict[str, list[Entry]] = {}
        for entry in self.entries:
            if entry.function != entry.name:
                functions.setdefault(entry.function, []).append(entry)
        return functions


def kernel_symbol(program: str, kernel: str, level: int) -> str:
    """The linker's name for a kernel. The prefix keeps static libraries apart."""
    return f"{program}_kernel{level}_{kernel}"
