"""Limits on latency and size, given outright or as a margin over an earlier `bench --json`."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvmpack import integrity
from tvmpack.bench.bench_file import Recorded, how_to_record
from tvmpack.bundle import Bundle
from tvmpack.errors import InputError

if TYPE_CHECKING:
    from tvmpack.bench.timing import Measurement

LATENCY = "median_ms"
_SIZES = ("library_bytes", "params_bytes", "arena_bytes")
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_NUMBER = r"([0-9]{1,15}(?:\.[0-9]*)?|\.[0-9]+)"


@dataclass(frozen=True)
class Check:
    entry: str | None  # None for the whole bundle
    figure: str
    value: float | None  # None for an entry that the bundle has lost
    limit: float
    baseline: float | None
    passed: bool


@dataclass(frozen=True)
class Budget:
    baseline: dict[str, Recorded]
    slowdown: float  # as fractions of the baseline
    growth: float
    max_ms: float | None

    def checks(self, result: Measurement) -> Iterator[Check]:
        if self.max_ms is not None:
            yield _at_most(result.entry, LATENCY, result.median_ms, self.max_ms)
        if before := self.baseline.get(result.entry):
            _require_comparable(before, result)
            for figure in (LATENCY, *_SIZES):
                margin = self.slowdown if figure == LATENCY else self.growth
                if (old := getattr(before, figure)) is not None:
                    new = getattr(result, figure)
                    yield _at_most(result.entry, figure, new, old * (1 + margin), old)

    def latency_limit(self, entry: str) -> float:
        limits = [] if self.max_ms is None else [self.max_ms]
        if before := self.baseline.get(entry):
            limits.append(before.median_ms * (1 + self.slowdown))
        return min(limits, default=math.inf)

    def lost_entries(self, present: Sequence[str]) -> Iterator[Check]:
        for name, before in self.baseline.items():
            if name not in present:
                limit = before.median_ms * (1 + self.slowdown)
                yield Check(name, LATENCY, None, limit, before.median_ms, passed=False)

    def uncovered(self, measured: Sequence[str]) -> list[str]:
        """The entries that the baseline lacks. It is an error if that leaves nothing to compare."""
        names = [name for name in measured if self.baseline and name not in self.baseline]
        if names and len(names) == len(measured):
            message = f"the baseline has none of {', '.join(names)}"
            raise InputError(message, remedy=how_to_record())
        return names


def size_checks(bundle: Bundle, max_size: str | None) -> list[Check]:
    """Of what a device needs: the libraries and the params."""
    if max_size is None:
        return []
    limit, files = _parse_size(max_size), integrity.recorded(bundle)
    names = [bundle.manifest["library"], bundle.manifest["params"]]
    names += [path.name for path in bundle.vendor_libraries]
    return [_at_most(None, "device_bytes", sum(files[name].bytes for name in names), limit)]


def _at_most(
    entry: str | None, figure: str, value: float, limit: float, baseline: float | None = None
) -> Check:
    return Check(entry, figure, value, limit, baseline, value <= limit)


def parse_percent(option: str, text: str) -> float:
    """As a fraction. The sign is required, since 0.1 could mean either."""
    if match := re.fullmatch(rf"{_NUMBER} ?%|0", text):
        return float(match[1] or 0) / 100
    raise InputError(f'{option} takes a percentage, such as 10%, not "{text}"')


def _parse_size(text: str) -> int:
    if match := re.fullmatch(rf"{_NUMBER} ?([kmg]i?|)b?", text.lower()):
        return round(float(match[1]) * _UNITS[match[2]])
    raise InputError(f'--max-size takes a size, such as 800kB, 25MB or 2GiB, not "{text}"')


def _require_comparable(before: Recorded, now: Measurement) -> None:
    remedies = {
        "inputs": "Give the same --dim or --inputs",
        "threads": f"Give --threads {before.threads}",
        "emulated": "Run it in the same way",
    }
    for key, remedy in remedies.items():
        old, new = getattr(before, key), getattr(now, key)
        if old != new:
            raise InputError(
                f"{now.entry} cannot be compared: its baseline has {key} {old}, but this run {new}",
                remedy=f"{remedy}, or record the baseline again.",
            )
