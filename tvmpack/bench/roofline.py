"""Set each kernel's time beside the least that its arithmetic or its bytes need on this machine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from tvmpack import shape_rules
from tvmpack.bench import limits
from tvmpack.bench.limits import Limits
from tvmpack.bench.timing import KernelTime, Measurement
from tvmpack.errors import BundleError
from tvmpack.job import Job
from tvmpack.loader.library import Library
from tvmpack.plan_file import Plan, read_plan


@dataclass(frozen=True)
class Demand:
    """Of one call of a kernel."""

    kernel: str
    operations: int
    arithmetic: str
    weight_bytes: int
    other_bytes: int


def with_shares(
    library: Library, results: Sequence[Measurement], runner: Sequence[str], job: Job | None
) -> list[Measurement]:
    """Raises a `TvmpackError` that says why, if the shares cannot be known."""
    bundle = library.bundle
    if library.emulator:
        raise BundleError(f"the bundle runs under {library.emulator}")
    plan = read_plan(bundle)
    demands = [_demands(library, plan, result) for result in results]
    known = [demand for each in demands for demand in each if demand]
    if not known:
        calls = [call for entry in plan.entries.values() for call in entry.calls]
        if any("cost" not in call.model_fields_set for call in calls):
            raise BundleError("the bundle is too old to say what its kernels do; build it again")
        raise BundleError("the compiler cannot tell how much these kernels do")
    if bundle.is_for_gpu:
        from tvmpack.bench.gpu_limits import of_gpu

        found = of_gpu(bundle, {demand.arithmetic for demand in known}, runner, job)
    else:
        sizes = [demand.other_bytes for demand in known] + list(map(_footprint, demands))
        found = limits.of_cpu(bundle, library.threads, limits.footprints(sizes), runner, job)
    return [judged(result, each, found) for result, each in zip(results, demands, strict=True)]


def _demands(library: Library, plan: Plan, result: Measurement) -> list[Demand | None]:
    shapes = [result.inputs[info.name] for info in library.signatures[result.entry].inputs]
    value = partial(shape_rules.evaluate, inputs=shapes)
    built = library.bundle.manifest.get("built_from", {}).get("entries", {}).get(result.entry, {})
    rounds = library.bundle.is_for_gpu and built.get("precision", "exact") != "exact"
    return [
        None
        if call.cost is None
        else Demand(
            call.kernel,
            value(call.cost.operations),
            "tf32" if rounds and call.cost.arithmetic == "float32" else call.cost.arithmetic,
            value(call.cost.weight_bytes),
            value(call.cost.other_bytes),
        )
        for call in plan.entries[result.entry].calls
    ]


def _footprint(demands: Sequence[Demand | None]) -> int:
    """What passes through the caches between two uses of a weight."""
    known = [demand for demand in demands if demand]
    return sum(d.weight_bytes for d in known) + max((d.other_bytes for d in known), default=0)


def judged(result: Measurement, demands: Sequence[Demand | None], found: Limits) -> Measurement:
    weight_rate = found.bandwidth(_footprint(demands))

    def least_seconds(demand: Demand) -> tuple[float, float]:
        rate = found.operations_per_second.get(demand.arithmetic)
        others = demand.other_bytes / found.bandwidth(demand.other_bytes)
        return demand.operations / rate if rate else 0, demand.weight_bytes / weight_rate + others

    def with_share(kernel: KernelTime) -> KernelTime:
        pairs = zip(demands, result.call_runs or (), strict=True)
        calls = [(d, runs) for d, runs in pairs if d and runs and d.kernel == kernel.kernel]
        if len(calls) != kernel.calls or not kernel.total_ms:
            return kernel
        compute, memory = (sum(least_seconds(d)[i] * runs for d, runs in calls) for i in (0, 1))
        return replace(
            kernel,
            operations=sum(d.operations * runs for d, runs in calls),
            bytes=sum((d.weight_bytes + d.other_bytes) * runs for d, runs in calls),
            bound="compute" if compute > memory else "bandwidth",
            share_of_limit=max(compute, memory) * 1e3 / kernel.total_ms,
        )

    return replace(result, kernels=list(map(with_share, result.kernels or ())), limits=found)
