"""The command that writes a source tree."""

from __future__ import annotations

import shlex
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from tvmpack import tuning_use
from tvmpack.cli import output
from tvmpack.cli.options import Debug, Json, Recipe, Set
from tvmpack.errors import InputError


def export(
    recipe: Recipe,
    out: Annotated[Path, Option("--out", help="The folder to write the tree into.")],
    only: Annotated[
        list[str] | None, Option("--only", help="The target, if the recipe has several.")
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Overwrite changed files, or write into any folder.")
    ] = False,
    settings: Set = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Write a target as source code that builds without TVM or Python."""
    from tvmpack.export import export_job
    from tvmpack.recipe import load_jobs

    job, *others = load_jobs(recipe, only or (), settings=settings or ())
    if others:
        names = ", ".join(one.target_name for one in (job, *others))
        raise InputError("a tree is for one target", remedy=f"Choose one of {names} with --only.")
    with output.progress() as report:
        files, use = export_job(job, out.absolute(), force, partial(report, job.target_name))
    tuning = asdict(use) if use else None
    for warning in tuning_use.warnings({job.target_name: tuning} if tuning else {}):
        output.note(f"warning: {warning}")
    if as_json:
        listed = [{"path": str(file), "bytes": file.stat().st_size} for file in files]
        result = {"target": job.target_name, "tree": str(out.absolute()), "files": listed}
        output.print_json({**result, "tuning": tuning})
    else:
        if tuning:
            print(output.printable(tuning_use.summary(job.target_name, tuning)))
        next_step = shlex.join(["make", "-C", str(out)])
        print(output.printable(f"Wrote {len(files)} files to {out}. Next: {next_step}"))
