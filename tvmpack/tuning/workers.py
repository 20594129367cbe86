"""Measure on a Dask worker. The batch goes there as a pack, through the worker's cache."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from tvmpack import machine
from tvmpack.bundle import Bundle
from tvmpack.cache import upkeep
from tvmpack.cache.files import file_digest
from tvmpack.cache.shared import Cache
from tvmpack.cache.store import Store
from tvmpack.cluster.client import Cluster
from tvmpack.errors import BundleError
from tvmpack.job import Job
from tvmpack.triple import Triple
from tvmpack.tuning.meters import Lines, Measurer, run_pack


class OnWorkers:
    def __init__(
        self,
        measurer: Measurer,
        address: str,
        job: Job,
        cache: Cache,
        report: Callable[[str], None],
    ) -> None:
        self._measurer, self._address, self._cache, self._report = measurer, address, cache, report
        self._cpu = machine.cpu() if "native" in job.target.cpus and not job.gpu else None

    def measure(self, bundle: Bundle, plan: bytes) -> Lines:
        paths = {path: file_digest(path) for path in self._measurer.complete(bundle, plan)}
        files = {path.name: digest for path, digest in paths.items()}
        errand = (measure_here, files, str(bundle.triple), self._cpu)
        with Cluster(self._address, self._cache, None) as cluster:
            lines: list[str] = cluster.run("measure the candidates", paths, errand, self._report)
        yield from lines


def measure_here(files: Mapping[str, str], triple: str, cpu: str | None) -> list[str] | str:
    """On the worker: the program's lines, or why it is unfit. The first file is the program."""
    if triple != str(Triple.host()):
        return f"it is {Triple.host()}, but the target is {triple}"
    if cpu not in (None, machine.cpu()):
        return "the target is native, and it has another CPU than this machine"
    store = Store()
    with tempfile.TemporaryDirectory(prefix="tvmpack-") as work:
        paths = [Path(work, name) for name in files]
        for path, digest in zip(paths, files.values(), strict=True):
            if not store.download(digest, path) or file_digest(path) != digest:
                raise OSError(f"{path.name} did not arrive whole")
        paths[0].chmod(0o755)
        try:
            return list(run_pack(paths[0]))
        except BundleError as error:
            return error.detail.strip() or error.message
        finally:
            upkeep.prune_if_due(store, upkeep.size_limit())
