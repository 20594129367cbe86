"""What `verify --layers` found, for a person, as JSON and as tests."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from tvmpack.cli import output
from tvmpack.layers.check import Report, most_telling
from tvmpack.layers.judge import Finding
from tvmpack.verify.junit import Case

_NODES_WIDTH = 50


def to_json(reports: Sequence[Report]) -> dict[str, Any]:
    def described(report: Report) -> dict[str, Any]:
        wrong = report.first_wrong
        folders = {"saved": report.saved, "reproducer": report.reproducer}
        paths = {key: folder and str(folder.absolute()) for key, folder in folders.items()}
        return asdict(report) | paths | {"first_wrong": wrong and asdict(wrong)}

    firsts = (
        {"target": report.target, "entry": report.entry, **asdict(report.first_wrong)}
        for report in reports
        if report.first_wrong
    )
    return {"first_wrong": next(firsts, None), "runs": list(map(described, reports))}


def cases(reports: Sequence[Report]) -> Iterator[Case]:
    for report in reports:
        name = f"{report.entry}: layers for {output.shapes_text(report.inputs) or 'no inputs'}"
        text = "\n".join(_conclusion(report, [report]))
        yield Case(report.target, name, "failure" if report.first_wrong else "passed", text)


def print_reports(reports: Sequence[Report], tables: bool) -> None:
    """One run of each entry. Without `tables`, the conclusions alone, as messages."""
    for _, group in itertools.groupby(reports, lambda report: (report.target, report.entry)):
        report = most_telling(runs := list(group))
        lines = map(output.one_line, _conclusion(report, runs))
        text = f"{report.target}: {report.entry}: " + "\n  ".join(lines)
        if not tables:
            output.note(text)
            continue
        shapes = output.shapes_text(report.inputs) or "no inputs"
        title = f"Layers of {report.entry} for {report.target}, on {shapes}"
        output.print_lines("", f"{title}, against {report.reference}")
        headings = [">layer", "nodes", "tensor", "shape", ">own error", ">total error", "result"]
        output.print_table(headings, map(_row, report.layers))
        print(output.printable(f"\n{text}"))


def _row(layer: Finding) -> list[Any]:
    nodes = layer.nodes
    if len(nodes) > 2 and len(", ".join(nodes)) > _NODES_WIDTH:
        nodes = [nodes[0], f"({len(nodes) - 2} more)", nodes[-1]]
    unknown = "-" if layer.result == "not compared" else "differs"
    errors = [unknown if e is None else f"{e:.1e}" for e in (layer.own_error, layer.total_error)]
    result: str = "WRONG" if layer.result == "wrong" else layer.result
    result += f" ({counts})" if (counts := _non_finite(layer)) else ""
    shape = "" if layer.shape is None else layer.shape
    return [layer.index, ", ".join(nodes) or "(a copy)", layer.tensor, shape, *errors, result]


def _non_finite(layer: Finding) -> str:
    counts = {"NaN": layer.nan, "infinite": layer.infinite}
    return ", ".join(f"{count} {kind}" for kind, count in counts.items() if count)


def _named(layer: Finding) -> str:
    pairs = zip(layer.nodes, layer.operators, strict=True)
    nodes = ", ".join(f"{node} ({op})" if op else node for node, op in pairs)
    return nodes or f'the copy of "{layer.tensor}"'


def _conclusion(report: Report, runs: Sequence[Report]) -> Iterator[str]:
    if wrong := report.first_wrong:
        yield from _fault(report, wrong)
    else:
        compared = sum(layer.result != "not compared" for layer in report.layers)
        count = f"{len(runs)} runs" if len(runs) > 1 else "1 run"
        yield f"no layer is wrong ({compared} of {len(report.layers)} compared, in {count})"
        if not report.outputs_passed:
            yield "An output still differs: small errors add up, or the fault is in a part below."
        if first := next((layer for layer in report.layers if layer.nan), None):
            yield f"The first NaN is in {_named(first)}, where the reference has it too."
    if report.stopped:
        yield f"The run did not end: {report.stopped}"
    by_reason: dict[str, dict[int, str]] = {}
    for layer in (layer for run in runs for layer in run.layers if layer.result == "not compared"):
        by_reason.setdefault(layer.note, {})[layer.index] = ", ".join(layer.nodes) or layer.tensor
    for reason, names in by_reason.items():
        shown = "; ".join([*names.values()][:8] + ["..."] * (len(names) > 8))
        yield f"Not compared: {shown}: {reason}"
    if report.other_kernels:
        yield f"Not compared: {', '.join(report.other_kernels)}: they give no tensor of the model"
    if report.saved:
        yield f"The tensors are in {report.saved}."
    if folder := report.reproducer:
        files = [str(folder / "recipe.yaml"), "--inputs", str(folder / "inputs.npz")]
        yield f"To run that layer alone: tvmpack verify {shlex.join(files)}"


def _fault(report: Report, wrong: Finding) -> Iterator[str]:
    yield f"the first wrong layer is {_named(wrong)}"
    if wrong.own_error is not None:
        yield f"Its own error is {wrong.own_error:.1e}, and the limit {wrong.tolerance:.2g}."
    counts = f" ({_non_finite(wrong)})" if _non_finite(wrong) else ""
    yield f'Its result is "{wrong.tensor}"{counts}: {wrong.note}.'
    rules = f", offloaded by {', '.join(wrong.rules)}" if wrong.rules else ""
    yield f"It runs as {', '.join(wrong.kernels)}{rules}."
    if later := sum(layer.result == "wrong" for layer in report.layers) - 1:
        yield f"Later layers with an error of their own: {later}."
