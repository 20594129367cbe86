"""The build command. It imports late, so that --help is quick."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from tvmpack import whole_file
from tvmpack.cli import build_report, output
from tvmpack.cli.options import Debug, Json, Only, Out, Recipe, Set
from tvmpack.errors import InputError, TvmpackError


def build(
    recipe: Recipe,
    only: Only = None,
    out: Out = None,
    settings: Set = None,
    jobs: Annotated[
        int | None, Option("-j", "--jobs", min=1, help="The cores to use. Default: all.")
    ] = None,
    no_cache: Annotated[
        bool, Option("--no-cache", help="Neither read nor fill the cache.")
    ] = False,
    remote_cache: Annotated[
        str | None,
        Option("--remote-cache", metavar="URL", help="A shared cache: a folder, or s3://..."),
    ] = None,
    explain: Annotated[bool, Option("--explain", help="Say why each target was built.")] = False,
    depfile: Annotated[
        Path | None, Option("--depfile", help="List every input there, for Make or Ninja.")
    ] = None,
    depfile_target: Annotated[
        str | None, Option("--depfile-target", help="Its rule's target. Default: every file.")
    ] = None,
    cluster: Annotated[
        str | None, Option("--cluster", metavar="ADDRESS", help="Build on this Dask scheduler.")
    ] = None,
    dump: Annotated[
        Path | None, Option("--dump", metavar="DIR", help="Write each stage of compiling there.")
    ] = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Compile the recipe into one bundle for each target."""
    from tvmpack.cache.shared import Cache
    from tvmpack.reads.watch import watching
    from tvmpack.recipe import load_jobs

    if depfile_target and not depfile:
        raise InputError("--depfile-target needs --depfile")
    cache = Cache(not no_cache, remote_cache, output.note)
    failures: dict[str, TvmpackError] = {}
    with watching() as recipe_reads:
        resolved = load_jobs(recipe, only or (), out, settings=settings or (), failures=failures)
    sources = (entry.source for job in resolved for entry in job.entries)
    cache.hash_meanwhile(source.path for source in sources if hasattr(source, "path"))
    from tvmpack.builder import Builder
    from tvmpack.cluster import machines_at
    from tvmpack.repeating import depfile_of, leave_shortcut

    with output.progress() as report:
        if dump:
            from tvmpack.dumping import dump_all

            dump_all(resolved, dump, report)
        with machines_at(cluster, cache, jobs) as machines:
            results, failed = Builder(cache, jobs, machines).build_all(resolved, report)
    failures |= failed

    listed = None
    if depfile and not failures:
        is_absolute = (out or recipe).is_absolute()
        listed = str(depfile), depfile_of(results, recipe_reads, depfile_target, is_absolute)
        with whole_file.writing(depfile) as file:
            file.write(os.fsencode(listed[1]))
    with output.recorded() as printed:
        build_report.print_results(results, failures, as_json, explain)
    if dump:
        output.note(f"The stages are in {dump}.")
    if errors := output.distinct(failures):
        for error in errors:
            output.print_error(error)
        if len(results) + len(failures) > 1:
            output.note(f"not built: {', '.join(failures)}")
        raise typer.Exit(errors[0].exit_code)
    if not explain and not dump:
        leave_shortcut(cache, results, recipe_reads, listed, printed.getvalue())
