"""Arguments and options that several commands share."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tvmpack.errors import InputError

Recipe = Annotated[Path, Argument(help="The recipe's file.")]
BundleFolder = Annotated[Path, Argument(help="The bundle's folder, such as dist/native.")]
Only = Annotated[
    list[str] | None, Option("--only", metavar="TARGET", help="Just this target; may be repeated.")
]
Out = Annotated[Path | None, Option("--out", help="The bundles' folder, instead of the recipe's.")]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a value of the recipe; may be repeated."),
]
Inputs = Annotated[Path | None, Option("--inputs", help="An .npz file, named as the inputs are.")]
Threads = Annotated[int | None, Option("--threads", min=1, max=1024, help="Default: all cores.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON, alone on stdout.")]
Junit = Annotated[Path | None, Option("--junit", help="Write the results as JUnit XML too.")]
Debug = Annotated[bool, Option("--debug", help="Add the traceback to an error.")]
Runner = Annotated[
    str | None,
    Option("--runner", metavar="CMD", help="Runs the target's programs. Default: qemu or Wine."),
]


def _choose_opencl_device(text: str | None) -> None:
    """Through the runtime's own variable, which every handle of the command then reads."""
    if text is not None:
        os.environ["TVMPACK_OPENCL_DEVICE"] = text


OpenclDevice = Annotated[
    str | None,
    Option(
        "--opencl-device",
        help="gpu, cpu, a part of a name, or PLATFORM:DEVICE. Default: a GPU, if there is one.",
        callback=_choose_opencl_device,
    ),
]
BundlesRecipe = Annotated[
    Path | None, Option("--recipe", help="The bundle's recipe, for its toolchain and runner.")
]


def runner_words(text: str | None) -> list[str]:
    """Split as a shell would, though none runs it. A file's whole name needs no quotes."""
    if text is None:
        return []
    try:
        words = [text] if "/" in text and os.path.isfile(text) else shlex.split(text)
    except ValueError as error:
        raise InputError(f"--runner is no command: {str(error).lower()}") from None
    if not words or not words[0]:
        raise InputError("--runner is empty", remedy='Give a command, such as "qemu-aarch64".')
    return words
