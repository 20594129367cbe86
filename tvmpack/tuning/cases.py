"""The calls with which trials are checked and timed, and the plan that lists them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from tvmpack.bench.timing import DEFAULT_SIZE
from tvmpack.bundle import Bundle
from tvmpack.dtypes import DTYPES
from tvmpack.errors import InputError, suggest
from tvmpack.loader import samples
from tvmpack.loader.library import Library
from tvmpack.loader.samples import Arrays
from tvmpack.loader.signatures import Signature, TensorInfo
from tvmpack.runners.remote import numbers
from tvmpack.tuning.batch import UNTUNED, Batch

# Half of the passes choose a winner, and the others must agree.
LEAST_PASSES = 6
# Open dimensions are also checked near this size, which leaves every tile and block a remainder.
_AWKWARD_SIZE = 37


@dataclass(frozen=True)
class Case:
    entry: str
    shapes: dict[str, list[int]]
    is_timed: bool


class _Described(Library):
    """A bundle that may not run here, as far as making up its inputs needs it."""

    def __init__(self, bundle: Bundle) -> None:
        def info(tensor: dict[str, Any]) -> TensorInfo:
            return TensorInfo(tensor["name"], tensor["dtype"], tuple(tensor["shape"]))

        self.bundle, entries = bundle, bundle.manifest["entries"].items()
        self._index(
            [Signature(name, name, tuple(map(info, e["inputs"])), ()) for name, e in entries]
        )


def choose_cases(
    bundle: Bundle, batch: Batch, given: Arrays | None, sizes: Mapping[str, Sequence[int]]
) -> list[tuple[Case, Arrays]]:
    """Given inputs go to the entries that they fit, and the others get made-up ones."""
    library, cases = _Described(bundle), list[tuple[Case, Arrays]]()
    names = {entry: variant.name for entry, variant in batch.trials[UNTUNED].entries.items()}
    ranges = {entry: bundle.manifest["entries"][name]["dims"] for entry, name in names.items()}
    known = dict.fromkeys(name for own in ranges.values() for name in own)
    for name in (name for name in sizes if name not in known):
        remedy = suggest(name, known, "open dimensions")
        raise InputError(f'there is no open dimension "{name}"', remedy=remedy)
    fitting = [e for e, name in names.items() if given and _fits(library.signatures[name], given)]
    if given is not None and not fitting:
        raise InputError("the given inputs fit no entry", remedy="Check their names and shapes.")

    def add(entry: str, inputs: Arrays, is_timed: bool) -> None:
        shapes = {name: list(array.shape) for name, array in inputs.items()}
        if not any((case.entry, case.shapes) == (entry, shapes) for case, _ in cases):
            cases.append((Case(entry, shapes, is_timed), inputs))

    for entry, name in names.items():
        if given and entry in fitting:
            add(entry, {t.name: given[t.name] for t in library.signatures[name].inputs}, True)
        else:
            usual = samples.dimension_values(library, name, DEFAULT_SIZE)
            own = {
                d: _within(entry, d, sizes[d], r) for d, r in ranges[entry].items() if d in sizes
            }
            for values in product(*own.values()):
                chosen = usual | dict(zip(own, values, strict=True))
                add(entry, samples.made_up_inputs(library, name, chosen), True)
        if ranges[entry] and entry not in fitting:
            awkward = samples.dimension_values(library, name, _AWKWARD_SIZE, spread=True)
            add(entry, samples.made_up_inputs(library, name, awkward), False)
    return cases


def _within(entry: str, name: str, sizes: Sequence[int], span: Mapping[str, int]) -> list[int]:
    if allowed := [size for size in sizes if max(span["min"], 1) <= size <= span["max"]]:
        return allowed
    message = f'{entry}: "{name}" must lie in {max(span["min"], 1)}..{span["max"]}'
    raise InputError(message, remedy="Give such a size with --dim, or leave it out with --entry.")


def _fits(signature: Signature, given: Arrays) -> bool:
    def fits(info: TensorInfo, array: Any) -> bool:
        sizes = zip(info.shape, array.shape, strict=False)
        is_shaped = all(isinstance(ours, str) or ours == theirs for ours, theirs in sizes)
        return is_shaped and (array.dtype.name, array.ndim) == (info.dtype, len(info.shape))

    return all(info.name in given and fits(info, given[info.name]) for info in signature.inputs)


def plan_of(
    heading: str,
    batch: Batch,
    cases: Sequence[tuple[Case, Arrays]],
    threads: int | None,
    seconds: float,
    traced: bool,
) -> bytes:
    """As runtime/program/trials.c reads it."""

    def text(value: str) -> bytes:
        return numbers(len(value.encode())) + value.encode()

    each = max(int(seconds * 1e9) // sum(case.is_timed for case, _ in cases), 1)
    parts = [text(heading), numbers(threads or 0, traced, LEAST_PASSES, len(cases))]
    for case, inputs in cases:
        names = batch.names(case.entry)
        parts += [
            numbers(each * case.is_timed, len(names)),
            *map(text, names),
            numbers(len(inputs)),
        ]
        for array in map(np.asarray, inputs.values()):
            code = DTYPES[array.dtype.name].code
            parts += [numbers(code, array.itemsize * 8, array.ndim, *array.shape), array.tobytes()]
    return b"".join(parts)
