"""The pack command. It imports late, so that --help is quick."""

from __future__ import annotations

import os
from dataclasses import asdict
from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Option

from tvmpack.cli import output
from tvmpack.cli.options import BundleFolder, Debug, Json


class Format(str, Enum):
    TAR = "tar"
    WHEEL = "wheel"


def pack(
    bundle: BundleFolder,
    kind: Annotated[Format, Option("--format", help="The kind of package.")] = Format.TAR,
    path: Annotated[
        str | None,
        Option("--output", "-o", metavar="PATH", help="A folder, or a tar's file. Default: here."),
    ] = None,
    name: Annotated[str | None, Option("--name", help="Default: the library's.")] = None,
    version: Annotated[str | None, Option("--version", help="Default: from a hash.")] = None,
    added: Annotated[
        list[Path] | None, Option("--add", help="Another file to ship; may be repeated.")
    ] = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Make one file to ship: a tar, or a wheel that needs only NumPy."""
    import tvmpack.pack

    package = tvmpack.pack.pack(bundle, kind is Format.WHEEL, path, name, version, added or ())
    if as_json:
        output.print_json({**asdict(package), "path": str(package.path), "format": kind.value})
    else:
        size = output.size_text(package.bytes)
        print(output.printable(f"Wrote {os.path.relpath(package.path)} ({size})"))
    for note in package.notes:
        output.note(note)
