"""Run a bundle that this process cannot load: under an emulator, on a board, or linked statically.

`launch` finds the command, `program` builds a small C program for the target, `channel` talks to
it through that command, and `remote` makes it look like a loaded library.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tvmpack import load
from tvmpack.bundle import Bundle
from tvmpack.loader.library import Library
from tvmpack.triple import Triple

if TYPE_CHECKING:
    from tvmpack.job import Job


def open_library(
    location: str | os.PathLike[str],
    threads: int | None = None,
    runner: Sequence[str] = (),
    job: Job | None = None,
) -> Library:
    """Through `runner`, else through that of the job's toolchain, else in the most direct way."""
    bundle = Bundle.open(location)
    has_runner = runner or (job and job.toolchain.runner)
    if not has_runner and not bundle.is_static and bundle.triple == Triple.host():
        return load(bundle, threads)
    from tvmpack.runners.remote import RemoteLibrary

    return RemoteLibrary(bundle, threads, runner, job)
