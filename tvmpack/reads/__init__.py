"""What a build really read, as it was noted while the build ran.

`watch` and `named_files` note that for Python, and `commands` and `scripts` for other programs.
"""

from __future__ import annotations

import os
import re
import sys
from dataclasses import dataclass, field
from functools import cache

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_NO_FILES = re.compile(r"/(proc|sys|dev(?!/shm))(/|$)")
# Among the variables, these stand for the list of their names, and for the current folder.
ALL_VARIABLES, CURRENT_FOLDER = "", "."


@dataclass
class Reads:
    # Absolute, and with whether each was there. One that was only looked for counts too: if it
    # appears, it may be found in place of another.
    paths: dict[str, bool] = field(default_factory=dict)
    listings: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    programs: set[str] = field(default_factory=set)  # looked up on PATH
    packages: set[str] = field(default_factory=set)  # by their top-level modules
    # Why the same reads need not give the same result again.
    unrepeatable: set[str] = field(default_factory=set)

    def add_path(self, path: str) -> None:
        if path in self.paths or is_inside(path, PACKAGE) or _NO_FILES.match(path):
            return
        if package := installed_package(path):
            self.packages.add(package)
        elif not is_standard(path):
            self.paths[path] = os.access(path, os.F_OK)

    def update(self, other: Reads) -> None:
        for name, found in vars(other).items():
            getattr(self, name).update(found)

    def forget_inside(self, folder: str) -> None:
        self.paths = {p: found for p, found in self.paths.items() if not is_inside(p, folder)}
        self.listings = {path for path in self.listings if not is_inside(path, folder)}


def is_inside(path: str, *folders: str) -> bool:
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


def is_standard(path: str) -> bool:
    return is_inside(path, _STANDARD_LIBRARY) and not is_inside(path, *site_folders())


@cache
def site_folders() -> tuple[str, ...]:
    return tuple(p for p in sys.path if os.path.basename(p) in ("site-packages", "dist-packages"))


def installed_package(path: str) -> str | None:
    """The top-level module of the installed package that holds the file."""
    for folder in site_folders():
        if path.startswith(folder + "/"):
            name = path[len(folder) + 1 :].partition("/")[0].partition(".")[0]
            return name.partition("-")[0] or None
    return None


def tidy(path: str) -> str:
    """Without "." and "..", unless a symbolic link gives those another meaning."""
    plain = os.path.normpath(path)
    if "/.." not in path or os.path.realpath(plain) == os.path.realpath(path):
        return plain
    return os.path.realpath(path)
