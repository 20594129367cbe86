"""Compile models with Apache TVM into self-contained libraries, and call them.

Importing this package, and `load`, bring in neither TVM nor the compiler.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tvmpack.errors import (
    ArgumentError,
    BundleError,
    CompileError,
    InputError,
    InternalError,
    ToolchainError,
    TvmpackError,
)

if TYPE_CHECKING:
    from tvmpack.bundle import Bundle
    from tvmpack.loader import Library

__all__ = [
    "ArgumentError",
    "BundleError",
    "CompileError",
    "InputError",
    "InternalError",
    "ToolchainError",
    "TvmpackError",
    "build",
    "load",
]


def load(bundle: str | os.PathLike[str], threads: int | None = None) -> Library:
    """Open a bundle's folder. By default it runs on as many threads as the process may use."""
    from tvmpack.loader import Library

    return Library(bundle, threads)


def build(
    recipe: str | os.PathLike[str],
    *,
    only: Sequence[str] = (),
    out: str | os.PathLike[str] | None = None,
    jobs: int | None = None,
) -> dict[str, Bundle]:
    """Build a recipe's targets, or those in `only`, and return each one's bundle."""
    from tvmpack.builder import build_all
    from tvmpack.recipe import load_jobs

    only = [only] if isinstance(only, str) else only
    bundles, failures = build_all(load_jobs(recipe, only, out), jobs)
    for failure in failures.values():
        raise failure
    return bundles
