"""What the compiler may ask of the process that started it: cached kernels, and cores."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from tvmpack.machine import usable_cores
from tvmpack.reads import watch

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_MAX_THREADS = 4  # more would only wait for memory


def _alone(request: str, value: Any) -> Any:
    return None


# `serve` sets it. It sends a request, and gives the answer, or None if nobody has one.
ask: Callable[[str, Any], Any] = _alone


def cached(keys: Sequence[str]) -> dict[str, bytes]:
    """A key need not cover the versions of tvmpack and TVM, which the cache adds."""
    return ask("cached", list(keys)) or {}


def keep(key: str, content: bytes) -> None:
    ask("keep", (key, content))


def fingerprint() -> str:
    """A digest of all that this process has read so far."""
    return str(ask("fingerprint", watch.so_far()))


def cores() -> int:
    """How many this job may keep busy."""
    return ask("cores", None) or usable_cores()


def on_threads(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """For hashing and NumPy, which release the interpreter. No thread outlives it."""
    if (count := min(cores(), _MAX_THREADS)) == 1:
        return list(map(work, items))
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, items))
