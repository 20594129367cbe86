"""Load a bundle's library as its file is now, and unload it once nothing uses it."""

from __future__ import annotations

import _ctypes
import ctypes
import itertools
import weakref
from pathlib import Path

from tvmpack.bundle import Bundle
from tvmpack.errors import COPY_AGAIN, BundleError
from tvmpack.triple import Triple

# For each file that has been loaded, by its path, device and inode.
_numbers: dict[tuple[Path, int, int], int] = {}
_next_number = itertools.count(1)


def load(bundle: Bundle) -> ctypes.CDLL:
    if bundle.triple != Triple.host():
        message = f"{bundle.path} is for {bundle.triple}, but this machine is {Triple.host()}"
        remedy = 'Load it on such a machine, build for this one, or use "tvmpack run".'
        raise BundleError(message, remedy=remedy)
    if bundle.is_static:
        remedy = 'Link it into a program, build it with "library: shared", or use "tvmpack run".'
        raise BundleError(
            f"{bundle.path} is a static library, so it cannot be loaded", remedy=remedy
        )
    path = bundle.whole_library()
    try:
        library = _load_present_file(path)
    except OSError as error:
        message = f"cannot load {path}: {error.strerror or error}"
        raise BundleError(message, remedy=COPY_AGAIN) from None
    if bundle.manifest.get("may_unload") is True and hasattr(_ctypes, "dlclose"):
        weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
    return library


def _load_present_file(path: Path) -> ctypes.CDLL:
    """The loader knows libraries by their paths, so each file gets a spelling of its own. The
    plain one is never used, since another loader may have opened an older file by it."""
    identity = _identity(path)
    number = _numbers.setdefault(identity, next(_next_number))
    detour = "".join(".//" if digit == "0" else "./" for digit in f"{number:b}")
    library = ctypes.CDLL(f"{path.parent}/{detour}{path.name}")
    if _identity(path) != identity:
        _numbers.pop(identity, None)  # its spelling may now stand for the newer file
    return library


def _identity(path: Path) -> tuple[Path, int, int]:
    status = path.stat()
    return path, status.st_dev, status.st_ino
