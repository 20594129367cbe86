"""Measure an entry's latency, its memory, and the time of each of its kernels."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from tvmpack.bench.limits import Limits
from tvmpack.errors import ArgumentError
from tvmpack.loader import samples
from tvmpack.loader.library import Library
from tvmpack.loader.samples import Arrays
from tvmpack.plan_file import call_nodes

# The size of an open dimension that the user does not give.
DEFAULT_SIZE = 64
# A busy machine only adds time, so an entry that is over its limit gets this many tries.
TRIES = 3


@dataclass(frozen=True)
class KernelTime:
    kernel: str
    calls: int
    total_ms: float
    nodes: list[str]  # the model's, of all its calls
    # `roofline` adds these, where the compiler knows what the kernel does.
    operations: float | None = None
    bytes: float | None = None
    bound: str | None = None  # "compute" or "bandwidth"
    share_of_limit: float | None = None


@dataclass(frozen=True)
class Measurement:
    entry: str
    inputs: dict[str, list[int]]
    threads: int
    runs: int
    median_ms: float
    min_ms: float
    p90_ms: float
    library_bytes: int  # with those of vendors
    params_bytes: int
    arena_bytes: int
    kernels: list[KernelTime] | None  # the slowest first
    call_ms: list[float | None] | None  # None for a call that never ran
    runner: list[str]
    emulated: bool
    call_runs: list[float] | None = None  # how often each call ran in one run
    limits: Limits | None = None


def cases(
    library: Library, name: str | None, given: Arrays | None, sizes: Mapping[str, int]
) -> dict[str, Arrays]:
    """The entries under `name`, or all, each with its inputs. Given ones choose those they fit."""
    entries = [s.name for s in library[name].variants] if name else list(library.signatures)
    if name and given is not None:
        return {library[name].resolve(given).name: given}
    samples.check_dimensions(library, entries, sizes)
    fitting, refusals = {}, []
    for entry in entries:
        values = samples.dimension_values(library, entry, DEFAULT_SIZE) | dict(sizes)
        try:
            inputs = samples.made_up_inputs(library, entry, values) if given is None else given
            library[entry].resolve(inputs)
        except ArgumentError as error:
            if given is None:
                error.remedy = "Choose other sizes with --dim, or give --inputs."
                raise
            refusals.append(error.message)
        else:
            fitting[entry] = inputs
    if not fitting:
        raise ArgumentError("the given inputs fit no entry", detail="\n".join(refusals))
    return fitting


def measure(
    library: Library,
    name: str,
    inputs: Arrays,
    seconds: float,
    profile: bool,
    limit_ms: float = math.inf,
) -> Measurement:
    entry = library[name].resolve(inputs).name
    library.reopen()  # so that the arena's size is this entry's
    times = sorted(library[entry].time(inputs, seconds).runs)
    for _ in range(TRIES - 1):
        if statistics.median(times) * 1e3 > limit_ms:
            again = sorted(library[entry].time(inputs, seconds).runs)
            times = min(times, again, key=statistics.median)
    bundle = library.bundle
    libraries = [bundle.path / bundle.manifest["library"], *bundle.vendor_libraries]
    call_ms, call_runs = _time_calls(library, entry, inputs, seconds) if profile else (None, None)
    return Measurement(
        entry=entry,
        inputs={name: list(array.shape) for name, array in inputs.items()},
        threads=library.threads,
        runs=len(times),
        median_ms=statistics.median(times) * 1e3,
        min_ms=times[0] * 1e3,
        p90_ms=times[len(times) * 9 // 10] * 1e3,
        library_bytes=sum(path.stat().st_size for path in libraries),
        params_bytes=(bundle.path / bundle.manifest["params"]).stat().st_size,
        arena_bytes=library.arena_bytes,
        kernels=None if call_ms is None else _by_kernel(library, entry, call_ms),
        call_ms=call_ms,
        runner=list(library.runner),
        emulated=library.emulator is not None,
        call_runs=call_runs,
    )


def _calls(library: Library, entry: str) -> list[str]:
    return list(library.bundle.manifest["entries"][entry]["calls"])


def _time_calls(
    library: Library, entry: str, inputs: Arrays, seconds: float
) -> tuple[list[float | None], list[float]]:
    """Within one run. A call in a loop runs many times, and one in a branch perhaps never."""
    traced = library[entry].time(inputs, seconds, kernels=True)
    times = [traced.calls.get(call, []) for call in range(len(_calls(library, entry)))]
    runs = [len(each) / len(traced.runs) for each in times]
    pairs = zip(times, runs, strict=True)
    return [statistics.median(each) * n * 1e3 if each else None for each, n in pairs], runs


def _by_kernel(library: Library, entry: str, call_ms: list[float | None]) -> list[KernelTime]:
    nodes: dict[str, dict[str, None]] = {}
    for kernel, own in zip(_calls(library, entry), call_nodes(library.bundle, entry), strict=True):
        nodes.setdefault(kernel, {}).update(dict.fromkeys(own))
    by_kernel: dict[str, list[float]] = {}
    for kernel, ms in zip(_calls(library, entry), call_ms, strict=True):
        if ms is not None:
            by_kernel.setdefault(kernel, []).append(ms)
    kernels = [
        KernelTime(kernel, len(each), sum(each), list(nodes[kernel]))
        for kernel, each in by_kernel.items()
    ]
    return sorted(kernels, key=lambda kernel: -kernel.total_ms)
