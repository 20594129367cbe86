"""Pickles on a pipe, with large arrays sent beside them, so that each is copied only once."""

from __future__ import annotations

import fcntl
import mmap
import pickle
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, BinaryIO

_ALIGNMENT = 64
_PIPE_BYTES = 1 << 20


def widen(descriptor: int) -> None:
    """With the usual 64 KB, the two ends would mostly wait for each other."""
    with suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def send(pipe: BinaryIO, value: Any) -> None:
    buffers: list[pickle.PickleBuffer] = []
    content = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    parts = [buffer.raw() for buffer in buffers]
    pickle.dump((content, [len(part) for part in parts]), pipe)
    pipe.writelines(parts)
    pipe.flush()


def receive(pipe: Any) -> Any:
    """Raises EOFError or UnpicklingError if the sender has gone."""
    content, sizes = pickle.load(pipe)
    if not sizes:
        return pickle.loads(content)
    parts = new_buffers(sizes)
    if any(pipe.readinto(part) < len(part) for part in parts):
        raise EOFError
    return pickle.loads(content, buffers=parts)


def new_buffers(sizes: Sequence[int]) -> list[memoryview]:
    *starts, end = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    memory = mmap.mmap(-1, max(end, 1), mmap.MAP_PRIVATE)
    with suppress(OSError):  # page faults would cost more than filling them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return [memoryview(memory)[at : at + size] for at, size in zip(starts, sizes, strict=True)]
