"""The compiler's process writes the params itself, so that its weights need not cross a pipe."""

from __future__ import annotations

import mmap
from dataclasses import replace
from pathlib import Path

import numpy as np

from tvmpack.emit.params import ParamsFile, write_params
from tvmpack.program import KeptWeight, Program, Weight

_NAME = "handed over.params"


def write(program: Program, work: Path) -> Program:
    """Without its weights' data, unless the cache has some of that, or there is no room."""
    if any(isinstance(weight, KeptWeight) for weight in program.weights):
        return program
    try:
        offsets = write_params(program, work / _NAME).offsets
    except OSError:
        (work / _NAME).unlink(missing_ok=True)
        return program
    weights = tuple(
        KeptWeight(w.name, np.empty(0, w.data.dtype), w.digest, w.data.shape, offset)
        for w, offset in zip(program.weights, offsets, strict=True)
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


def place(params: ParamsFile, work: Path, path: Path) -> None:
    try:
        (work / _NAME).rename(path)
    except OSError:  # there is none, or it is on another file system
        params.write(path)
