"""Print what a build made, and why."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tvmpack import tuning_use
from tvmpack.cli import output, placement, precision_report
from tvmpack.errors import TvmpackError

if TYPE_CHECKING:
    from tvmpack.builder import Built


def print_results(
    results: dict[str, Built], failures: dict[str, TvmpackError], as_json: bool, explain: bool
) -> None:
    """Without `explain`, it is the same whether or not the cache had the bundles."""
    targets = {name: _described(built, explain) for name, built in results.items()}
    uses = {name: target["tuning"] for name, target in targets.items() if target["tuning"]}
    if as_json:
        errors = output.distinct(failures)
        problem = {"error": errors[0].to_json(), "failed": list(failures)} if errors else {}
        output.print_json({"targets": targets, **problem})
        return
    rows = [
        (name, output.shortened(file["path"]), output.size_text(file["bytes"]))
        for name, target in targets.items()
        for file in target["files"]
    ]
    if rows:
        output.print_table(["target", "file", ">size"], rows)
    for name, use in uses.items():
        print(output.printable(tuning_use.summary(name, use)))
    for name, target in targets.items():
        for entry, used in target["precision"].items():
            print(output.printable(precision_report.summary(name, entry, used)))
        for entry, placed in target["placement"].items():
            lines = [f"  {label:<12}{text}" for label, text in placement.rows(placed, whole=False)]
            output.print_lines("", f"Placement of {entry} for {name}", *lines)
    for name, target in targets.items() if explain else ():
        print(output.printable("\n  ".join(_explained(name, target["explanation"]))))


def _described(built: Built, explain: bool) -> dict[str, Any]:
    bundle, entries = built.bundle, built.bundle.manifest["entries"]
    described = {
        "bundle": str(bundle.path),
        "files": [{"path": str(file), "bytes": file.stat().st_size} for file in bundle.files],
        "placement": {name: e["placement"] for name, e in entries.items() if e["placement"]},
        "precision": {name: e["precision"] for name, e in entries.items() if e.get("precision")},
        "tuning": bundle.manifest.get("tuning"),
    }
    explanation = {
        "result": built.how,
        "reasons": built.lookup.reasons,
        "not_cached": built.lookup.not_kept,
        "kernels": dict(zip(("cached", "compiled"), built.kernels, strict=True)),
    }
    return {**described, "explanation": explanation} if explain else described


def _explained(name: str, explanation: dict[str, Any]) -> list[str]:
    reasons, kernels = explanation["reasons"], explanation["kernels"]
    lines = [f"\n{name}: {explanation['result']}{', because' * bool(reasons)}", *reasons]
    if any(kernels.values()):
        lines.append("kernels: {compiled} compiled, {cached} from the cache".format(**kernels))
    return lines + [f"not cached, because {reason}" for reason in explanation["not_cached"]]
