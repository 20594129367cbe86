"""The command that is about toolchains alone."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated

from typer import Argument

from tvmpack.cli import output
from tvmpack.cli.options import Debug, Json


def toolchains(
    names: Annotated[list[str] | None, Argument(help="Just these presets.")] = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """List the toolchain presets, and say which work on this machine."""
    from tvmpack.recipe.survey import survey

    findings = survey(names or ())
    if as_json:
        output.print_json({"toolchains": [asdict(finding) for finding in findings]})
        return
    rows = [
        (f.name, f.description, f"yes: {', '.join(f.triples)}" if f.works else f"no: {f.problem}")
        for f in findings
    ]
    output.print_table(["preset", "what", "works here"], rows)
