"""One finished build of a job: what it found as it read, and what it made. It is plain JSON."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple

from tvmpack.cache.files import ABSENT
from tvmpack.machine import digest_of
from tvmpack.reads import Reads

# For each kind of read in `Reads`, each name with its digest.
Found = dict[str, dict[str, str]]
_KINDS = {"paths", "listings", "variables", "programs", "packages"}


class Made(NamedTuple):
    name: str
    digest: str
    is_executable: bool


@dataclass(frozen=True)
class Record:
    key: str
    folder: str  # the recipe's
    is_tied: bool  # whether the bundle holds that path, and so is right for no other folder
    found: Found
    made: tuple[Made, ...]

    @property
    def content(self) -> bytes:
        return json.dumps(vars(self)).encode()

    @property
    def name(self) -> str:
        return f"jobs/{self.key}/{digest_of(self.content)}"

    @property
    def reads(self) -> Reads:
        names = {kind: set(found) for kind, found in self.found.items() if kind != "paths"}
        paths = {path: found != ABSENT for path, found in self.found["paths"].items()}
        return Reads(paths, **names)

    @staticmethod
    def parse(content: bytes) -> Record | None:
        """None for anything else, since a remote cache may hold anything."""
        try:
            data = json.loads(content)
            record = Record(**{**data, "made": tuple(Made(*file) for file in data["made"])})
            return record if record._is_well_formed() else None
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            return None

    def _is_well_formed(self) -> bool:
        paths = [self.folder, *self.found["paths"], *self.found["listings"]]
        names = [name for values in self.found.values() for name, _ in values.items()]
        digests = [self.key, *(file.digest for file in self.made)]
        return (
            set(self.found) == _KINDS
            and all(path.startswith("/") for path in paths)
            and not any("\0" in name for name in names)
            and all(re.fullmatch("[0-9a-f]{64}", digest) for digest in digests)
            and all(_stays_inside(file.name) for file in self.made)
            and any(file.name == "manifest.json" for file in self.made)
        )


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts) and not (path.is_absolute() or ".." in path.parts or "\0" in name)
