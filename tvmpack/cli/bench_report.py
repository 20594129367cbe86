"""The tables that the bench command prints."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tvmpack.cli import output

if TYPE_CHECKING:
    from tvmpack.bench.against import Agreement, Outcome, Race
    from tvmpack.bench.limits import Limits
    from tvmpack.bench.timing import KernelTime, Measurement
    from tvmpack.verify.junit import Case


def print_results(results: Sequence[Measurement], emulator: str | None) -> None:
    rows = [
        (
            r.entry,
            output.shapes_text(r.inputs),
            r.threads,
            *(f"{ms:.3f}" for ms in (r.median_ms, r.min_ms, r.p90_ms)),
            *map(output.size_text, (r.params_bytes, r.arena_bytes)),
        )
        for r in results
    ]
    unit = "ms (emulated)" if emulator else "ms"
    headings = [
        "entry",
        "inputs",
        ">threads",
        *(f">{figure} {unit}" for figure in ("median", "min", "p90")),
        ">params",
        ">arena",
    ]
    output.print_table(headings, rows)
    for result in results:
        if result.kernels:
            print()
            _print_profile(result, result.kernels, unit)
    if emulator:
        output.note(f"These times are under {emulator}; the real machine's will differ.")


def _print_profile(result: Measurement, kernels: Sequence[KernelTime], unit: str) -> None:
    total = sum(kernel.total_ms for kernel in kernels) or 1
    headings = [f"kernel of {result.entry}", ">calls", f">{unit}", ">share"]
    headings += [">Gop/s", ">GB/s", ">of limit", "limit"] if result.limits else []
    rows = [
        (
            k.kernel,
            k.calls,
            f"{k.total_ms:.3f}",
            f"{k.total_ms / total:.1%}",
            *(_rates(k) if result.limits else ()),
            _some(k.nodes),
        )
        for k in kernels
    ]
    output.print_table([*headings, "nodes"], rows)
    if result.limits:
        print(_limits_text(result.limits))


def _rates(kernel: KernelTime) -> list[str]:
    if kernel.operations is None or kernel.bytes is None:
        return [""] * 4
    rates = [f"{count / kernel.total_ms / 1e6:.1f}" for count in (kernel.operations, kernel.bytes)]
    return [*rates, f"{kernel.share_of_limit:.0%}", str(kernel.bound)]


def _limits_text(limits: Limits) -> str:
    # Types that merely run at float32's rate are not worth their room.
    by_rate = {rate: name for name, rate in reversed(limits.operations_per_second.items())}
    parts = [f"{rate / 1e9:.0f} Gop/s in {name}" for rate, name in sorted(by_rate.items())]
    ends = min(limits.bytes_per_second), max(limits.bytes_per_second)
    for rate, size in {limits.bandwidth(size): size for size in ends}.items():
        parts.append(f"{rate / 1e9:.0f} GB/s over {output.size_text(size)}")
    return f"Measured limits: {', '.join(parts)}."


def print_races(outcome: Outcome) -> None:
    rows = [
        (
            r.entry,
            f"{r.peer} {r.version}",
            r.precision,
            f"{r.median_ms:.3f}",
            f"{r.tvmpack_ms:.3f}",
            f"{r.speed:.2f}×",
            _difference_text(r.agreement.difference),
            _result_text(r.agreement),
        )
        for r in outcome.races
    ]
    print()
    times = [">its ms", ">our ms", ">our speed"]
    output.print_table(["entry", "peer", "precision", *times, ">difference", "result"], rows)


def note_races(outcome: Outcome) -> None:
    for missing in outcome.not_run:
        where = f" on {missing.entry}" if missing.entry else ""
        output.note(f"{missing.peer} was not run{where}: {missing.reason}")
    for race in outcome.races:
        if not race.agreement.agrees:
            output.note(f'{_sentence(race)} If the model is the bundle\'s, run "tvmpack verify".')
        elif not race.agreement.is_near:
            output.note(f"{_sentence(race)} The peer rounds otherwise, or its sums saturate.")


def junit_cases(target: str, outcome: Outcome) -> list[Case]:
    from tvmpack.verify.junit import Case

    cases = [
        Case(
            target,
            f"{r.entry}: agrees with {r.peer}",
            "passed" if r.agreement.agrees else "failure",
            _sentence(r),
        )
        for r in outcome.races
    ]
    return cases + [
        Case(target, f"{n.entry or 'bundle'}: agrees with {n.peer}", "skipped", n.reason)
        for n in outcome.not_run
    ]


def _sentence(race: Race) -> str:
    found = race.agreement
    difference = f"differ by {_difference_text(found.difference)}"
    limit = {
        None: f"where {found.tolerance:g} is allowed",
        True: "and our result passes verify's check",
        False: "and our result fails verify's check",
    }[found.verified]
    return f"{race.entry} and {race.peer} {difference}, {limit}."


def _result_text(found: Agreement) -> str:
    return "DIFFERS" if not found.agrees else "agrees" if found.is_near else "verified"


def _difference_text(difference: float | None) -> str:
    return "shape or NaN" if difference is None else f"{difference:.0e}"


def _some(nodes: list[str], most: int = 3) -> str:
    return ", ".join(nodes[:most]) + f" and {len(nodes) - most} more" * (len(nodes) > most)
