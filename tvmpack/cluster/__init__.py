"""Build on a Dask cluster, whose workers share no file system with this machine."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from tvmpack.builder import Elsewhere
from tvmpack.cache.shared import Cache


def machines_at(
    address: str | None, cache: Cache, cores: int | None
) -> AbstractContextManager[Elsewhere | None]:
    """The workers of that Dask scheduler. Without an address there are none."""
    if not address:
        return nullcontext()
    from tvmpack.cluster.client import Cluster

    return Cluster(address, cache, cores)
