"""One build from top to bottom: Job, then the cache, else Program and objects, then Bundle."""

from __future__ import annotations

import math
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from tvmpack import bundle, tuning_use, worker
from tvmpack.bundle import Bundle
from tvmpack.cache import ASIDE, hub
from tvmpack.cache.entries import Entries
from tvmpack.cache.lookup import Lookup
from tvmpack.cache.own_code import OwnCode
from tvmpack.cache.shared import Cache
from tvmpack.errors import InputError, TvmpackError
from tvmpack.job import Job
from tvmpack.machine import usable_cores
from tvmpack.toolchain import bundled
from tvmpack.toolchain.driver import Driver
from tvmpack.toolchain.linker import Linker
from tvmpack.toolchain.probe import probe

# Told a target's name and what is being done for it.
Progress = Callable[[str, str], None]
Report = Callable[[str], None]


@dataclass(frozen=True)
class Built:
    bundle: Bundle
    lookup: Lookup  # what it read, and why it was built
    how: str  # "built", "up to date", "from the cache" and the like
    kernels: tuple[int, int] = (0, 0)  # how many came from the cache, and how many were compiled
    # Whether only a program or a server can tell that it is still up to date.
    asks_outside: bool = False


class Elsewhere(Protocol):
    """Other machines, which are offered each job that is not in the cache."""

    def build(self, job: Job, lookup: Lookup, report: Report) -> str | None:
        """Says where the bundle was built. None if only this machine can build it."""

    def stop(self) -> None: ...


class Builder:
    """`cores` is both how many jobs run at once, and how many cores they share."""

    def __init__(self, cache: Cache, cores: int | None = None, cluster: Elsewhere | None = None):
        self._cache, self._cluster = cache, cluster
        self._cores = cores or usable_cores()
        self._slots = threading.Semaphore(self._cores)
        self._compiling: set[Path] = set()

    def build_all(
        self, jobs: Sequence[Job], progress: Progress = lambda target, step: None
    ) -> tuple[dict[str, Built], dict[str, TvmpackError]]:
        """Each target's result or failure. One failure does not stop the others."""
        results, failures = {}, {}
        self._cache.prepare()
        with ThreadPoolExecutor(max(len(jobs), 1) if self._cluster else self._cores) as pool:
            futures = {
                job.target_name: pool.submit(self.build, job, partial(progress, job.target_name))
                for job in jobs
            }
            try:
                for name, future in futures.items():
                    try:
                        results[name] = future.result()
                    except TvmpackError as error:
                        failures[name] = error
            except (KeyboardInterrupt, SystemExit):
                pool.shutdown(wait=False, cancel_futures=True)
                if self._cluster:
                    self._cluster.stop()
                worker.stop_all(futures.values())
                raise
        uses = {name: built.bundle.manifest.get("tuning") for name, built in results.items()}
        for warning in tuning_use.warnings({name: use for name, use in uses.items() if use}):
            self._cache.warn(warning)
        for job in jobs:
            if warning := job.files.header_warning():
                self._cache.warn(warning)
        return results, failures

    def build(self, job: Job, report: Report) -> Built:
        with _writing(job), tempfile.TemporaryDirectory(prefix="tvmpack-") as temporary:
            bundle.check_replaceable(job.out)
            driver = Driver.for_job(job, Path(temporary), use_cache=bool(self._cache.store))
            pinned = hub.pinned(job)
            with ThreadPoolExecutor(1) as background:  # while the models are hashed
                if self._cache.remote:
                    background.submit(self._cache.remote.connect)
                lookup, kernels = Lookup(self._cache, pinned, driver), (0, 0)
            if how := lookup.restore():
                report(how)
            elif not (self._cluster and (how := self._cluster.build(pinned, lookup, report))):
                with self._slots:
                    how, kernels = "built", self._build_here(pinned, driver, lookup, report)
        if how != "up to date":
            self._cache.keep_within_limit()
        report("done")
        asks_outside = pinned != job or bool(job.toolchain.env_script)
        return Built(Bundle.open(job.out), lookup, how, kernels, asks_outside)

    def _build_here(
        self, job: Job, driver: Driver, lookup: Lookup, report: Report
    ) -> tuple[int, int]:
        linker, found, made = Linker(driver), dict[str, bytes](), dict[str, bytes]()

        def answer(request: str, value: Any) -> Any:
            if request == "cached":
                found.update(own := self._cache.get_kernels(value))
                return own
            if request == "keep":
                return made.update([value])
            if request == "fingerprint":
                return lookup.fingerprint(value)
            if request == "entries":
                return lowered.result()
            if request == "takes params":
                return True
            if request == "entry":
                return entries.add(*value)
            return math.ceil(self._cores / len(self._compiling))

        if driver.is_customised:
            probe(linker, with_cxx=bool(job.toolchain.cxx))
        self._compiling.add(driver.work)
        with ThreadPoolExecutor(1) as background:
            entries = Entries(self._cache, job, lookup)
            lowered = background.submit(entries.find)
            background.submit(_prepare, linker)
            try:
                program, objects = worker.call(
                    "compile_job",
                    job,
                    driver.work,
                    report=report,
                    answer=answer,
                    reads=driver.reads,
                )
            finally:
                self._compiling.remove(driver.work)
                self._cache.put_kernels(made)
        from tvmpack.assemble import write_bundle
        from tvmpack.emit import handover

        with bundle.replacing(job.out) as folder:
            own_code = OwnCode(linker, self._cache, lookup.key.tools)
            program = entries.complete(handover.read(program, driver.work), driver.reads)
            layout = write_bundle(
                job, program, objects, linker, own_code, folder, report, lookup.keep_file
            )
            driver.reads.forget_inside(str(driver.work))
            hub.forget_downloads(job, driver.reads)
            lookup.finish(folder, driver.reads)
            entries.keep(program.weights, layout.offsets)
        return _kernels_in(found), _kernels_in(made)


def _kernels_in(keys: Iterable[str]) -> int:
    return sum(not key.startswith(ASIDE) for key in keys)


def _prepare(linker: Linker) -> None:
    """What linking will need, while there is nothing to link yet. A cache hit needs none of it."""
    import tvmpack.assemble
    import tvmpack.toolchain.binaries.elf  # noqa: F401

    driver = linker.driver
    mark = bundled.stubs_mark(driver.cc, driver.environment)
    if not driver.is_customised and not mark.exists():
        probe(linker)  # it makes the stubs of libc
        mark.touch()


@contextmanager
def _writing(job: Job) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f'cannot write the bundle for target "{job.target_name}": {error.strerror or error}',
            where=str(error.filename or job.out),
            remedy="Check the folder's permissions and free space, or choose another with --out.",
        ) from error


def build_job(job: Job, report: Report, use_cache: bool = True) -> Bundle:
    return Builder(Cache(use_cache)).build(job, report).bundle


def check_job(job: Job) -> None:
    """Everything that can be found wrong without compiling a kernel."""
    with tempfile.TemporaryDirectory(prefix="tvmpack-") as temporary:
        check_with(job, Driver.for_job(job, Path(temporary)))


def check_with(job: Job, driver: Driver) -> None:
    """It reads all of the user's files that a build does, and notes them in `driver.reads`."""
    from tvmpack.toolchain import vendor

    linker = Linker(driver)
    probe(linker, with_cxx=bool(job.toolchain.cxx))
    regions = worker.call("check_job", job, reads=driver.reads)
    vendor.build_parts(job, linker, {f"region{i}": r for i, r in enumerate(regions)})
