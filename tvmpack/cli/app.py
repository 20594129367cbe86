"""The program's entry, and the one place where errors become messages and exit codes."""

from __future__ import annotations

import copy
import io
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from tvmpack import make
from tvmpack.cli import (
    bench_command,
    build_command,
    bundle_commands,
    cache_command,
    export_command,
    inspect_command,
    output,
    pack_command,
    recipe_commands,
    toolchain_commands,
    tune_command,
    verify_command,
)
from tvmpack.cli.options import Debug
from tvmpack.errors import InputError, InternalError, SystemRefusal, TvmpackError

# It is Click's in some releases of Typer, and private in others.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("build")(build_command.build)
app.command("init")(recipe_commands.init)
app.command("check")(recipe_commands.check)
app.command("list")(recipe_commands.list_targets)
app.command("inspect")(inspect_command.inspect)
app.command("run")(bundle_commands.run)
app.command("verify")(verify_command.verify)
app.command("bench")(bench_command.bench)
app.command("tune")(tune_command.tune)
app.command("pack")(pack_command.pack)
app.command("program")(bundle_commands.program)
app.command("export")(export_command.export)
app.command("toolchains")(toolchain_commands.toolchains)
app.command("cache")(cache_command.cache)
app.command("schema")(recipe_commands.schema)
for _command in app.registered_commands:
    _command.short_help = _command.callback.__doc__  # or --help would cut it short


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        print(f"tvmpack {metadata.version('tvmpack')}")
        raise typer.Exit


def _print_cmake_folder(wanted: bool) -> None:
    if wanted:
        print(Path(__file__).absolute().parent.parent / "cmake")
        raise typer.Exit


def _print_make_include(wanted: bool) -> None:
    if wanted:
        print(make.INCLUDE)
        raise typer.Exit


@app.callback()
def _global_options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    cmake_dir: Annotated[
        bool,
        typer.Option(
            "--cmake-dir", callback=_print_cmake_folder, help="Print CMake's tvmpack_DIR."
        ),
    ] = False,
    make_include: Annotated[
        bool,
        typer.Option(
            "--make-include", callback=_print_make_include, help="Print the path of tvmpack.mk."
        ),
    ] = False,
    debug: Debug = False,
) -> None:
    """Compile models and kernels into fast, self-contained libraries."""
    if context.invoked_subcommand in ("build", "export", "pack", "tune"):
        # A cancelled CI job should leave nothing half-written behind.
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda number, _: sys.exit(128 + number))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Names from a model need not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Typer would first build the parsers of all the others.
    chosen = copy.copy(app)
    if named := [command for command in app.registered_commands if [command.name] == sys.argv[1:2]]:
        chosen.registered_commands = named
    try:
        code = chosen(prog_name="tvmpack", standalone_mode=False)
        sys.stdout.flush()
        sys.exit(code)
    except BrokenPipeError:
        os._exit(141)
    except TvmpackError as error:
        _fail(error)
    except _UsageError as mistake:
        mistake.show()
        _exit(InputError(mistake.format_message()))
    except Exception as cause:
        explained = _explained(cause)
        explained.__cause__ = cause
        _fail(explained)


def _explained(cause: Exception) -> TvmpackError:
    if isinstance(cause, OSError) and (SystemRefusal.covers(cause) or _has_lost_its_folder()):
        return SystemRefusal.of(cause)
    remedy = "Please report it, with the output of --debug."
    return InternalError(f"a bug in tvmpack: {type(cause).__name__}: {cause}", remedy=remedy)


def _has_lost_its_folder() -> bool:
    try:
        os.getcwd()
    except FileNotFoundError:
        return True
    return False


def _fail(error: TvmpackError) -> NoReturn:
    if _has_lost_its_folder():
        error.detail += "\n" * bool(error.detail) + "The current folder was deleted or replaced."
        error.remedy = 'Enter it again, with cd "$PWD".'
    output.print_error(error)
    _exit(error)


def _exit(error: TvmpackError) -> NoReturn:
    try:
        if "--json" in sys.argv:
            output.print_json({"error": error.to_json()})
        sys.stdout.flush()
    except OSError:
        os._exit(error.exit_code)  # Python would try again as it ends, and change the code
    sys.exit(error.exit_code)
