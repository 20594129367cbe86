"""Choose a worker for each job, send it the inputs, and check what comes back."""

from __future__ import annotations

import os
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tvmpack.builder import Report, check_with
from tvmpack.cache import hub
from tvmpack.cache.key import CPU
from tvmpack.cache.lookup import Lookup
from tvmpack.cache.shared import Cache
from tvmpack.cluster import errands
from tvmpack.cluster.parcel import Parcel, pack
from tvmpack.errors import InputError, ToolchainError, TvmpackError
from tvmpack.job import Job
from tvmpack.machine import usable_cores
from tvmpack.reads import ALL_VARIABLES, Reads
from tvmpack.toolchain.driver import Driver

_ATTEMPTS = 3
_POLL_SECONDS = 0.25
_SECONDS_TO_CONNECT, _SECONDS_FOR_A_WORKER = 10, 60


class _LostError(Exception):
    """A worker went away, or could not do its part."""


@dataclass(frozen=True)
class _Worker:
    address: str
    call: Callable[..., Any]

    def upload(self, paths: Mapping[str, str | Path]) -> None:
        """By their digests."""
        for digest in self.call(errands.missing, list(paths)):
            token, is_last = os.urandom(8).hex(), False
            with open(paths[digest], "rb") as file:
                while not is_last:
                    chunk = file.read(errands.CHUNK_BYTES)
                    is_last = len(chunk) < errands.CHUNK_BYTES
                    self.call(errands.receive, digest, token, chunk, is_last)

    def download(self, digest: str, destination: Path) -> bool:
        with destination.open("wb") as file:
            while file.write(self.call(errands.send, digest, file.tell())) == errands.CHUNK_BYTES:
                pass
        return True


class Cluster:
    """It connects only when a job is not in the cache."""

    def __init__(self, address: str, cache: Cache, cores: int | None) -> None:
        self._address, self._cache = address, cache
        self._client: Any = None
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._local_slots = threading.Semaphore(cores or usable_cores())
        self._busy: Counter[str] = Counter()
        self._versions: dict[str, str] = {}  # for each worker, how they differ from ours
        self._reads: dict[Hashable, Reads] = {}
        self._reading: dict[Hashable, threading.Lock] = defaultdict(threading.Lock)

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *error: object) -> None:
        if self._client:
            self._client.close()

    def stop(self) -> None:
        self._stopped.set()

    def build(self, job: Job, lookup: Lookup, report: Report) -> str | None:
        self._connect()
        report("finding its inputs")
        job = hub.downloaded(job)
        reads = self._inputs(job)
        if reads.unrepeatable or ALL_VARIABLES in reads.variables:
            reason = min(reads.unrepeatable, default="the recipe's Python reads every variable")
            self._cache.warn(f'target "{job.target_name}" is built here, since {reason}')
            return None
        parcel = pack(job, lookup, reads, use_cache=bool(self._cache.store))
        refused: dict[str, str] = {}
        losses: list[str] = []
        while len(losses) < _ATTEMPTS:
            with self._worker(refused, report) as worker:
                if worker is None:
                    self._require_other_cpus(job, refused)
                    return None
                try:
                    if reason := self._build_on(worker, parcel, lookup, reads, report):
                        refused[worker.address] = reason
                        self._cache.warn(f"the worker {worker.address} is refused: {reason}")
                        continue
                    return f"built on {worker.address}"
                except _LostError as loss:
                    losses.append(f"{worker.address}: {loss}")
                    report(f"lost the worker {losses[-1]}")
        raise ToolchainError(
            f'target "{job.target_name}" was lost on a worker {_ATTEMPTS} times',
            detail="\n".join(losses),
            remedy="Check the workers' logs, memory and disks, or build without --cluster.",
        )

    def run(
        self, task: str, files: Mapping[Path, str], errand: tuple[Any, ...], report: Report
    ) -> Any:
        """Call a function on a worker that has been sent these files, which come with digests.

        The function gives a text if that worker is unfit, and then another is asked.
        """
        self._connect()
        refused: dict[str, str] = {}
        losses: list[str] = []
        while len(losses) < _ATTEMPTS:
            with self._worker(refused, report) as worker:
                if worker is None:
                    break
                try:
                    if not (result := self._other_versions(worker)):
                        worker.upload({digest: path for path, digest in files.items()})
                        result = worker.call(*errand)
                    if not isinstance(result, str):
                        return result
                    refused[worker.address] = result
                    self._cache.warn(f"the worker {worker.address} is refused: {result}")
                except _LostError as loss:
                    losses.append(f"{worker.address}: {loss}")
                    report(f"lost the worker {losses[-1]}")
        raise ToolchainError(
            f"no worker of {self._address} could {task}",
            detail="\n".join([*(f"{name}: {why}" for name, why in refused.items()), *losses]),
            remedy="Start workers with this machine's packages, on machines that suit the target.",
        )

    def _build_on(
        self, worker: _Worker, parcel: Parcel, lookup: Lookup, reads: Reads, report: Report
    ) -> str:
        """Why the worker is refused, if it is."""
        if reason := self._other_versions(worker):
            return reason
        report(f"sending its inputs to {worker.address}")
        worker.upload({digest: path for path, (digest, _) in parcel.files.items()})
        report(f"building on {worker.address}")
        result = worker.call(errands.build, parcel)
        if isinstance(result, ToolchainError):
            return str(result)
        if isinstance(result, TvmpackError):
            raise result
        if isinstance(result, errands.Unfit):
            return _differing(result.differences)
        if result.record.is_tied:
            return "the bundle holds the path of the recipe's folder, which is another one there"
        # If the worker found all that it read as it is here, it made what we would have made.
        own = lookup.facts.found(reads)
        found = {kind: {**own[kind], **values} for kind, values in result.record.found.items()}
        record = replace(result.record, key=lookup.key.digest, found=found)
        if differences := [what for what, _ in lookup.facts.differences(record)]:
            return _differing(differences)
        report(f"fetching its bundle from {worker.address}")
        if not lookup.adopt(record, result.not_kept, worker):
            raise _LostError("the bundle arrived damaged")
        return ""

    def _other_versions(self, worker: _Worker) -> str:
        if worker.address not in self._versions:
            try:
                theirs = worker.call(errands.versions)
            except _LostError as loss:
                if worker.address not in self._threads():
                    raise
                return f"it cannot run tvmpack ({loss})"
            names = [name for name, value in self._cache.tools.items() if theirs.get(name) != value]
            self._versions[worker.address] = _differing([f"the version of {n}" for n in names])
        return self._versions[worker.address]

    def _require_other_cpus(self, job: Job, refused: dict[str, str]) -> None:
        """A native target is for this machine, which is no fault of a worker's."""
        if _differing([CPU]) not in refused.values():
            raise ToolchainError(
                f'no worker of {self._address} can build target "{job.target_name}"',
                detail="\n".join(f"{address}: {reason}" for address, reason in refused.items()),
                remedy="Start workers that have the same packages and compilers as this machine.",
            )
        self._cache.warn(f'target "{job.target_name}" is built here, since it is for this CPU')

    def _inputs(self, job: Job) -> Reads:
        """Only reading the models tells which files they need. Most targets need the same."""
        driver_matters = job.offloads or job.toolchain.cc or job.toolchain.env_script
        alike = (repr(job.entries), job.toolchain, job.target_name if driver_matters else None)
        with self._lock:
            lock = self._reading[alike]
        with lock:
            if alike not in self._reads:
                with self._local_slots, tempfile.TemporaryDirectory(prefix="tvmpack-") as work:
                    driver = Driver.for_job(job, Path(work))
                    check_with(job, driver)
                    self._reads[alike] = driver.reads
            return self._reads[alike]

    def _connect(self) -> None:
        with self._lock:
            if self._client:
                return
            try:
                from distributed import Client
            except ImportError:
                remedy = 'Run pip install "tvmpack[cluster]".'
                raise ToolchainError("--cluster needs Dask", remedy=remedy) from None
            try:
                options = {"timeout": _SECONDS_TO_CONNECT, "set_as_default": False}
                self._client = Client(self._address, **options)
            except (OSError, ValueError, TypeError, RuntimeError) as error:
                raise InputError(
                    f"cannot reach a Dask scheduler at {self._address}",
                    detail=str(error).partition("\n")[0],
                    remedy="Give the address that it prints as it starts, as in tcp://HOST:8786.",
                ) from None

    def _threads(self) -> dict[str, int]:
        """How many jobs each worker takes at once."""
        try:
            if self._client.status == "running":
                return dict(self._client.nthreads())
        except Exception:  # Dask raises from several hierarchies
            pass
        remedy = "Start it again, or build without --cluster."
        raise ToolchainError(f"the Dask scheduler at {self._address} has gone", remedy=remedy)

    @contextmanager
    def _worker(self, refused: dict[str, str], report: Report) -> Iterator[_Worker | None]:
        """The least busy one, once it has a free thread. None if there is none to wait for."""
        address, alone_since = None, None
        while address is None:
            threads = self._threads()
            usable = {name: count for name, count in threads.items() if name not in refused}
            if usable:
                alone_since = None
            elif threads or time.time() - (alone_since or time.time()) > _SECONDS_FOR_A_WORKER:
                yield None
                return
            elif alone_since is None:
                alone_since = time.time()
                report("waiting for a worker")
            with self._lock:
                free = [name for name, count in usable.items() if self._busy[name] < count]
                if address := min(free, key=self._busy.__getitem__, default=None):
                    self._busy[address] += 1
            self._pause(0 if address else _POLL_SECONDS)
        try:
            yield _Worker(address, lambda *task: self._call(address, *task))
        finally:
            with self._lock:
                self._busy[address] -= 1

    def _call(self, address: str, function: Callable[..., Any], *args: Any) -> Any:
        """A task is tied to the worker that has its files, so Dask would wait for that for ever."""
        future = self._client.submit(function, *args, workers=[address], pure=False)
        done = threading.Event()
        future.add_done_callback(lambda _: done.set())
        try:
            while not done.wait(_POLL_SECONDS):
                self._pause(0)
                if address not in self._threads():
                    raise _LostError("it went away")
            return future.result(timeout=_SECONDS_FOR_A_WORKER)
        except (TvmpackError, _LostError):
            raise
        except Exception as error:  # whatever the worker raised
            raise _LostError(f"{type(error).__name__}: {error}".partition("\n")[0]) from None
        finally:
            future.release()

    def _pause(self, seconds: float) -> None:
        if self._stopped.wait(seconds):
            raise InputError("the build was stopped")


def _differing(names: list[str]) -> str:
    shown = ", ".join(names[:5]) + ", ..." * (len(names) > 5)
    return f"it differs from this machine in {shown}" if names else ""
