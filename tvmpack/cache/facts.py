"""What a build's reads find on this machine now, and whether an earlier build found the same."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from tvmpack.cache.files import ABSENT, Files
from tvmpack.cache.packages import Packages
from tvmpack.cache.record import Found, Record
from tvmpack.machine import digest_of
from tvmpack.reads import ALL_VARIABLES, CURRENT_FOLDER, Reads, is_inside, tidy
from tvmpack.reads.scripts import SHELL_VARIABLES

_SPECIAL = {ALL_VARIABLES: "the list of variables", CURRENT_FOLDER: "the current folder"}
_WORDS = {
    "paths": "the file {}",
    "listings": "the list of files in {}",
    "variables": "the variable {}",
    "programs": "the program {}",
    "packages": "the package {}",
}


class Facts:
    """For one job. `environment` is that of its toolchain."""

    def __init__(
        self, files: Files, packages: Packages, folder: Path, environment: Mapping[str, str]
    ) -> None:
        self.files, self._packages = files, packages
        self._environments = (os.environ, environment)
        self._spelt, self.folder = tidy(str(folder)), os.path.realpath(folder)
        spellings = sorted({str(folder), self._spelt, self.folder} - {"/"}, key=len, reverse=True)
        self._mention = re.compile(f"({'|'.join(map(re.escape, spellings or ['//']))})(?![\\w.-])")
        self._finders: dict[str, Callable[[str], str]] = {
            "paths": files.digest,
            "listings": self._listing,
            "variables": self._variable,
            "programs": lambda name: digest_of(repr([*map(files.digest, self._programs(name))])),
            "packages": self._package,
        }

    def portable(self, text: str) -> str:
        """With the recipe's folder as "{folder}", so that another checkout gives the same."""
        return self._mention.sub("{folder}", text)

    def shown(self, text: str) -> str:
        return self.portable(text).removeprefix("{folder}/").replace("{folder}", ".")

    def is_mentioned_in(self, content: bytes) -> bool:
        return any(os.fsencode(name) in content for name in (self._spelt, self.folder))

    def real(self, path: str) -> str:
        return self.folder + path[len(self._spelt) :] if is_inside(path, self._spelt) else path

    def found(self, reads: Reads) -> Found:
        found = {}
        for kind, find in self._finders.items():
            names = [self.real(n) if n.startswith("/") else n for n in getattr(reads, kind)]
            found[kind] = {name: find(name) for name in sorted(names)}
        return found

    def differences(self, record: Record) -> Iterator[tuple[str, str]]:
        """What differs here from what the record's build found, and how."""
        if record.is_tied and record.folder != self.folder:
            yield "the recipe's folder, which the bundle names,", "changed"
        for kind, values in record.found.items():
            for name, value in values.items():
                for place in self._places(kind, name, record):
                    if (now := self._finders[kind](place)) != value:
                        how = "is new" if value == ABSENT else "changed"
                        how = "is gone" if now == ABSENT else how
                        yield _SPECIAL.get(name) or _WORDS[kind].format(self.shown(place)), how

    def inputs(self, record: Record) -> list[str]:
        """The files and folders that a build reads here, if the record fits."""
        found = record.found
        paths = [p for name in found["paths"] for p in self._places("paths", name, record)[:1]]
        paths += [path for name in found["programs"] for path in self._programs(name)]
        paths += [path for name in found["packages"] for path in self._evidence(name)]
        folders = [p for n in found["listings"] for p in self._places("listings", n, record)[:1]]
        return [*filter(os.path.isfile, paths), *filter(os.path.isdir, folders)]

    def _places(self, kind: str, name: str, record: Record) -> list[str]:
        """Another checkout's path may have been spelt out, or have started at its recipe.

        Nothing tells which, so each reading that exists here must agree with the record.
        """
        if kind not in ("paths", "listings") or record.folder == self.folder:
            return [name]
        moved = os.path.normpath(f"{self.folder}/{os.path.relpath(name, record.folder)}")
        existing = [path for path in dict.fromkeys([moved, name]) if self.files.look(path)]
        if is_inside(name, record.folder) or not existing:
            return list(dict.fromkeys([moved, *existing]))
        return existing

    def _package(self, name: str) -> str:
        place = self._packages.checkout(name)
        return digest_of(self.portable(place)) if place else self._packages.digest(name)

    def _evidence(self, package: str) -> list[str]:
        self._packages.digest(package)
        return self._packages.evidence.get(package, [])

    def _listing(self, folder: str) -> str:
        return digest_of(repr(self.files.names(folder))) if self.files.look(folder) else ABSENT

    def _variable(self, name: str) -> str:
        """A digest, since a value may be a secret."""
        if name == CURRENT_FOLDER:
            return os.path.relpath(os.getcwd(), self.folder)
        if name == ALL_VARIABLES:
            return digest_of(repr(sorted(set(os.environ) - set(SHELL_VARIABLES))))
        values = [environment.get(name) for environment in self._environments]
        return ABSENT if values == [None, None] else digest_of(self.portable(repr(values)))

    def _programs(self, name: str) -> list[str]:
        """What the name stands for, to this process and to the toolchain."""
        found = []
        for environment in self._environments:
            paths = (os.path.abspath(f"{f or '.'}/{name}") for f in os.get_exec_path(environment))
            runnable = (p for p in paths if any(self.files.look(p)[:1]) and os.access(p, os.X_OK))
            found.append(next(runnable, ""))
        return found
