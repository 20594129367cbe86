"""The inspect command. It imports late, so that --help is quick."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from tvmpack.cli import budget_report, output, placement
from tvmpack.cli.bundle_options import Dims, MaxSize, bundles_job, named_sizes
from tvmpack.cli.options import BundleFolder, Debug, Json
from tvmpack.errors import InputError

if TYPE_CHECKING:
    from tvmpack.bundle import Bundle

_SPELLINGS = {"cublas": "cuBLAS", "cudnn": "cuDNN", "tvmpack": "tvmpack's kernels"}

Rows = Iterator[tuple[str, str]]


def inspect(
    bundle: BundleFolder,
    check: Annotated[bool, Option("--check", help="Compare each file with its hash.")] = False,
    max_size: MaxSize = None,
    page: Annotated[
        Path | None, Option("--html", help="Write a page with the graph, memory and kernels.")
    ] = None,
    profile: Annotated[
        Path | None, Option("--profile", help='For the page: output of "bench --profile --json".')
    ] = None,
    dim: Dims = None,
    recipe: Annotated[
        Path | None, Option("--recipe", help="For the page: it then shows CPU kernels as C.")
    ] = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Show what a bundle holds, what its device needs, and where its calls run."""
    from tvmpack import inspection, integrity
    from tvmpack.bench import budgets
    from tvmpack.bundle import Bundle

    if not page and (profile or dim or recipe):
        raise InputError(
            "--profile, --dim and --recipe are for the page", remedy="Give --html FILE."
        )
    opened = Bundle.open(bundle)
    report = inspection.inspect(opened)
    limits = budgets.size_checks(opened, max_size)
    checked, faults = integrity.check(opened) if check else ([], [])
    passed = not faults and all(limit.passed for limit in limits)
    if page:
        _write_page(page, opened, report, profile, named_sizes(dim), recipe)
        report["html"] = str(page.absolute())
    if check:
        report["check"] = {"files": checked, "faults": [fault._asdict() for fault in faults]}
    if limits:
        report["budgets"] = list(map(asdict, limits))
    if as_json:
        output.print_json(report | ({"passed": passed} if check or limits else {}))
    else:
        _print_report(report)
        budget_report.print_checks(limits)
    budget_report.note_failures(limits)
    for fault in faults:
        output.note(f"{fault.file} {fault.problem}")
    if faults:
        output.note("The bundle is damaged. Copy or build it again.")
    elif check:
        output.note(f"All {len(checked)} files match their hashes.")
    if not passed:
        raise typer.Exit(1)


def _write_page(
    path: Path,
    bundle: Bundle,
    report: dict[str, Any],
    profile: Path | None,
    sizes: dict[str, int],
    recipe: Path | None,
) -> None:
    from tvmpack import whole_file
    from tvmpack.bench.bench_file import read_profile
    from tvmpack.report import page_text

    if path.resolve() in [file.resolve() for file in bundle.files]:
        raise InputError(f"{path} is a part of the bundle", remedy="Give --html another file.")
    sections = [(heading, list(rows)) for heading, rows in _sections(report)]
    sections.append(("Files", _files(report)))
    profiles = read_profile(profile) if profile else {}
    job = bundles_job(bundle.path, recipe)
    text = page_text(bundle, report, sections, _SPELLINGS, sizes, profiles, job)
    with whole_file.writing(path) as file:
        file.write(text.encode(errors="backslashreplace"))
    output.note(f"Wrote {path}")


def _print_report(report: dict[str, Any]) -> None:
    for heading, rows in _sections(report):
        output.print_lines(heading, *(f"  {label:<12}{text}" for label, text in rows), "")
    output.print_table(["file", ">size"], _files(report))


def _sections(report: dict[str, Any]) -> Iterator[tuple[str, Rows]]:
    yield f"Bundle {report['name']}", _identity(report)
    yield "Needs", _needs(report["needs"])
    for name, entry in report["entries"].items():
        yield f"Entry {name}", _entry(name, entry)


def _files(report: dict[str, Any]) -> list[tuple[str, str]]:
    return [(name, output.size_text(file["bytes"])) for name, file in report["files"].items()]


def _identity(report: dict[str, Any]) -> Rows:
    yield "target", "{name}: {kind}, {triple}, opt_level {opt_level}".format(**report["target"])
    yield "library", report["library_kind"]
    for tool, version in report["tools"].items():
        if version:
            yield tool.replace("gpu_compiler", "GPU code"), version


def _needs(needs: dict[str, Any]) -> Rows:
    yield "libraries", ", ".join(needs["libraries"]) or "none"
    for label in ("glibc", "macOS"):
        if version := needs[label.lower()]:
            yield label, f"{version} or later"
    for position, level in enumerate(needs["cpus"]):
        features = f" ({', '.join(level['features'])})" * bool(level["features"])
        yield "  or" if position else "CPU", level["cpu"] + features
    if opencl := needs["opencl"]:
        extensions = "".join(f", with {name}" for name in opencl["extensions"])
        yield "driver", f"any for OpenCL {opencl['version']} or later{extensions}"
    if gpu := needs["gpu"]:
        yield "driver", f"NVIDIA's, for CUDA {gpu['driver_cuda']} or later"
        yield "GPU", f"{', '.join(gpu['archs'])}; later ones compile the PTX for {gpu['ptx']}"
        if gpu["libraries"]:
            yield "vendor", ", ".join(_SPELLINGS.get(name, name) for name in gpu["libraries"])


def _entry(name: str, entry: dict[str, Any]) -> Rows:
    if entry["function"] != name:
        yield "variant of", entry["function"]
    for side in ("input", "output"):
        for tensor in entry[f"{side}s"]:
            shape = ", ".join(map(str, tensor["shape"]))
            yield side, f"{tensor['name']}: {tensor['dtype']}[{shape}]"
    for symbol, limits in entry["dims"].items():
        yield "dim", f"{symbol}: {limits['min']}..{limits['max']}"
    sizes = " ".join(str(size) for tensor in entry["outputs"] for size in tensor["shape"])
    for symbol, limits in entry["measured_dims"].items():
        if symbol in sizes:
            yield "dim", f"{symbol}: found by the run, at most {limits['max']}"
    places = (f"{n} on {_SPELLINGS.get(place, place)}" for place, n in entry["calls"].items())
    yield "calls", ", ".join(places)
    if entry["placement"]:
        yield from placement.rows(entry["placement"], whole=True)
    if graph := entry["cuda_graph"]:
        yield "CUDA graph", "replayed" if graph["replayed"] else f"not replayed: {graph['reason']}"
