"""The program's entry, and the one place where errors become messages and exit codes."""

from __future__ import annotations

import os
import sys
from importlib import metadata
from typing import Annotated, NoReturn

import typer

from tvmpack.cli import bundle_commands, output, recipe_commands
from tvmpack.cli.options import Debug
from tvmpack.errors import InternalError, TvmpackError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("build")(recipe_commands.build)
app.command("init")(recipe_commands.init)
app.command("check")(recipe_commands.check)
app.command("list")(recipe_commands.list_targets)
app.command("run")(bundle_commands.run)
app.command("verify")(recipe_commands.verify)
app.command("bench")(bundle_commands.bench)
app.command("schema")(recipe_commands.schema)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tvmpack {metadata.version('tvmpack')}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    debug: Debug = False,
) -> None:
    """Compile models and kernels into fast, self-contained libraries."""


def main() -> None:
    try:
        app(prog_name="tvmpack")
    except BrokenPipeError:
        os._exit(141)
    except TvmpackError as error:
        _fail(error)
    except Exception as cause:
        remedy = "Please report it, with the output of --debug."
        bug = InternalError(f"a bug in tvmpack: {type(cause).__name__}: {cause}", remedy=remedy)
        bug.__cause__ = cause
        _fail(bug)


def _fail(error: TvmpackError) -> NoReturn:
    output.print_error(error, "--debug" in sys.argv)
    if "--json" in sys.argv:
        output.print_json({"error": error.to_json()})
    sys.exit(error.exit_code)
