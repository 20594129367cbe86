"""Arguments and options that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Recipe = Annotated[Path, Argument(help="The recipe's file.")]
BundleFolder = Annotated[Path, Argument(help="The bundle's folder, such as dist/native.")]
Only = Annotated[list[str] | None, Option("--only", help="Just this target; may be repeated.")]
Out = Annotated[Path | None, Option("--out", help="The bundles' folder, instead of the recipe's.")]
Inputs = Annotated[Path | None, Option("--inputs", help="An .npz file, named as the inputs are.")]
Threads = Annotated[int | None, Option("--threads", min=1, max=1024, help="Default: all cores.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON, alone on stdout.")]
Debug = Annotated[bool, Option("--debug", help="Add the traceback to an error.")]
