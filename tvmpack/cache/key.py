"""A job's key: all that is known to decide its bundle before anything is built."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tvmpack import machine
from tvmpack.cache.facts import Facts
from tvmpack.cache.packages import TVM_VARIABLES, python_path
from tvmpack.job import EntrySpec, Job
from tvmpack.machine import digest_of
from tvmpack.reads import PACKAGE, tidy
from tvmpack.reads.scripts import SHELL_VARIABLES
from tvmpack.toolchain.driver import Driver

CPU = "the CPU"
_FOR_MESSAGES = ("where", "places")
# Those that GCC, Clang, zig, nvcc and the linkers document as changing what they read or write.
TOOL_VARIABLES = re.compile(
    r"CPATH|(OBJ)?C(PLUS)?_INCLUDE_PATH|LIBRARY_PATH|COMPILER_PATH|GCC_\w+|CCC_\w+|CLANG_\w+"
    r"|SOURCE_DATE_EPOCH|SDKROOT|\w+_DEPLOYMENT_TARGET|LD_RUN_PATH|LDEMULATION|GNUTARGET|NVCC_\w+"
    r"|NIX_\w*(CFLAGS|LDFLAGS)\w*|ZIG_(LIB_DIR|LIBC)|CCACHE_(CC|COMPILER|PREFIX)"
)


class Key:
    """Its parts have names, so that two keys can say how they differ."""

    def __init__(self, job: Job, driver: Driver, facts: Facts, tools: Mapping[str, str]) -> None:
        self.files: dict[str, str] = {}  # those that the job names, each with its digest
        self._facts, self._job = facts, job
        self.parts = self._parts_of(job)
        self.parts |= self._part("the toolchain", [*driver.cc[driver.is_bundled :], *driver.flags])
        self._search = [p for p in python_path() if p != os.path.dirname(PACKAGE)]
        self.parts |= self._part("PYTHONPATH", self._search)
        # These come from the machine, and not from the job or its files.
        self.tools = {f"the version of {name}": value for name, value in tools.items()}
        self.tools["the version of the C compiler"] = driver.version()
        for name, value in sorted(driver.environment.items()):
            is_set_for_tools = os.environ.get(name) != value and not name.endswith("_CACHE_DIR")
            is_known = TOOL_VARIABLES.fullmatch(name) or TVM_VARIABLES.match(name)
            if (is_known or is_set_for_tools) and name not in (*SHELL_VARIABLES, "PATH"):
                self.tools[f"the variable {name}"] = digest_of(facts.portable(value))
        if _is_native(job, driver):
            self.tools[CPU] = machine.cpu()
        self.parts |= self.tools
        self.digest = digest_of(repr(list(self.parts.items())))

    def of_entry(self, spec: EntrySpec) -> str:
        """As if the job had no other, and for this folder alone."""
        files = dataclasses.replace(self._job.files, graphs=())
        parts = self._parts_of(dataclasses.replace(self._job, entries=(spec,), files=files))
        return digest_of(repr(["entry", parts, self.tools, self._search, self._facts.folder]))

    def _parts_of(self, job: Job) -> dict[str, str]:
        # Where the bundle goes, and where the checkout is, change none of its bytes.
        settings = _settings(dataclasses.replace(job, out=Path(), folder=Path()))
        parts = (self._part(f"the setting {name}", value) for name, value in settings)
        return {name: value for part in parts for name, value in part.items()}

    def _part(self, name: str, value: Any) -> dict[str, str]:
        is_path, content = isinstance(value, Path) and value.is_absolute(), {}
        if is_path and os.path.isfile(value):
            if (path := tidy(str(value))) not in self.files:
                self.files[path] = self._facts.files.digest(path)
            content[f"the file {self._facts.shown(str(value))}"] = self.files[path]
        text = self._facts.portable(str(value) if is_path else repr(value))
        return {**content, name: digest_of(text)}


def _is_native(job: Job, driver: Driver) -> bool:
    """Whether the bundle depends on the CPU that builds it."""
    texts = [*driver.flags, *(value for _, value in _settings(job.offloads))]
    return "native" in job.target.cpus or any("=native" in str(text) for text in texts)


def named_paths(job: Job) -> list[Path]:
    own = dataclasses.replace(job, out=Path(), folder=Path())
    return [value for _, value in _settings(own) if isinstance(value, Path) and value.is_absolute()]


def _settings(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Every field but the lines of the recipe, whatever is added to a job."""
    if dataclasses.is_dataclass(value):
        yield name or "job", type(value).__name__
        for field in dataclasses.fields(value):
            if field.name not in _FOR_MESSAGES:
                yield from _settings(getattr(value, field.name), f"{name}.{field.name}".lstrip("."))
    elif isinstance(value, tuple) and any(map(_has_parts, value)):
        labels = [str(getattr(item, "name", position)) for position, item in enumerate(value)]
        if len(set(labels)) < len(labels):
            labels = [str(position) for position in range(len(value))]
        yield name, labels
        for label, item in zip(labels, value, strict=True):
            yield from _settings(item, f"{name}[{label}]")
    else:
        yield name, value


def _has_parts(value: Any) -> bool:
    is_nested = isinstance(value, tuple) and any(map(_has_parts, value))
    return is_nested or isinstance(value, Path) or dataclasses.is_dataclass(value)
