"""`inspect --html`: one page, with its style, script and data inside.

`entry_view` and `layout` turn the bundle's plan into what is drawn, and page.js draws that.
"""

from __future__ import annotations

import base64
import hashlib
import html
import json
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tvmpack import worker
from tvmpack.bench.bench_file import Recorded
from tvmpack.bench.timing import DEFAULT_SIZE
from tvmpack.bundle import Bundle
from tvmpack.errors import COPY_AGAIN, BundleError, InputError, suggest
from tvmpack.job import Job
from tvmpack.loader.samples import usual_sizes
from tvmpack.plan_file import Kernel, Plan, Source, read_plan
from tvmpack.report import layout
from tvmpack.report.entry_view import EntryView

_FOLDER = Path(__file__).parent
_DEVICES = {"llvm": "the CPU", "cuda": "the GPU", "opencl": "OpenCL"}

# A heading, and a label and a text for each row.
Section = tuple[str, list[tuple[str, str]]]


def page_text(
    bundle: Bundle,
    report: dict[str, Any],
    sections: Sequence[Section],
    spellings: Mapping[str, str],
    sizes: Mapping[str, int],
    profiles: Mapping[str, Recorded],
    job: Job | None,
) -> str:
    """`report` is what `inspect` gives. With the bundle's job, CPU kernels are shown as C too."""
    plan = read_plan(bundle)
    if list(plan.entries) != list(report["entries"]):
        raise BundleError(f"{bundle.path} is damaged", remedy=COPY_AGAIN)
    _check_dimensions(report, sizes)
    if profiles and not set(profiles) & set(plan.entries):
        remedy = 'Record it with "tvmpack bench BUNDLE --profile --json".'
        raise InputError(f"the profile has none of {', '.join(plan.entries)}", remedy=remedy)
    if job and not job.gpu:
        _add_c_sources(plan, job)

    kind = report["target"]["kind"]
    ours = f"tvmpack's kernels on {_DEVICES.get(kind, kind)}"
    kernels = [
        {
            "name": name,
            "place": spellings.get(kernel.vendor, kernel.vendor) if kernel.vendor else ours,
            "sources": kernel.sources,
            "note": _note(kernel, lacks_c=kind == "llvm" and not job),
        }
        for name, kernel in plan.kernels.items()
    ]
    numbers = {name: number for number, name in enumerate(plan.kernels)}
    entries = []
    for name, entry in report["entries"].items():
        profile = profiles.get(name)
        dims = _dimensions(name, entry, sizes, profile)
        entries.append(EntryView(name, plan.entries[name], entry, dims, profile).view(numbers))
    data = {
        "box": {"width": layout.BOX_WIDTH, "height": layout.BOX_HEIGHT},
        "places": list(dict.fromkeys([ours, *(kernel["place"] for kernel in kernels)])),
        "kernels": kernels,
        "sources": [source.model_dump() for source in plan.sources],
        "entries": entries,
        "sections": sections,
    }
    return _filled(f"{report['name']} for {report['target']['name']}", data)


def _note(kernel: Kernel, lacks_c: bool) -> str:
    notes = [] if kernel.sources else ["This bundle was built before sources were kept."]
    return " ".join(
        notes + ["For its loops in C, give --recipe."] * (lacks_c and not kernel.vendor)
    )


def _filled(title: str, data: dict[str, Any]) -> str:
    values = {
        "title": html.escape(title),
        # Without "<", no name can end the element that holds it.
        "data": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    }
    for key, file in (("style", "page.css"), ("script", "page.js")):
        values[key] = text = (_FOLDER / file).read_text("utf-8")
        values[f"{key}_hash"] = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
    template = (_FOLDER / "page.html").read_text("utf-8")
    return re.sub(r"@(\w+)@", lambda match: values[match[1]], template)


def _check_dimensions(report: dict[str, Any], sizes: Mapping[str, int]) -> None:
    known = dict.fromkeys(name for entry in report["entries"].values() for name in entry["dims"])
    for name in sizes:
        if name not in known:
            remedy = suggest(name, known, "open dimensions")
            raise InputError(f'there is no open dimension "{name}"', remedy=remedy)


def _dimensions(
    name: str, entry: dict[str, Any], given: Mapping[str, int], profile: Recorded | None
) -> dict[str, int]:
    """As given, else as profiled, else as `bench` would choose them."""
    sizes = usual_sizes(entry["dims"], DEFAULT_SIZE)
    shapes = profile.inputs if profile else {}
    for tensor in entry["inputs"]:
        measured = zip(tensor["shape"], shapes.get(tensor["name"], ()), strict=False)
        sizes.update({axis: size for axis, size in measured if axis in sizes})
    for axis, limits in entry["dims"].items():
        if profile and given.get(axis, sizes[axis]) != sizes[axis]:
            message = f'the profile of "{name}" is for {axis}={sizes[axis]}, not {given[axis]}'
            raise InputError(message, remedy="Leave --dim out, or give bench the same.")
        sizes[axis] = min(max(given.get(axis, sizes[axis]), limits["min"]), limits["max"])
    return sizes


def _add_c_sources(plan: Plan, job: Job) -> None:
    """A build never prints its loops, which would take time. So they are scheduled again."""
    program, levels = worker.call("export_job", job)
    calls = {e.name: [program.kernels[c.kernel].name for c in e.calls] for e in program.entries}
    built = {name: [call.kernel for call in entry.calls] for name, entry in plan.entries.items()}
    defined = {(source.title, source.text) for source in plan.sources}
    changed = any(
        ("definition", kernel.definition) not in defined
        for kernel in program.kernels
        if defined and kernel.definition and not kernel.foreign
    )
    if changed or calls != built:
        message = f'the recipe now gives "{job.target_name}" other kernels than its bundle has'
        raise InputError(message, remedy='Run "tvmpack build" first.')
    for level, bodies in zip(program.levels, levels, strict=True):
        for kernel, body in zip(program.kernels, bodies, strict=False):
            plan.kernels[kernel.name].sources.append(len(plan.sources))
            plan.sources.append(Source(title=f"C for {level.cpu}", text=textwrap.dedent(body)))
