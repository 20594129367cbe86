"""Read the commonest remote caches without fsspec, whose import takes longer than a hit.

Each has those of fsspec's methods that `remote` reads with. If one fails, fsspec is asked instead.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_PART_BYTES, _CONNECTIONS = 32 << 20, 8
_KEYS = {
    "access_key_id": ["AWS_ACCESS_KEY_ID"],
    "secret_access_key": ["AWS_SECRET_ACCESS_KEY"],
    "session_token": ["AWS_SESSION_TOKEN"],
    "region": ["AWS_REGION", "AWS_DEFAULT_REGION"],
    "endpoint": ["FSSPEC_S3_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"],
}
# With any of these, only the AWS tools can tell which server and account are meant.
_OTHER_SETTINGS = re.compile(r"FSSPEC_(?!S3_ENDPOINT_URL$)|AWS_((DEFAULT_)?PROFILE|USE_|IGNORE_)")


def is_folder(url: str) -> bool:
    return not re.search("://|::|^~|^(file|local):", url)


def reader(url: str) -> tuple[Any, str] | None:
    """With the path that the URL has in it."""
    if is_folder(url):
        return _Folder(), url
    if (found := re.fullmatch(r"s3://([\w.-]+)/?([\w./-]*)", url)) and (settings := _settings()):
        return _Bucket(found[1], settings), found[2]
    return None


class _Folder:
    def ls(self, path: str, detail: bool) -> list[str]:
        return os.listdir(path)

    def cat_ranges(self, paths: Sequence[str], starts: None, ends: None) -> list[bytes | None]:
        return [Path(path).read_bytes() if self.exists(path) else None for path in paths]

    def exists(self, path: str) -> bool:
        with suppress(FileNotFoundError):
            return bool(os.stat(path))
        return False

    def get_file(self, path: str, destination: str) -> None:
        shutil.copyfile(path, destination)


def _settings() -> dict[str, str] | None:
    """Those of S3, if the environment alone gives them all, as it does in most pipelines."""
    values = {key: [*filter(None, map(os.environ.get, names))] for key, names in _KEYS.items()}
    settings = {key: found[0] for key, found in values.items() if found}
    files = [os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"), "~/.config/fsspec"]
    has_files = any(os.path.exists(os.path.expanduser(f)) and f != os.devnull for f in files)
    is_whole = settings.keys() >= {"access_key_id", "secret_access_key", "region"}
    is_plain = is_whole and not has_files and not any(map(_OTHER_SETTINGS.match, os.environ))
    if "AWS_CA_BUNDLE" in os.environ and not settings.get("endpoint", "").startswith("http://"):
        return None  # obstore would trust the system's authorities too
    return settings if is_plain and find_spec("obstore") else None


class _Bucket:
    def __init__(self, name: str, settings: Any) -> None:
        from obstore.store import S3Store

        limits: Any = {"connect_timeout": timedelta(seconds=5), "timeout": timedelta(seconds=60)}
        limits["allow_http"] = settings.get("endpoint", "").startswith("http://")
        self._store = S3Store(
            name, config=settings, client_options=limits, retry_config={"max_retries": 0}
        )

    def ls(self, path: str, detail: bool) -> list[str]:
        return [item["path"] for item in self._store.list_with_delimiter(path)["objects"]]

    def cat_ranges(self, paths: Sequence[str], starts: None, ends: None) -> list[bytes | None]:
        def content(path: str) -> bytes | None:
            with suppress(FileNotFoundError):
                return bytes(self._store.get(path).bytes())
            return None

        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            return list(pool.map(content, paths))

    def exists(self, path: str) -> bool:
        with suppress(FileNotFoundError):
            return bool(self._store.head(path))
        return False

    def get_file(self, path: str, destination: str) -> None:
        """In parts, since S3 limits the speed of each connection."""

        def fetch(start: int) -> None:
            options: Any = {"range": (start, min(start + _PART_BYTES, size))}
            with open(destination, "r+b") as file:
                file.seek(start)
                file.writelines(self._store.get(path, options=options).stream(1 << 20))

        size = self._store.head(path)["size"]
        Path(destination).write_bytes(b"")
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            list(pool.map(fetch, range(0, size, _PART_BYTES)))
