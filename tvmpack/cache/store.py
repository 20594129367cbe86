"""The cache's folder. Whatever is read from it is checked by its hash.

blobs/DIGEST        a file of a bundle, or an input on a cluster's worker
jobs/KEY/DIGEST     a record: what one build of a job read, and the blobs that it made
kernels/KEY         one kernel's machine code
notes/KEY           what only this machine knows, such as a large file's digest or a lowered entry
"""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from tvmpack import machine, whole_file
from tvmpack.cache import LAYOUT
from tvmpack.machine import cache_folder


class Store:
    def __init__(self) -> None:
        self.root = Path(cache_folder(), LAYOUT)

    def get(self, name: str) -> bytes | None:
        try:
            content = unsealed(name, (self.root / name).read_bytes())
        except OSError:
            return None
        self.mark_used(name)
        return content

    def put(self, name: str, content: bytes) -> None:
        whole_file.write(self.root / name, sealed(name, content))

    def items(self, folder: str) -> Iterator[tuple[str, bytes]]:
        """The latest first."""
        paths = [path for path in (self.root / folder).glob("*") if path.name[0] != "."]
        for path in sorted(paths, key=lambda p: machine.signature(str(p))[4:], reverse=True):
            name = f"{folder}/{path.name}"
            with suppress(OSError):
                if content := unsealed(name, path.read_bytes()):
                    yield name, content

    def blob(self, digest: str) -> Path:
        return self.root / "blobs" / digest

    def add_blob(self, digest: str, source: Path, check: Callable[[], None] = lambda: None) -> None:
        """A copy and never a link, since a bundle's owner may write to it. `check` may raise."""
        with whole_file.replacing(self.blob(digest)) as partial:
            shutil.copyfile(source, partial)
            check()

    def keeps(self, digest: str, source: Path) -> bool:
        """Whether it has a blob of that name and the file's size."""
        self.mark_used(f"blobs/{digest}")
        return machine.signature(str(self.blob(digest)))[3:4] == [source.stat().st_size]

    def download(self, digest: str, destination: Path) -> bool:
        """False if the blob is missing. Its caller checks the copy."""
        if not os.access(self.blob(digest), os.R_OK) or not self.blob(digest).is_file():
            return False
        try:
            shutil.copyfile(self.blob(digest), destination)
        except FileNotFoundError:  # it has just been pruned
            return False
        self.mark_used(f"blobs/{digest}")
        return True

    def mark_used(self, name: str) -> None:
        with suppress(OSError):
            os.utime(self.root / name)


def sealed(name: str, content: bytes) -> bytes:
    """The hash covers the name too, so that no item can pass for another."""
    return hashlib.sha256(name.encode() + b"\0" + content).digest() + content


def unsealed(name: str, item: bytes) -> bytes | None:
    """None for one that is damaged."""
    return item[32:] if sealed(name, item[32:]) == item else None
