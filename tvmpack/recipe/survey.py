"""Which presets work on this machine, and for which targets."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tvmpack.errors import InputError, ToolchainError, suggest
from tvmpack.job import CpuTarget, Toolchain
from tvmpack.recipe.toolchains import Definition, presets
from tvmpack.toolchain.driver import Driver
from tvmpack.toolchain.linker import Linker
from tvmpack.toolchain.probe import probe
from tvmpack.triple import Triple

# What a preset that names no target is tried with.
_CANDIDATES = [t for t in Triple.supported() if t.system == "linux"]


@dataclass(frozen=True)
class Finding:
    name: str
    description: str
    target: str | None  # the one that it supplies
    works: bool
    triples: list[str]  # those that it builds for here
    problem: str | None


def survey(names: Sequence[str] = ()) -> list[Finding]:
    known = presets()
    for name in names:
        if name not in known:
            raise InputError(f'there is no preset "{name}"', remedy=suggest(name, known, "presets"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(_examine, names or known))


def _examine(name: str) -> Finding:
    definition = Definition.of_preset(name)
    description, text = definition.value("description"), definition.value("target")
    supplied = definition.target()
    targets = [supplied] if supplied else [CpuTarget(triple, ("",)) for triple in _CANDIDATES]
    if not (supplied or definition.names_a_compiler):
        targets = [CpuTarget(t, ("",)) for t in Triple.supported() if t.abi != "android"]
    # The problem to show is that of the target which the preset most likely is for.
    targets.sort(key=lambda target: target.triple != Triple("aarch64"))
    working, problems = set(), []
    for target in targets:
        try:
            _try(target, definition.toolchain(target.triple))
            working.add(target.triple)
        except (InputError, ToolchainError) as error:
            problems.append(error.message.removeprefix('target "": '))
    triples = [triple.gnu_name for triple in Triple.supported() if triple in working]
    problem = None if working else problems[0]
    return Finding(name, description, text, bool(working), triples, problem)


def _try(target: CpuTarget, toolchain: Toolchain) -> None:
    with tempfile.TemporaryDirectory(prefix="tvmpack-") as temporary:
        driver = Driver("", target, toolchain, Path(temporary), Path(temporary))
        # The bundled compiler would take minutes to make the stubs of every C library.
        if driver.is_bundled:
            driver.run("the bundled compiler does not run", ["--version"])
        else:
            probe(Linker(driver))
