"""One job's dealings with the cache: find its bundle, say why there is none, or keep a new one."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from tvmpack import bundle, machine
from tvmpack.cache.facts import Facts
from tvmpack.cache.files import ABSENT, file_digest
from tvmpack.cache.key import Key
from tvmpack.cache.record import Found, Made, Record
from tvmpack.cache.shared import Cache
from tvmpack.cache.store import Store
from tvmpack.job import Job
from tvmpack.machine import Signature, digest_of
from tvmpack.reads import Reads
from tvmpack.toolchain.driver import Driver

_REASONS_SHOWN = 12


class Blobs(Protocol):
    def download(self, digest: str, destination: Path) -> bool: ...


class Lookup:
    def __init__(self, cache: Cache, job: Job, driver: Driver) -> None:
        self._cache, self._job, self._started = cache, job, cache.started
        self.facts = Facts(cache.files, cache.packages, job.folder, driver.environment)
        self.key = Key(job, driver, self.facts, cache.tools)
        self.record: Record | None = None  # of the bundle that is now in place
        self.outputs: dict[str, Signature] = {}
        self.reasons: list[str] = []  # why it had to be built
        self.not_kept: list[str] = []
        self._note = f"notes/{digest_of(f'job {self.facts.folder} {job.name} {job.target_name}')}"
        self.met_damage = False
        self._found: Found = {}
        self._kept: set[str] = set()

    @property
    def inputs(self) -> list[str]:
        assert self.record
        tools = [self._cache.packages.evidence.get(name, []) for name in self._cache.tools]
        found = [*self.key.files, *self.facts.inputs(self.record)]
        # Even before it exists, or the first records would cause no build.
        found += [os.path.normpath(self._job.tuning)] if self._job.tuning else []
        return list(dict.fromkeys([*found, *(file for files in tools for file in files)]))

    @property
    def variables(self) -> list[str]:
        assert self.record
        return list(self.record.found["variables"])

    def fingerprint(self, reads: Reads) -> str:
        """By content alone, so that another machine with the same tools gives the same."""
        values = {value for found in self.facts.found(reads).values() for value in found.values()}
        variables = [value for name, value in self.key.tools.items() if "NVCC_" in name]
        return digest_of(repr([sorted(values - {ABSENT}), variables]))

    def restore(self) -> str | None:
        """Puts a cached bundle in place, and says where it came from."""
        store, remote = self._cache.store, self._cache.remote
        if not store or not self._cache.keeps_bundles:
            self.reasons = ["the cache is not used"]
            return None
        folder = f"jobs/{self.key.digest}"
        for record in self._fitting(content for _, content in store.items(folder)):
            is_there = self._is_in_place(record)
            if is_there or self._install(record, store):
                for name in [record.name, *(f"blobs/{file.digest}" for file in record.made)]:
                    store.mark_used(name)
                if remote and not remote.has(record.name):
                    self._share(record, self._job.out)
                self._write_note()
                return "up to date" if is_there else "from the cache"
        for record in self._fitting(iter(remote.items(folder) if remote else [])):
            if remote and self._install(record, remote):
                self._write_note()
                return "from the remote cache"
        self.reasons = self._explain()
        return None

    def finish(self, staged: Path, reads: Reads) -> None:
        """`staged` is the new bundle, which nothing else can yet see."""
        made, found = tuple(_made(staged)), self.facts.found(reads)
        params, self._found = self._job.files.params, found
        texts = ((staged / file.name).read_bytes() for file in made if file.name != params)
        is_tied = any(map(self.facts.is_mentioned_in, texts))
        came_or_went = [
            path
            for path, was_there in reads.paths.items()
            if was_there == (found["paths"][self.facts.real(path)] == ABSENT)
        ]
        record = Record(self.key.digest, self.facts.folder, is_tied, found, made)
        self._judge(record, sorted(reads.unrepeatable), came_or_went)
        record = self._without_key_files(record)
        self._stamp(record, staged)
        self._keep(record, staged)
        self._share(record, staged)
        self._write_note()

    def keep_file(self, digest: str, path: Path) -> None:
        """A large one of the new bundle, ahead of `finish`."""
        if (store := self._cache.store) and self._cache.keeps_bundles:
            with self._cache.writing():
                self._keep_file(store, digest, path, lambda: None)

    def found_by(self, reads: Reads) -> Found:
        """The part of what `finish` found that these reads account for."""
        own = {kind: set(map(self.facts.real, getattr(reads, kind))) for kind in self._found}
        return {
            kind: {name: value for name, value in values.items() if name in own[kind]}
            for kind, values in self._found.items()
        }

    def adopt(self, record: Record, not_kept: list[str], source: Blobs) -> bool:
        """Puts in place what another machine has just built."""
        self._judge(record, not_kept, [])
        record = self._without_key_files(record)
        if not self._install(record, source):
            return False
        self._share(record, self._job.out)
        self._write_note()
        return True

    def _without_key_files(self, record: Record) -> Record:
        named = set(map(self.facts.real, self.key.files))
        paths = {path: value for path, value in record.found["paths"].items() if path not in named}
        return replace(record, found={**record.found, "paths": paths})

    def _judge(self, record: Record, doubts: list[str], changed: list[str]) -> None:
        """A file's digest is taken at another time than it is read, so it must have stood still."""
        for path in [*self.key.files, *self.facts.inputs(record)]:
            found = machine.signature(path)
            if found != self._cache.files.seen.get(path, found) or not machine.is_older(
                found, self._started
            ):
                changed = [*changed, path]
        self.not_kept = doubts + [f"{self.facts.shown(p)} changed meanwhile" for p in changed[:1]]
        if not self._cache.runs_its_code:
            self.not_kept.append("tvmpack's own code changed while it ran")

    def _install(self, record: Record, source: Blobs) -> bool:
        """False if a part is missing or damaged, and then the old bundle stays."""
        try:
            with bundle.replacing(self._job.out) as staged, ThreadPoolExecutor(4) as background:
                check = self._fetch_all(record, source, staged, background)
                if source is not self._cache.store:
                    self._keep(record, staged, check)
                check()
                self._stamp(record, staged)
        except _DamagedError:
            self.met_damage = True
            return False
        return True

    def _fetch_all(
        self, record: Record, source: Blobs, staged: Path, background: ThreadPoolExecutor
    ) -> Callable[[], None]:
        """Gives the means to wait until the copies have been checked."""
        store, remote = self._cache.store, self._cache.remote
        is_local = source is store or bool(remote and source is remote and remote.is_folder)
        fetched = threading.Event()
        # Such a copy only grows, so that its hash can follow close behind.
        params = [f for f in record.made if is_local and f.name == self._job.files.params]
        checks = [background.submit(_check, file, staged, fetched) for file in params]
        try:
            # A cluster's connection serves one at a time.
            each: Any = background.map if source is remote and not is_local else map
            list(each(lambda file: _fetch(file, source, staged / file.name), record.made))
        finally:
            fetched.set()
        rest = [file for file in record.made if file not in params]
        checks += [background.submit(_check, file, staged, fetched) for file in rest]

        def wait() -> None:
            for check in checks:
                check.result()

        return wait

    def _fitting(self, contents: Iterator[bytes]) -> Iterator[Record]:
        for record in filter(None, map(Record.parse, contents)):
            if record.key == self.key.digest and not any(self.facts.differences(record)):
                yield record

    def _is_in_place(self, record: Record) -> bool:
        signatures = {}
        for file in record.made:
            path = str(self._job.out / file.name)
            signatures[file.name] = found = machine.signature(path)
            if not any(found[:1]) or self._cache.files.content(path, found) != file.digest:
                return False
        try:
            return self._stamp(record, self._job.out, signatures)
        except OSError:  # another user's files, which can still be replaced
            return False

    def _stamp(
        self, record: Record, folder: Path, known: dict[str, Signature] | None = None
    ) -> bool:
        """The files get the time at which the command began, so that Make sees any later edit."""
        self.record = record
        for file in record.made:
            path = str(folder / file.name)
            before = known[file.name] if known else machine.signature(path)
            if not (after := machine.touch(path, self._started, before)):
                return False
            self._cache.files.remember(after, file.digest)
            self.outputs[str(self._job.out / file.name)] = after
        return True

    def _keep(self, record: Record, folder: Path, check: Callable[[], None] = lambda: None) -> None:
        """The files are copied while they are checked, and kept only if `check` returns."""
        if (store := self._cache.store) and self._cache.keeps_bundles and not self.not_kept:
            with self._cache.writing():
                for file in sorted(record.made, key=lambda f: -(folder / f.name).stat().st_size):
                    self._keep_file(store, file.digest, folder / file.name, check)
                check()
                store.put(record.name, record.content)

    def _keep_file(self, store: Store, digest: str, path: Path, check: Callable[[], None]) -> None:
        # One that is there is checked when it is next read, and then made again.
        if (self.met_damage and digest not in self._kept) or not store.keeps(digest, path):
            store.add_blob(digest, path, check)
            self._kept.add(digest)

    def _share(self, record: Record, folder: Path) -> None:
        """The record goes last, so that no other machine finds it without its files."""
        remote = self._cache.remote
        if remote and self._cache.keeps_bundles and not self.not_kept:
            for file in record.made:
                if self.met_damage or not remote.has(f"blobs/{file.digest}"):
                    remote.upload(file.digest, folder / file.name)
            remote.put({record.name: record.content})

    def _write_note(self) -> None:
        """What this checkout last built, for `_explain`."""
        if self._cache.store and self._cache.keeps_bundles and self.record:
            note = {"parts": self.key.parts, "record": self.record.name, "not_kept": self.not_kept}
            with self._cache.writing():
                self._cache.store.put(self._note, json.dumps(note).encode())

    def _explain(self) -> list[str]:
        assert self._cache.store
        content = self._cache.store.get(self._note)
        reasons = ["a part of its cached bundle is missing or damaged"] * self.met_damage
        if content is None:
            return reasons or ["the cache has no earlier build of it from this folder"]
        note, parts = json.loads(content), self.key.parts
        reasons += _changes(note["parts"], parts)
        if record := Record.parse(self._cache.store.get(note["record"]) or b""):
            reasons += map(" ".join, self.facts.differences(record))
        reasons += [f"its last build was not kept: {reason}" for reason in note["not_kept"]]
        if len(reasons) > _REASONS_SHOWN:
            reasons[_REASONS_SHOWN:] = [f"and {len(reasons) - _REASONS_SHOWN} more"]
        return reasons or ["its last build is no longer in the cache"]


class _DamagedError(Exception):
    pass


def _fetch(file: Made, source: Blobs, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not source.download(file.digest, path):
        raise _DamagedError
    mode = path.stat().st_mode & 0o666
    path.chmod(mode | (mode & 0o444) >> 2 if file.is_executable else mode)


def _check(file: Made, folder: Path, fetched: threading.Event) -> None:
    path = folder / file.name
    while not path.exists() and not fetched.wait(0.001):
        pass
    if not path.exists() or file_digest(path, lambda: fetched.wait(0.001)) != file.digest:
        raise _DamagedError


def _changes(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """A part that came or went stands for those inside it."""
    found: dict[str, str] = {}
    for name in {**new, **old}:
        how = "is new" if name not in old else "is gone" if name not in new else "changed"
        outer = [n for n, way in found.items() if way != "changed" and name.startswith(f"{n}.")]
        if old.get(name) != new.get(name) and not outer:
            found[name] = how
    return [f"{name} {how}" for name, how in found.items()]


def _made(folder: Path) -> Iterator[Made]:
    known = bundle.Bundle.open(folder).manifest["files"]
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        name = path.relative_to(folder).as_posix()
        digest = known[name]["sha256"] if name in known else file_digest(path)
        yield Made(name, digest, os.access(path, os.X_OK))
