"""A job with all that it reads, for a worker to lay out below a folder of its own."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvmpack.cache.files import ABSENT, FOLDER
from tvmpack.cache.key import TOOL_VARIABLES, named_paths
from tvmpack.cache.lookup import Lookup
from tvmpack.cache.packages import TVM_VARIABLES, python_path
from tvmpack.job import Job
from tvmpack.reads import PACKAGE, Reads, is_inside, tidy

# A worker has its own compilers and system libraries, which are compared and not sent.
_SYSTEM = re.compile(r"/(usr(?!/src/)|lib\w*|s?bin|etc)(/|$)")


@dataclass(frozen=True)
class Parcel:
    """Its paths are this machine's."""

    job: Job
    folder: str  # the recipe's, without symbolic links
    files: dict[str, tuple[str, bool]]  # each one's digest, and whether it is executable
    folders: list[str]
    current_folder: str
    python_path: list[str]
    variables: dict[str, str | None]
    tools: dict[str, str]  # the parts of the key that the worker's machine must give too
    use_cache: bool

    def job_below(self, root: str) -> Job:
        sent = {*self.files, *self.folders}

        def moved(value: str | Path) -> str | Path:
            text = self.text_below(root, str(value))
            is_sent = isinstance(value, Path) and value.is_absolute() and tidy(text) in sent
            return type(value)(root + tidy(text) if is_sent else text)

        toolchain = _mapped(self.job.toolchain, lambda v: type(v)(self.text_below(root, str(v))))
        job: Job = _mapped(self.job, moved)
        return dataclasses.replace(job, toolchain=toolchain)

    def text_below(self, root: str, text: str) -> str:
        spellings = sorted({str(self.job.folder), self.folder} - {"/"}, key=len, reverse=True)
        mention = f"({'|'.join(map(re.escape, spellings or ['//']))})(?![\\w.-])"
        return re.sub(mention, lambda _: root + self.folder, text)

    def environment_below(self, root: str) -> dict[str, str]:
        """This process's, with the job's own variables in place of those that would matter."""
        environment = {k: v for k, v in os.environ.items() if not _is_for_tools(k)}
        for name, value in self.variables.items():
            environment.pop(name, None)
            if value is not None:
                environment[name] = self.text_below(root, value)
        folders = [*(root + folder for folder in self.python_path), *python_path()]
        return {**environment, "PYTHONPATH": os.pathsep.join(folders)}


def pack(job: Job, lookup: Lookup, reads: Reads, use_cache: bool) -> Parcel:
    facts, sysroot = lookup.facts, job.toolchain.sysroot
    listed = [f"{folder}/{name}" for folder in reads.listings for name in facts.files.names(folder)]
    named = [tidy(str(path)) for path in named_paths(job)]
    digests = {
        path: facts.files.digest(path)
        for path in map(facts.real, [*named, *reads.paths, *reads.listings, *listed])
        if is_inside(path, facts.folder)
        or not (_SYSTEM.match(path) or (sysroot and is_inside(path, tidy(str(sysroot)))))
    }
    folders = [path for path, digest in digests.items() if digest == FOLDER]
    files = {
        path: (digest, os.access(path, os.X_OK))
        for path, digest in digests.items()
        if digest not in (FOLDER, ABSENT) and os.access(path, os.R_OK)
    }
    names = {*reads.variables, *filter(_is_for_tools, os.environ)}
    return Parcel(
        job=job,
        folder=facts.folder,
        files=files,
        folders=[facts.folder, os.getcwd(), *folders],
        current_folder=os.getcwd(),
        python_path=[facts.real(p) for p in python_path() if p != os.path.dirname(PACKAGE)],
        variables={name: os.environ.get(name) for name in sorted(names)},
        tools=lookup.key.tools,
        use_cache=use_cache,
    )


def _is_for_tools(name: str) -> bool:
    return bool(TOOL_VARIABLES.fullmatch(name) or TVM_VARIABLES.match(name))


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """With each text and path in it changed."""
    if isinstance(value, str | Path):
        return change(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [field.name for field in dataclasses.fields(value) if field.compare]
        return dataclasses.replace(value, **{n: _mapped(getattr(value, n), change) for n in fields})
    if type(value) in (tuple, list):
        return type(value)(_mapped(item, change) for item in value)
    if isinstance(value, dict):
        return {name: _mapped(item, change) for name, item in value.items()}
    return value
