"""A cache that machines share, through fsspec. It is laid out as the local one is."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from tvmpack.cache import LAYOUT, direct
from tvmpack.cache.store import sealed, unsealed

_Result = TypeVar("_Result")
# The client's own limits would keep a build waiting for many minutes.
_S3_LIMITS = {"connect_timeout": 5, "read_timeout": 30, "retries": {"total_max_attempts": 2}}


class Remote:
    """Its first failure is a warning, and from then on it does nothing."""

    def __init__(self, url: str, warn: Callable[[str], None]) -> None:
        self._url, self._warn = url, warn
        self._lock = threading.Lock()
        self._opened: tuple[Any, str] | None = None
        self._failed: set[str] = set()

    @property
    def is_folder(self) -> bool:
        return direct.is_folder(self._url)

    def connect(self) -> None:
        """Ahead of its first use, since fsspec and its back ends are slow to import."""
        self._read(lambda system, root: None, None)

    def items(self, folder: str) -> list[bytes]:
        paths: list[str] = self._read(lambda fs, root: fs.ls(f"{root}/{folder}", detail=False), [])
        names = [name for name in map(os.path.basename, paths) if name[:1] not in "."]
        return [*self.get([f"{folder}/{name}" for name in names]).values()]

    def get(self, names: Sequence[str]) -> dict[str, bytes]:
        def read(system: Any, root: str) -> dict[str, bytes]:
            found = {}
            items = system.cat_ranges([f"{root}/{name}" for name in names], None, None)
            for name, item in zip(names, items, strict=False):
                if isinstance(item, Exception) and not isinstance(item, FileNotFoundError):
                    raise item
                if isinstance(item, bytes) and (content := unsealed(name, item)) is not None:
                    found[name] = content
            return found

        return self._read(read, {}) if names else {}

    def put(self, items: Mapping[str, bytes]) -> None:
        with self._trying("write") as (system, root):
            whole = {f"{root}/{name}": sealed(name, content) for name, content in items.items()}
            if system and system.async_impl:
                system.pipe(whole)
            elif system:
                for path, content in whole.items():
                    with _whole(system, path) as partial:
                        system.pipe_file(partial, content)

    def has(self, name: str) -> bool:
        return self._read(lambda system, root: bool(system.exists(f"{root}/{name}")), False)

    def download(self, digest: str, destination: Path) -> bool:
        """False if the blob cannot be had. Its caller checks the copy."""

        def read(system: Any, root: str) -> bool:
            system.get_file(f"{root}/blobs/{digest}", str(destination))
            return True

        return self._read(read, False)

    def upload(self, digest: str, source: Path) -> None:
        with self._trying("write") as (system, root):
            if system:
                with _whole(system, f"{root}/blobs/{digest}") as partial:
                    system.put_file(str(source), partial)

    def _read(self, read: Callable[[Any, str], _Result], missing: _Result) -> _Result:
        try:
            if quick := self._direct:
                return read(quick[0], os.path.join(quick[1], LAYOUT))
        except FileNotFoundError:
            return missing
        except Exception:  # fsspec may know better, and else says what is wrong
            self._direct = None
        with self._trying("read") as (system, root):
            if system:
                return read(system, root)
        return missing

    @cached_property
    def _direct(self) -> tuple[Any, str] | None:
        return direct.reader(self._url)

    @contextmanager
    def _trying(self, action: str) -> Iterator[tuple[Any, str]]:
        """Gives no file system once it has failed. One that may only be read is still read."""
        opened: tuple[Any, str] = (None, "")
        with self._lock:
            try:
                if not self._failed & {"read", action}:
                    opened = self._opened = self._opened or self._open()
            except Exception as error:  # each of fsspec's back ends has its own
                self._fail("read", error)
        try:
            yield opened
        except Exception as error:
            if action == "write" or not isinstance(error, FileNotFoundError):
                with self._lock:
                    self._fail(action, error)

    def _open(self) -> tuple[Any, str]:
        from fsspec import config, url_to_fs

        options: dict[str, Any] = {"use_listings_cache": False}
        is_s3 = self._url.startswith(("s3://", "s3a://"))
        if is_s3:
            own = config.conf.get("s3", {}).get("config_kwargs", {})
            options["config_kwargs"] = {**_S3_LIMITS, **own}
        try:
            system, root = url_to_fs(self._url, **options)
        except ImportError as error:
            raise ImportError('run pip install "tvmpack[s3]"' if is_s3 else error) from None
        if is_s3:
            system.retries = 1
        return system, f"{root.rstrip('/')}/{LAYOUT}"

    def _fail(self, action: str, error: Exception) -> None:
        if not self._failed & {"read", action}:
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            text = f"cannot {action} the remote cache {self._url}, so the build goes on: {reason}"
            self._warn(re.sub(r"(?<=://)[^/@ ]+@", "", text))
        self._failed.add(action)


@contextmanager
def _whole(system: Any, path: str) -> Iterator[str]:
    """The name to write to. An object store shows nothing until a file is whole; a folder does."""
    if system.async_impl:
        yield path
        return
    folder = os.path.dirname(path)
    system.makedirs(folder, exist_ok=True)
    partial = f"{folder}/.{os.urandom(8).hex()}.partial"
    try:
        yield partial
        system.mv(partial, path)
    finally:
        if system.exists(partial):
            system.rm_file(partial)
