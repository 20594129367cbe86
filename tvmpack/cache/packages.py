"""Installed packages, and tvmpack itself, by their content and without importing them."""

from __future__ import annotations

import json
import os
import re
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from tvmpack.cache.files import ABSENT, Files
from tvmpack.machine import Signature, digest_of
from tvmpack.reads import PACKAGE, is_standard, site_folders

# Every build depends on these. Other packages count for the jobs that import them.
_COMPILER = ("tvm", "tvm_ffi", "numpy", "ml_dtypes", "ziglang")
TVM_VARIABLES = re.compile("TVM_|LLVM_")


class Packages:
    def __init__(self, files: Files) -> None:
        self._files = files
        self._digests: dict[str, str] = {}
        self._records: dict[str, dict[str, Signature]] = {}
        self._texts: dict[str, bytes] = {}
        # The worker's, which has neither the current folder nor the script's.
        self._search = [*python_path(), *sys.path[1:]]
        for folder in site_folders():
            files.names(folder)  # so that a new package counts as a change
        self.evidence: dict[str, list[str]] = {}  # the files that change with each package

    def tools(self) -> dict[str, str]:
        # A wheel has the presets inside the package, and a job holds what it took from them.
        code = [f for f in self._files.tree(PACKAGE) if not f.startswith(f"{PACKAGE}/presets/")]
        self.evidence["tvmpack"] = code
        own = [(file[len(PACKAGE) :], self._files.digest(file)) for file in code]
        return {
            "tvmpack": digest_of(repr(own)),
            "Python": f"{sys.implementation.cache_tag} {os.uname().machine}",
            **{name: self.digest(name) for name in _COMPILER},
        }

    def digest(self, name: str) -> str:
        if name not in self._digests:
            self._digests[name] = self._find(name)
        return self._digests[name]

    def checkout(self, name: str) -> str:
        """Where an editable install leads, if it is one. PYTHONPATH is in the key already."""
        if not name.isidentifier() or self.digest(name) != ABSENT:
            return ""
        # Some installers add a folder to the path, and others a finder.
        finders = [f for f in sys.meta_path if "editable" in repr(f).lower()]
        specs = [PathFinder.find_spec(name, self._search)]
        specs += [finder.find_spec(name, None) for finder in finders]
        places = [p for s in specs if s for p in s.submodule_search_locations or [s.origin or ""]]
        known = [*python_path(), os.path.dirname(PACKAGE)]
        return ":".join(p for p in places if not is_standard(p) and os.path.dirname(p) not in known)

    def _find(self, name: str) -> str:
        spec = PathFinder.find_spec(name, self._search) if name.isidentifier() else None
        places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
        found: list[str] = []
        for place in places:
            folder, own = os.path.dirname(place), self._owners(place)
            self.evidence.setdefault(name, []).extend(own)
            found += own.values()
            # What lies elsewhere is the user's own code, whose files are noted one by one.
            if not own and (folder in site_folders() or name in _COMPILER):
                found.append(self._files.tree_digest(place))
        return digest_of(repr(found)) if found else ABSENT

    def _owners(self, place: str) -> dict[str, str]:
        """The records that list it, and their digests. Reading them all takes 0.1 s."""
        folder, start = os.path.split(place)
        records = self._records_in(folder)
        marker = b"\n" + os.fsencode(start) + (b"/" if os.path.isdir(place) else b",")

        def search() -> str:
            texts = {file: self._text(file) for file in records}
            return json.dumps({f: _record_digest(f, t) for f, t in texts.items() if marker in t})

        sources = {**records, __file__: self._files.look(__file__)}
        return dict(json.loads(self._files.derived(f"owners {folder} {marker!r}", sources, search)))

    def _records_in(self, folder: str) -> dict[str, Signature]:
        """Each distribution's list of its files, which has their hashes."""
        if folder not in self._records:
            paths = map(str, sorted(Path(folder).glob("*.dist-info/RECORD")))
            self._records[folder] = {path: self._files.look(path) for path in paths}
        return self._records[folder]

    def _text(self, record: str) -> bytes:
        if record not in self._texts:
            self._texts[record] = b"\n" + Path(record).read_bytes()
        return self._texts[record]


def python_path() -> list[str]:
    """The folders of PYTHONPATH."""
    text = os.environ.get("PYTHONPATH")
    return [os.path.abspath(folder) for folder in text.split(os.pathsep)] if text else []


def tvm_variables() -> list[tuple[str, str]]:
    return sorted(item for item in os.environ.items() if TVM_VARIABLES.match(item[0]))


def _record_digest(file: str, text: bytes) -> str:
    """Without the lines that an installer adds, which differ from one place to another."""
    lines = [
        line
        for line in text.decode("latin-1").replace("\r", "").split("\n")  # bytes are slower
        if line[-2:] != ",," and "../" not in line and "__pycache__/" not in line
        if ".dist-info/" not in line or "/entry_points" in line
    ]
    return digest_of(Path(file).parent.name.lower() + "\n".join(sorted(lines)))
