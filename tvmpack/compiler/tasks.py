"""What the worker can be asked to do. Each task's last argument reports its progress."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tvm.target import Target, list_tags

from tvmpack.compiler.codegen import compile_kernels
from tvmpack.compiler.frontends import import_entry
from tvmpack.compiler.levels import cpu_levels
from tvmpack.compiler.lower import ProgramBuilder
from tvmpack.compiler.passes import optimise
from tvmpack.errors import InputError, suggest
from tvmpack.job import EntrySpec, Job
from tvmpack.program import Program

Report = Callable[[str], None]


def compile_job(job: Job, work: Path, report: Report) -> tuple[Program, list[Path]]:
    """The program, and its kernels' object files in `work`."""
    levels = cpu_levels(job.target)
    builder = ProgramBuilder(job, levels)
    for spec in job.entries:
        report(f"importing {spec.name}")
        graph = import_entry(spec)
        report(f"optimising {spec.name}")
        optimise(graph, job.opt_level)
        builder.add_entry(spec, graph)
    return compile_kernels(builder.program(), builder.bodies, levels, work, report)


def check_job(job: Job, report: Report) -> None:
    cpu_levels(job.target)
    for spec in job.entries:
        report(f"importing {spec.name}")
        import_entry(spec)


def run_unoptimised(spec: EntrySpec, cases: Any, report: Report) -> Any:
    """A Python function's outputs for each case, from TVM's own default pipeline."""
    from tvmpack.compiler.frontends.python.reference import run_reference

    report(f"running the reference for {spec.name}")
    return run_reference(spec, cases)


def target_of_tag(tag: str, where: str, report: Report) -> dict[str, Any]:
    tags = list_tags()
    if tag not in tags:
        remedy = suggest(tag, map(str, tags), "tags")
        raise InputError(f'TVM has no target tag "{tag}"', where=where, remedy=remedy)
    # A tag's host has the derived "feature." keys too.
    options: dict[str, Any] = json.loads(
        str(Target(tag)),
        object_hook=lambda found: {k: v for k, v in found.items() if not k.startswith("feature.")},
    )
    return options
