"""What a Dask worker is asked to do. Files pass through its cache, by their digests."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from tvmpack import worker
from tvmpack.builder import Builder
from tvmpack.cache.files import Files, file_digest
from tvmpack.cache.lookup import Lookup
from tvmpack.cache.packages import Packages
from tvmpack.cache.record import Record
from tvmpack.cache.shared import Cache
from tvmpack.cache.store import Store
from tvmpack.cluster.parcel import Parcel
from tvmpack.errors import TvmpackError
from tvmpack.job import Job
from tvmpack.reads import is_inside
from tvmpack.toolchain.driver import Driver

# Dask warns of a task that is any larger.
CHUNK_BYTES = 8 << 20


@dataclass(frozen=True)
class Finished:
    record: Record  # with the client's paths
    not_kept: list[str]


@dataclass(frozen=True)
class Unfit:
    differences: list[str]  # the parts of the key that the worker's machine gives otherwise


def versions() -> dict[str, str]:
    """It is asked first, so all releases of tvmpack must keep its name and its meaning."""
    return Packages(Files(None)).tools()


def missing(digests: Iterable[str]) -> list[str]:
    """A damaged file counts as missing."""
    store = Store()
    files = Files(store)
    return [digest for digest in digests if files.digest(str(store.blob(digest))) != digest]


def receive(digest: str, token: str, chunk: bytes, is_last: bool) -> None:
    blob = Store().blob(digest)
    partial = blob.with_name(f".{digest}.{token}.partial")
    blob.parent.mkdir(parents=True, exist_ok=True)
    with partial.open("ab") as file:
        file.write(chunk)
    if is_last:
        partial.replace(blob)


def send(digest: str, offset: int) -> bytes:
    with Store().blob(digest).open("rb") as file:
        file.seek(offset)
        return file.read(CHUNK_BYTES)


def build(parcel: Parcel) -> Finished | Unfit | TvmpackError:
    """An error of the job's own is a result: another worker would only repeat it."""
    with tempfile.TemporaryDirectory(prefix="tvmpack-") as temporary:
        root = os.path.realpath(temporary) + "/root"
        _lay_out(parcel, root)
        try:
            result: Finished | Unfit = worker.call(
                f"{__name__}:build_below",
                *(parcel, root),
                report=_stop_if_unwanted,
                environment=parcel.environment_below(root),
                folder=root + parcel.current_folder,
            )
        except TvmpackError as error:
            for part in ("message", "where", "detail", "remedy"):
                setattr(error, part, getattr(error, part).replace(root, ""))
            return error
        return result


def build_below(parcel: Parcel, root: str, report: Callable[[str], None]) -> Finished | Unfit:
    """In a process that has the job's environment and current folder."""
    job = replace(parcel.job_below(root), out=Path(root).with_name("bundle"))
    cache, store = Cache(parcel.use_cache, keeps_bundles=False), Store()
    tools = _tools(cache, job)
    if differences := [n for n in {**parcel.tools, **tools} if parcel.tools.get(n) != tools.get(n)]:
        return Unfit(differences)
    lookup = Builder(cache).build(job, report).lookup
    assert lookup.record
    for file in lookup.record.made:
        store.add_blob(file.digest, job.out / file.name)
    found = {**lookup.record.found, "paths": {**lookup.record.found["paths"], **lookup.key.files}}
    for kind in ("paths", "listings"):
        # Those from below the root come last, and so stand where both name the same path.
        names = sorted(found[kind], key=lambda name: is_inside(name, root))
        found[kind] = {name.removeprefix(root) or "/": found[kind][name] for name in names}
    return Finished(replace(lookup.record, folder=parcel.folder, found=found), lookup.not_kept)


def _tools(cache: Cache, job: Job) -> dict[str, str]:
    with tempfile.TemporaryDirectory(prefix="tvmpack-") as work:
        return Lookup(cache, job, Driver.for_job(job, Path(work))).key.tools


def _lay_out(parcel: Parcel, root: str) -> None:
    store = Store()
    for folder in parcel.folders:
        os.makedirs(root + folder, exist_ok=True)
    for name, (digest, is_executable) in parcel.files.items():
        path = Path(root + name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if not store.download(digest, path) or file_digest(path) != digest:
            raise OSError(f"{name} did not arrive as it was when the build began")
        path.chmod(0o755 if is_executable else 0o644)


def _stop_if_unwanted(step: str) -> None:
    """Dask cannot stop a running task, when its client has gone or has cancelled it."""
    from distributed import get_worker

    own = get_worker()
    task = own.state.tasks.get(own.get_current_task())
    if task is None or task.state == "cancelled":
        raise InterruptedError("the build was cancelled")
