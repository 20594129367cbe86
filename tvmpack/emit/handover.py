"""The compiler's process writes the params itself, so that its weights need not cross a pipe."""

from __future__ import annotations

import json
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from tvmpack.emit.params import ParamsFile
from tvmpack.integrity import Identity
from tvmpack.program import KeptWeight, Program, Weight

_NAME, _SUMS = "handed over.params", "handed over.json"


def write(program: Program, work: Path) -> Program:
    """Without its weights' data, unless the cache has some of that, or there is no room."""
    if any(isinstance(weight, KeptWeight) for weight in program.weights):
        return program
    params = ParamsFile(program)
    try:
        with ThreadPoolExecutor(1) as background:
            written = background.submit(params.write, work / _NAME)
            (work / _SUMS).write_text(json.dumps([params.layout.checksum, params.identity()]))
            written.result()
    except OSError:
        for name in (_NAME, _SUMS):
            (work / name).unlink(missing_ok=True)
        return program
    weights = tuple(
        KeptWeight(w.name, np.empty(0, w.data.dtype), w.digest, w.data.shape, offset)
        for w, offset in zip(program.weights, params.layout.offsets, strict=True)
    )
    return replace(program, weights=weights)


def read(program: Program, work: Path) -> Program:
    if not (work / _NAME).exists():
        return program
    with (work / _NAME).open("rb") as file:
        flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
        content = memoryview(mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ))

    def whole(weight: Weight) -> Weight:
        assert isinstance(weight, KeptWeight)
        return weight.filled(content[weight.offset :])

    return replace(program, weights=tuple(map(whole, program.weights)))


class HandedOver(ParamsFile):
    """It takes the file and its sums from `work`, if they are there."""

    def __init__(self, program: Program, work: Path) -> None:
        super().__init__(program)
        self._file = work / _NAME
        self._identity: Identity | None = None
        if self._file.exists():
            checksum, identity = json.loads((work / _SUMS).read_text())
            vars(self.layout)["checksum"], self._identity = checksum, Identity(*identity)

    def identity(self) -> Identity:
        return self._identity or super().identity()

    def write(self, path: Path) -> None:
        with suppress(OSError):  # there is none, or it is on another file system
            if _rights(self._file) == _rights_of_new(path):
                self._file.rename(path)
                return
        super().write(path)


def _rights(path: Path) -> tuple[int, int, dict[str, bytes]]:
    """A file that is moved keeps them. The last are its access lists and labels."""
    found = path.stat()
    return found.st_mode, found.st_gid, {n: os.getxattr(path, n) for n in os.listxattr(path)}


def _rights_of_new(path: Path) -> tuple[int, int, dict[str, bytes]]:
    """A team's folder may give its files a group or an access list."""
    path.touch()
    try:
        return _rights(path)
    finally:
        path.unlink()
