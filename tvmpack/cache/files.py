"""Files by their content, without reading a large one twice."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress

from tvmpack import machine, messages
from tvmpack.cache.store import Store
from tvmpack.machine import Signature, digest_of
from tvmpack.reads import Reads

ABSENT, FOLDER = "absent", "folder"
_LARGE, _PART = 1 << 18, 8 << 20


class Files:
    """It keeps what it has looked at, so that a later run can see that nothing has changed."""

    def __init__(self, store: Store | None) -> None:
        self._store = store
        self._digests: dict[str, str] = {}
        self.seen: dict[str, Signature] = {}
        self.listed: set[str] = set()

    def look(self, path: str) -> Signature:
        found = machine.signature(path)
        self.seen.setdefault(path, found)
        return found

    def digest(self, path: str) -> str:
        found = self.look(path)
        if not found or not found[0]:
            return FOLDER if found else ABSENT
        return self.content(path, found)

    def content(self, path: str, found: Signature) -> str:
        """The digest of a regular file with that signature."""
        known = self._digests.get(repr(found)) or self._recall(found)
        if known:
            return known
        is_settled = machine.is_settled(found)
        try:
            digest = file_digest(path)
        except OSError:
            return "unreadable"
        if is_settled and machine.signature(path) == found:
            self.remember(found, digest)
        return digest

    def derived(self, name: str, sources: Mapping[str, Signature], make: Callable[[], str]) -> str:
        """What `make` gives from those files. An earlier run's answer serves until one changes."""
        if not self._store or not all(map(machine.is_settled, sources.values())):
            return make()
        item, state = f"notes/{digest_of(f'derived {name!r}')}", digest_of(repr(sources))
        known, _, text = (self._store.get(item) or b"").decode().partition(" ")
        if known != state:
            text = make()
            with suppress(OSError):
                self._store.put(item, f"{state} {text}".encode())
        return text

    def names(self, folder: str) -> list[str]:
        self.look(folder)
        self.listed.add(folder)
        try:
            return sorted(name for name in os.listdir(folder) if name != "__pycache__")
        except (OSError, ValueError):
            return []

    def tree(self, path: str) -> list[str]:
        """All the files below it, but for hidden ones."""
        if not os.path.isdir(path):
            return [path]
        return [
            f for name in self.names(path) if name[0] != "." for f in self.tree(f"{path}/{name}")
        ]

    def tree_digest(self, path: str) -> str:
        return digest_of(repr([(file[len(path) :], self.digest(file)) for file in self.tree(path)]))

    def unchanged(self, more: Reads, since: int) -> dict[str, Signature] | None:
        """All that was looked at, here or in `more`. None if any of it changed since that time."""
        for folder in more.listings:
            self.names(folder)
        if any(bool(self.look(path)) != was_there for path, was_there in more.paths.items()):
            return None
        # Of a folder that was not listed, all that matters is that it is one.
        whole = {p: s for p, s in self.seen.items() if any(s[:1]) or p in self.listed}
        if not all(machine.is_older(found, since) for found in whole.values()):
            return None
        return {path: whole.get(path, found[:1]) for path, found in self.seen.items()}

    def remember(self, found: Signature, digest: str) -> None:
        self._digests[repr(found)] = digest
        if self._store and found[3] >= _LARGE:
            with suppress(OSError):
                self._store.put(_item(found), f"{found} {digest}".encode())

    def _recall(self, found: Signature) -> str | None:
        item = self._store.get(_item(found)) if self._store and found[3] >= _LARGE else None
        known, _, digest = (item or b"").decode(errors="replace").rpartition(" ")
        return digest if known == str(found) else None


def _item(found: Signature) -> str:
    return f"notes/{digest_of(f'file {found[1:3]}')}"


def file_digest(path: str | os.PathLike[str], is_whole: Callable[[], bool] = lambda: True) -> str:
    """The file may still be growing, until `is_whole`."""
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        if is_whole() and os.fstat(file.fileno()).st_size < _PART:
            return digest_of(file.read())
        # Large, since each must wait its turn if another thread is running Python.
        [part] = messages.new_buffers([_PART])
        while True:
            was_whole = is_whole()
            while count := file.readinto(part):
                digest.update(part[:count])
            if was_whole:
                return digest.hexdigest()
