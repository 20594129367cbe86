"""What the search asks of the compiler's process, and what comes back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tvmpack.tuning.batch import Batch, Table


@dataclass(frozen=True)
class Wish:
    """For one trial."""

    layers: Table
    kernels: Table


@dataclass(frozen=True)
class Order:
    wishes: Sequence[Wish]
    folder: Path | None  # for the bundle; None to learn only what is on offer


@dataclass(frozen=True)
class Made:
    batch: Batch
    kernels: int  # how many were new
    seconds: float  # that compiling them took
    link_seconds: float
