"""The build command. It imports late, so that --help is quick."""

from __future__ import annotations

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from tvmpack import whole_file
from tvmpack.cli import build_report, output
from tvmpack.cli.options import Debug, Json, Only, Out, Recipe, Set
from tvmpack.errors import InputError, TvmpackError

if TYPE_CHECKING:
    from tvmpack.builder import Built
    from tvmpack.cache.shared import Cache
    from tvmpack.reads import Reads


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
    # A cancelled CI job should leave no half-written folders behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    cache = Cache(not no_cache, remote_cache, output.note)
    failures: dict[str, TvmpackError] = {}
    with watching() as recipe_reads:
        resolved = load_jobs(recipe, only or (), out, settings=settings or (), failures=failures)
    sources = (entry.source for job in resolved for entry in job.entries)
    cache.hash_meanwhile(source.path for source in sources if hasattr(source, "path"))
    from tvmpack.builder import Builder
    from tvmpack.cluster import machines_at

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
        listed = str(depfile), _depfile_text(results, recipe_reads, depfile_target, is_absolute)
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
        _leave_shortcut(cache, results, recipe_reads, listed, printed.getvalue())


def _depfile_text(
    results: dict[str, Built], recipe_reads: Reads, target: str | None, is_absolute: bool
) -> str:
    from tvmpack.make.depfile import depfile_text

    def spelt(path: str | Path) -> str:
        """Make and Ninja tell files apart by their spelling, so it follows the command's."""
        relative = os.path.relpath(path)
        is_far = relative.startswith("../") and os.path.commonpath([path, os.getcwd()]) == "/"
        return os.path.abspath(path) if is_absolute or is_far else relative

    recipes = [path for path in recipe_reads.paths if os.path.isfile(path)]
    rules = [
        (
            [target] if target else [spelt(file) for file in built.bundle.files],
            list(dict.fromkeys(map(spelt, [*recipes, *built.lookup.inputs]))),
        )
        for built in results.values()
    ]
    return depfile_text(rules)


def _leave_shortcut(
    cache: Cache,
    results: dict[str, Built],
    recipe_reads: Reads,
    depfile: tuple[str, str] | None,
    printed: str,
) -> None:
    from tvmpack.cache import shortcut

    lookups = [built.lookup for built in results.values()]
    if not cache.store or cache.warnings or any(b.asks_outside for b in results.values()):
        return
    for built in results.values():
        # The recipe's "out" was looked for before the build made it.
        recipe_reads.paths.pop(os.path.normpath(built.bundle.path.parent), None)
    inputs = cache.files.unchanged(recipe_reads, cache.started)
    if inputs is None or recipe_reads.unrepeatable or any(lookup.not_kept for lookup in lookups):
        return
    outputs = {path: found for lookup in lookups for path, found in lookup.outputs.items()}
    variables = sorted(recipe_reads.variables.union(*(own.variables for own in lookups)))
    steps = "".join(f"{name}: up to date\n{name}: done\n" for name in results)
    with suppress(OSError):
        shortcut.leave_note(inputs, outputs, variables, depfile, printed, steps)
