"""What the measuring program prints. Entries and layers are counted within a case, from 0.

tvmpack tuning results VERSION DIGEST JSON    the `Heading`, which says what was measured
differs CASE ENTRY LAYER CODE BITS ERROR      from the untuned entry; the layer -1 is an output
checked CASE ENTRY
failed CASE ENTRY CALL REASON
machine THREADS EMULATOR
time CASE ENTRY PASS WHOLE CALL...            in nanoseconds
end
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import TypeAdapter

from tvmpack.dtypes import DTYPES
from tvmpack.errors import InputError
from tvmpack.machine import digest_of
from tvmpack.tuning.batch import Batch
from tvmpack.tuning.cases import Case

VERSION = 1
_START = "tvmpack tuning results"
_TYPE_NAMES = {(kind.code, kind.bits): name for name, kind in DTYPES.items()}
# Of one layer. Narrow types may round the other way. Other integers must be equal.
_TOLERANCES = {
    "float32": 2e-5, "float64": 1e-10, "float16": 2e-3, "bfloat16": 1.6e-2, "int8": 1, "uint8": 1,
}  # fmt: skip
# Where the recipe allows less precision, two algorithms need not take the same.
_INEXACT_TOLERANCE = 1e-2


@dataclass
class Heading:
    target: str
    batch: Batch
    cases: list[Case]

    def line(self) -> str:
        content = TypeAdapter(Heading).dump_json(self).hex()
        return f"{_START} {VERSION} {digest_of(content)[:16]} {content}"


class Fault(NamedTuple):
    entry: str  # the job's
    calls: list[int]  # one of which is at fault; none if that is not known
    reason: str


@dataclass
class Results:
    """Its keys are a case's number, and the name of one of the bundle's entries."""

    heading: Heading
    threads: int = 1
    emulator: str = ""
    is_complete: bool = False
    skipped: set[int] = field(default_factory=set)  # made-up sizes that the model cannot take
    checked: set[tuple[int, str]] = field(default_factory=set)
    faults: dict[str, list[Fault]] = field(default_factory=lambda: defaultdict(list))  # by name
    # For each pass, the seconds of the whole run and then of each call.
    times: dict[tuple[int, str], dict[int, list[float]]] = field(
        default_factory=lambda: defaultdict(dict)
    )


def parse(lines: Iterable[str], where: str) -> Results:
    """A last line without its end is left out, so that an interrupted run still counts."""
    results = None
    for number, line in enumerate(lines, 1):
        try:
            if results is None:
                results = Results(_heading(line, where)) if line.startswith(_START) else None
            elif results.is_complete and not line.startswith(_START):
                continue  # such as the prompt in a console's log
            elif line.endswith("\n") and line.strip():
                _read_line(results, *line.split())
        except (ValueError, LookupError, TypeError, OverflowError):
            message = f"{where} is damaged on line {number}"
            raise InputError(message, remedy="Copy it again, or run the pack again.") from None
    if results is None:
        remedy = 'Give what a pack printed, as in "./measure > results.txt".'
        raise InputError(f"{where} holds no results of tuning", remedy=remedy)
    return results


def _heading(line: str, where: str) -> Heading:
    version, *rest = line.removeprefix(_START).split()
    if int(version) != VERSION:
        message = f"{where} has results of version {int(version)}; this tvmpack reads {VERSION}"
        raise InputError(message, remedy="Make a new pack with --pack.")
    digest, content = rest
    if digest != digest_of(content)[:16]:
        raise ValueError
    heading = TypeAdapter(Heading).validate_json(bytes.fromhex(content))
    if not heading.batch.is_whole(case.entry for case in heading.cases):
        raise ValueError
    return heading


def _read_line(results: Results, kind: str, *words: str) -> None:
    if kind == "end":
        results.is_complete = True
        return
    if kind == "machine":
        results.threads, results.emulator = _count(words[0]) % 10_000, " ".join(words[1:])
        return
    batch, case = results.heading.batch, _count(words[0])
    entry = results.heading.cases[case].entry
    name = batch.names(entry)[_count(words[1])]
    if kind == "checked":
        results.checked.add((case, name))
    elif kind == "time":
        turn, whole, *parts = map(_count, words[2:])
        results.times[case, name][turn] = [count * 1e-9 for count in (whole, *parts)]
    elif kind == "failed" and words[1] == "0" and not results.heading.cases[case].is_timed:
        results.skipped.add(case)
    elif kind == "failed":
        results.faults[name].append(Fault(entry, [_count(words[2])], " ".join(words[3:])))
        results.checked.discard((case, name))
    elif kind == "differs":
        variant = next(t.entries[entry] for t in batch.trials if t.entries[entry].name == name)
        layer, code, bits, error = words[2:]
        dtype = _TYPE_NAMES[_count(code), _count(bits)]
        tolerance = _TOLERANCES.get(dtype, 0)
        if "float" in dtype and not variant.is_exact:
            tolerance = max(tolerance, _INEXACT_TOLERANCE)
        if not float(error) <= tolerance:
            calls = [] if layer == "-1" else variant.layers[_count(layer)]
            results.faults[name].append(Fault(entry, calls, _wrongness(float(error))))
    else:
        raise ValueError


def _wrongness(error: float) -> str:
    return f"its answer is off by {error:g}" if error < 1 else "its answer is wrong"


def _count(word: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", word):
        raise ValueError
    return int(word)
