"""The params file: TVM's classic format, with extra tensors for alignment and a fingerprint."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tvmpack.dtypes import DTYPES
from tvmpack.integrity import Identity
from tvmpack.program import Program

FORMAT_VERSION = 1
ALIGNMENT = 64
_LIST_MAGIC, _TENSOR_MAGIC = 0xF7E58D4F05049CB7, 0xDD5E40F096B4A13F


@dataclass(frozen=True)
class ParamsLayout:
    """What the library must know of the file."""

    fingerprint: str
    offsets: tuple[int, ...]  # of each weight's data
    size: int
    parts: Sequence[bytes | memoryview] = field(repr=False)

    @cached_property
    def checksum(self) -> int:
        """runtime/checksum.c is the other end."""
        digest = xxhash.xxh64()
        for part in self.parts:
            digest.update(part)
        return digest.intdigest()


class ParamsFile:
    """Its layout is known before it is written, so that a library can be compiled meanwhile."""

    def __init__(self, program: Program) -> None:
        weights = program.weights
        content = "".join(f"{w.name!r}{w.data.dtype}{w.data.shape}{w.digest}" for w in weights)
        digest = hashlib.sha256(content.encode()).hexdigest()
        fingerprint = f"__tvmpack.v{FORMAT_VERSION}.{digest[:32]}"
        names = [fingerprint]
        for position, weight in enumerate(weights):
            names += [f"__tvmpack.pad{position}", weight.name]
        self._parts: list[bytes | memoryview] = [
            struct.pack("<3Q", _LIST_MAGIC, 0, len(names)),
            *(struct.pack("<Q", len(name.encode())) + name.encode() for name in names),
            struct.pack("<Q", len(names)),
            *_tensor(np.array([FORMAT_VERSION], "uint8")),
        ]
        offsets, size = [], sum(map(len, self._parts))
        for weight in weights:
            # TVM 0.19 refuses the whole file for an empty tensor whose first axis is not 0.
            header, data = _tensor(weight.data if weight.data.size else weight.data.reshape(0))
            used = size + len(_tensor(np.zeros(1, "uint8"))[0]) + len(header)
            padding = np.zeros(ALIGNMENT - used % ALIGNMENT, "uint8")
            self._parts += [*_tensor(padding), header, data]
            offsets.append(used + padding.size)
            size = offsets[-1] + len(data)
        self.layout = ParamsLayout(fingerprint, tuple(offsets), size, self._parts)

    def write(self, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(self._parts)

    def identity(self) -> Identity:
        digest = hashlib.sha256()
        for part in self._parts:
            digest.update(part)
        return Identity(self.layout.size, digest.hexdigest())


def write_params(program: Program, path: Path) -> ParamsLayout:
    file = ParamsFile(program)
    file.write(path)
    return file.layout


def _tensor(array: NDArray[Any]) -> tuple[bytes, memoryview]:
    code, bits, _ = DTYPES[array.dtype.name]
    header = struct.pack("<2Q3i2BH", _TENSOR_MAGIC, 0, 1, 0, array.ndim, code, bits, 1)
    header += struct.pack(f"<{array.ndim + 1}q", *array.shape, array.nbytes)
    return header, np.ascontiguousarray(array).reshape(-1).view("uint8").data
