"""The params file: TVM's classic format, with extra tensors for alignment and a fingerprint."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmpack.dtypes import DTYPES
from tvmpack.program import Program

FORMAT_VERSION = 1
ALIGNMENT = 64
_LIST_MAGIC, _TENSOR_MAGIC = 0xF7E58D4F05049CB7, 0xDD5E40F096B4A13F
_CHUNK_WORDS = 1 << 18


@dataclass(frozen=True)
class ParamsLayout:
    """What the library must know of the file."""

    fingerprint: str
    offsets: tuple[int, ...]  # of each weight's data
    size: int
    checksum: tuple[int, int]


def write_params(program: Program, path: Path) -> ParamsLayout:
    content = "".join(f"{w.name!r}{w.data.dtype}{w.data.shape}{w.digest}" for w in program.weights)
    fingerprint = f"__tvmpack.v{FORMAT_VERSION}.{hashlib.sha256(content.encode()).hexdigest()[:32]}"
    names = [fingerprint]
    for position, weight in enumerate(program.weights):
        names += [f"__tvmpack.pad{position}", weight.name]
    offsets = []
    with path.open("wb") as file:
        file.write(struct.pack("<3Q", _LIST_MAGIC, 0, len(names)))
        for name in names:
            file.write(struct.pack("<Q", len(name.encode())) + name.encode())
        file.write(struct.pack("<Q", len(names)))
        file.writelines(_tensor(np.array([FORMAT_VERSION], "uint8")))
        for weight in program.weights:
            # TVM 0.19 refuses the whole file for an empty tensor whose first axis is not 0.
            header, data = _tensor(weight.data if weight.data.size else weight.data.reshape(0))
            used = file.tell() + len(_tensor(np.zeros(1, "uint8"))[0]) + len(header)
            file.writelines([*_tensor(np.zeros(ALIGNMENT - used % ALIGNMENT, "uint8")), header])
            offsets.append(file.tell())
            file.write(data)
        size = file.tell()
    return ParamsLayout(fingerprint, tuple(offsets), size, _checksum(path, size))


def _tensor(array: NDArray[Any]) -> tuple[bytes, memoryview]:
    code, bits, _ = DTYPES[array.dtype.name]
    header = struct.pack("<2Q3i2BH", _TENSOR_MAGIC, 0, 1, 0, array.ndim, code, bits, 1)
    header += struct.pack(f"<{array.ndim + 1}q", *array.shape, array.nbytes)
    return header, np.ascontiguousarray(array).reshape(-1).view("uint8").data


def _checksum(path: Path, size: int) -> tuple[int, int]:
    """The sum of the 64-bit words, and the sum of each times its distance from the end."""
    remaining = -(-size // ALIGNMENT) * ALIGNMENT // 8
    plain = weighted = 0
    steps = np.arange(_CHUNK_WORDS, dtype="uint64")
    for words in _words(path):
        total = int(words.sum())
        plain += total
        weighted += total * remaining - int(words.dot(steps[: len(words)]))
        remaining -= len(words)
    return plain % 2**64, weighted % 2**64


def _words(path: Path) -> Iterator[NDArray[np.uint64]]:
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_WORDS * 8):
            yield np.frombuffer(chunk + bytes(-len(chunk) % 8), "<u8")
