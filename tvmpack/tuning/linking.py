"""Make a bundle of a program whose entries are trials."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tvmpack.assemble import write_bundle
from tvmpack.cache.own_code import OwnCode
from tvmpack.job import EntrySpec, Job, OnnxSource
from tvmpack.program import Program
from tvmpack.toolchain.driver import Driver
from tvmpack.toolchain.linker import Linker

_RUNTIME, _ITS_HEADER = '#include "runtime.c"', '#include "runtime.h"'


class TrialLinker:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._objects: dict[str, bytes] = {}

    def link(self, program: Program, objects: Sequence[Path], folder: Path) -> None:
        # With no real source, none is hashed for the manifest.
        specs = tuple(EntrySpec(e.name, e.name, OnnxSource(Path())) for e in program.entries)
        graphs = tuple((spec.name, f"{spec.name}.graph.json") for spec in specs)
        library = f"trials{'.dll' if self._job.target.triple.system == 'windows' else '.so'}"
        files = replace(self._job.files, library=library, graphs=graphs, import_library=None)
        job = replace(self._job, entries=specs, files=files, static=False)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        with tempfile.TemporaryDirectory() as work:
            linker = Linker(Driver.for_job(job, Path(work)))
            code = _QuickCode(linker, self._objects)
            write_bundle(job, program, objects, linker, code, folder, lambda step: None)


class _QuickCode(OwnCode):
    """The runtime is compiled once. The entries only pass pointers on, and are not optimised."""

    def __init__(self, linker: Linker, objects: dict[str, bytes]) -> None:
        super().__init__(linker)
        self._objects = objects

    def compile(self, name: str, text: str, header_text: str = "", hidden: bool = True) -> Path:
        if header_text and self._linker.driver.is_bundled:
            text = text.replace(_ITS_HEADER, f"{_ITS_HEADER}\n#pragma clang optimize off", 1)
            text = text.replace(_RUNTIME, f"#pragma clang optimize on\n{_RUNTIME}", 1)
        if (key := header_text + text) not in self._objects:
            self._objects[key] = super().compile(name, text, header_text, hidden).read_bytes()
        compiled = self._linker.work / f"{name}.o"
        compiled.write_bytes(self._objects[key])
        return compiled
