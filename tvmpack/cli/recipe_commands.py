"""The small commands that start from a recipe. They import late, so that --help is quick."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tvmpack.cli import output
from tvmpack.cli.options import Debug, Json, Only, Out, Recipe, Set
from tvmpack.errors import TvmpackError


def init(
    model: Annotated[str, Argument(help="An ONNX or .pt2 file, or hf://owner/repo/path.")],
    path: Annotated[Path, Option("--output", "-o", help="The recipe to write.")] = Path(
        "recipe.yaml"
    ),
    force: Annotated[bool, Option("--force", help="Replace an existing file.")] = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Write a working recipe for a model, with a portable target."""
    from tvmpack.recipe.scaffold import write_recipe

    text = write_recipe(model, path, force)
    if as_json:
        output.print_json({"recipe": str(path.absolute()), "text": text})
    else:
        print(output.printable(f"Wrote {path}. Next: tvmpack build {path}"))


def check(
    recipe: Recipe,
    only: Only = None,
    settings: Set = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Validate the recipe, its models and its toolchains, without compiling."""
    from tvmpack.builder import check_job
    from tvmpack.recipe import load_jobs

    failures: dict[str, TvmpackError] = {}
    jobs = load_jobs(recipe, only or (), settings=settings or (), failures=failures)
    for job in jobs:
        try:
            check_job(job)
        except TvmpackError as error:
            failures[job.target_name] = error
    if errors := output.distinct(failures):
        if as_json:
            output.print_json({"ok": False, "error": errors[0].to_json(), "failed": list(failures)})
        for failure in errors:
            output.print_error(failure)
        raise typer.Exit(errors[0].exit_code)
    targets, entries = [job.target_name for job in jobs], [entry.name for entry in jobs[0].entries]
    if as_json:
        output.print_json({"ok": True, "targets": targets, "entries": entries})
    else:
        print(output.printable(f"{recipe} is fine: {', '.join(entries)} for {', '.join(targets)}"))


def list_targets(
    recipe: Recipe,
    only: Only = None,
    out: Out = None,
    settings: Set = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Show the targets, the entries, and the files that a build would write."""
    from tvmpack.recipe import load_jobs
    from tvmpack.recipe.listing import describe

    jobs = load_jobs(recipe, only or (), out, need_sources=False, settings=settings or ())
    if as_json:
        output.print_json(describe(jobs))
        return
    output.print_table(["entry", "function"], [(e.name, e.function) for e in jobs[0].entries])
    print()
    rows = [
        (job.target_name, job.target.triple, output.shortened(job.out / name))
        for job in jobs
        for name in job.files.all
    ]
    output.print_table(["target", "triple", "file"], rows)


def schema(as_json: Json = False, debug: Debug = False) -> None:
    """Print the JSON Schema of recipes, for editors."""
    from tvmpack.recipe.schema import Recipe as Model

    output.print_json(Model.model_json_schema())
