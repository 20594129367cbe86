"""Compile models with Apache TVM into self-contained libraries, and call them.

Importing this package, and `load`, bring in neither TVM nor the compiler.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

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
    from tvmpack.loader.library import Library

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


def load(
    bundle: str | os.PathLike[str],
    threads: int | None = None,
    *,
    device: Any = None,
    stream: Any = None,
    cuda_graph: bool | None = None,
    opencl_cache: str | os.PathLike[str] | None = None,
) -> Library:
    """Open a bundle's folder. By default it runs on as many threads as the process may use.

    The other arguments are for a GPU's bundle. By default it follows the tensors' device and
    PyTorch's current stream, and replays CUDA graphs if its recipe says so. OpenCL's takes the
    best device unless one is named, and keeps compiled kernels in the folder `opencl_cache`.
    """
    from tvmpack.bundle import Bundle
    from tvmpack.loader.cuda import GpuLibrary
    from tvmpack.loader.library import Library

    def library_of(opened: Bundle) -> Library:
        if opened.is_for_opencl:
            from tvmpack.loader.opencl import OpenclLibrary

            return OpenclLibrary(opened, threads, device, stream, opencl_cache)
        if opened.is_for_gpu:
            return GpuLibrary(opened, threads, device, stream, cuda_graph)
        if str(device) not in ("None", "cpu"):
            remedy = 'Leave "device" out, or build for "target: cuda" or "target: opencl".'
            raise ArgumentError(f"{opened.path} is for a CPU, not for {device}", remedy=remedy)
        return Library(opened, threads)

    while True:
        opened = Bundle.open(bundle)
        try:
            return library_of(opened)
        except BundleError:
            # A build may have replaced the bundle between two of its files.
            if not opened.is_replaced():
                raise


def build(
    recipe: str | os.PathLike[str],
    *,
    only: Sequence[str] = (),
    out: str | os.PathLike[str] | None = None,
    jobs: int | None = None,
    settings: Sequence[str] = (),
    cache: bool = True,
    remote_cache: str | None = None,
    cluster: str | None = None,
) -> dict[str, Bundle]:
    """Build a recipe's targets, or those in `only`, and return each one's bundle.

    The arguments are the options of `tvmpack build`. Each of `settings` is a KEY=VALUE of --set.
    """
    from tvmpack.builder import Builder
    from tvmpack.cache.shared import Cache
    from tvmpack.cluster import machines_at
    from tvmpack.recipe import load_jobs

    only, settings = ([v] if isinstance(v, str) else v for v in (only, settings))
    shared = Cache(cache, remote_cache)
    unresolved: dict[str, TvmpackError] = {}
    resolved = load_jobs(recipe, only, out, settings=settings, failures=unresolved)
    with machines_at(cluster, shared, jobs) as machines:
        results, failures = Builder(shared, jobs, machines).build_all(resolved)
    for failure in [*unresolved.values(), *failures.values()]:
        raise failure
    return {name: built.bundle for name, built in results.items()}
