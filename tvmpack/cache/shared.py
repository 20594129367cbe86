"""What the jobs of one command share: the stores, and what is known of the tools."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from tvmpack import machine
from tvmpack.cache import upkeep
from tvmpack.cache.files import Files
from tvmpack.cache.packages import Packages, tvm_variables
from tvmpack.cache.remote import Remote
from tvmpack.cache.store import Store
from tvmpack.machine import IMPORTED
from tvmpack.reads import tidy


class Cache:
    """One that is not `enabled` has no stores. It still notes what a build reads."""

    def __init__(
        self,
        enabled: bool = True,
        remote: str | None = None,
        warn: Callable[[str], None] = lambda text: print(text, file=sys.stderr),
        keeps_bundles: bool = True,
    ) -> None:
        remote = remote or os.environ.get("TVMPACK_REMOTE_CACHE")
        self.keeps_bundles = enabled and keeps_bundles
        self.started = time.time_ns()
        self.store = Store() if enabled else None
        self.remote = Remote(remote, self.warn) if enabled and remote else None
        self.files = Files(self.store)
        self.packages = Packages(self.files)
        self._limit = upkeep.size_limit()
        self._hashing: threading.Thread | None = None
        self.warnings: list[str] = []
        self._print, self._lock = warn, threading.Lock()

    @cached_property
    def tools(self) -> dict[str, str]:
        return self.packages.tools()

    def hash_meanwhile(self, paths: Iterable[Path]) -> None:
        """Models, while this thread goes on with its imports."""
        names = dict.fromkeys(tidy(str(path)) for path in paths if os.path.isfile(path))
        self._hashing = threading.Thread(target=lambda: [*map(self.files.digest, names)])
        self._hashing.daemon = True
        self._hashing.start()

    def prepare(self) -> None:
        """Before the jobs' threads, which would each do the same."""
        assert self.tools
        if self._hashing:
            self._hashing.join()

    def warn(self, text: str) -> None:
        with self._lock:
            if text not in self.warnings:
                self.warnings.append(text)
                self._print(f"warning: {text}")

    @property
    def runs_its_code(self) -> bool:
        """Whether tvmpack's files are those that this process runs, as the keys say they are."""
        self.prepare()
        code = self.packages.evidence["tvmpack"]
        return all(machine.is_older(machine.signature(file), IMPORTED) for file in code)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A full or read-only cache costs only time."""
        try:
            yield
        except OSError as error:
            assert self.store
            reason = error.strerror or error
            self.warn(f"cannot write the cache {self.store.root}, so the build goes on: {reason}")

    def get_kernels(self, keys: Sequence[str]) -> dict[str, bytes]:
        if not self.store:
            return {}
        names = {self._kernel(key): key for key in keys}
        found = {name: item for name in names if (item := self.store.get(name)) is not None}
        if self.remote and (missing := [name for name in names if name not in found]):
            fetched = self.remote.get(missing)
            self._put(fetched)
            found.update(fetched)
        return {names[name]: item for name, item in found.items()}

    def put_kernels(self, kernels: Mapping[str, bytes]) -> None:
        if self.store and kernels and self.runs_its_code:
            items = {self._kernel(key): content for key, content in kernels.items()}
            self._put(items)
            if self.remote:
                self.remote.put(items)

    def keep_within_limit(self) -> None:
        if self.store:
            with self.writing():
                upkeep.prune_if_due(self.store, self._limit)

    def _put(self, items: Mapping[str, bytes]) -> None:
        assert self.store
        with self.writing():
            for name, content in items.items():
                self.store.put(name, content)

    def _kernel(self, key: str) -> str:
        return f"kernels/{machine.digest_of(f'{self.tools} {tvm_variables()} {key}')}"
