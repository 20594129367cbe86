"""The calls on which `verify` judges an entry."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmpack.arrays import converted
from tvmpack.dtypes import is_float
from tvmpack.errors import ArgumentError
from tvmpack.loader import samples
from tvmpack.loader.library import Library
from tvmpack.loader.samples import Arrays

# Open dimensions are tried near each of these.
SIZES = (1, 7, 37)
# For a model that refuses all of the above.
LARGER_SIZES = (64, 128, 224, 256)
# The top of a dimension's range is tried too, unless it is above this.
MAX_TOP = 512
MORE_SEEDS = 6

Results = Sequence[NDArray[Any]]


@dataclass(frozen=True)
class Trial:
    inputs: Arrays
    outputs: Results
    is_daring: bool = False  # the model may not be meant for such inputs


def run_trials(library: Library, entry: str, given: Arrays | None) -> Iterator[Trial]:
    """On the given inputs, or on made-up ones. Raises `ArgumentError` if the entry takes none."""
    run = partial(_run, library, entry)
    if given is not None:
        names = [info.name for info in library.signatures[entry].inputs]
        if missing := [name for name in names if name not in given]:
            raise ArgumentError(f'{entry}: the file has no array "{missing[0]}"')
        yield run({name: given[name] for name in names})
        return
    tried: list[dict[str, int]] = []
    fitting: list[tuple[dict[str, int], Trial]] = []
    refusals: list[ArgumentError] = []
    for wanted in (*SIZES, *LARGER_SIZES):
        sizes = samples.dimension_values(library, entry, wanted, spread=wanted in SIZES[1:])
        if sizes in tried or (wanted in LARGER_SIZES and fitting):
            continue
        inputs = samples.made_up_inputs(library, entry, sizes, seed=len(tried))
        tried.append(sizes)
        for attempt in _ever_tamer(inputs):
            try:
                fitting.append((sizes, run(attempt)))
                break
            except ArgumentError as error:
                refusals.append(error)
    if not fitting:
        raise refusals[-1]
    yield from (trial for _, trial in fitting)
    others = [samples.made_up_inputs(library, entry, s) for s in _ends(library, entry, tried)]
    others += _other_values(library, entry, *fitting[min(len(fitting) - 1, 1)])
    if any(not np.isfinite(output).all() for _, trial in fitting for output in trial.outputs):
        others += _positive(fitting[-1][1].inputs)
    for inputs in others:
        with suppress(ArgumentError):
            yield run(inputs, is_daring=True)


def smallest_trials(library: Library, entry: str, trials: Sequence[Trial]) -> Iterator[Trial]:
    """More values at the shapes of the first of `trials`."""
    infos, first = library.signatures[entry].inputs, trials[0].inputs
    axes = (zip(info.shape, first[info.name].shape, strict=True) for info in infos)
    known = {name: size for pairs in axes for name, size in pairs if isinstance(name, str)}
    sizes = samples.dimension_values(library, entry, 1) | known
    for seed in range(len(trials), len(trials) + MORE_SEEDS):
        with suppress(ArgumentError):
            yield _run(library, entry, samples.made_up_inputs(library, entry, sizes, seed))


def _run(library: Library, entry: str, inputs: Arrays, is_daring: bool = False) -> Trial:
    result = library[entry](inputs)
    return Trial(inputs, result if isinstance(result, tuple) else [result], is_daring)


def _integers(inputs: Arrays) -> Arrays:
    return {n: a for n, a in inputs.items() if a.dtype.kind in "iu" and not samples.is_mask(n)}


def _ever_tamer(inputs: Arrays) -> Iterator[Arrays]:
    """For indices that the model also shifts, and for divisors."""
    yield inputs
    integers = _integers(inputs)
    if any((array > 1).any() for array in integers.values()):
        yield inputs | {name: np.asarray(a % 2, a.dtype) for name, a in integers.items()}
    if integers:
        yield inputs | {name: np.ones_like(array) for name, array in integers.items()}


def _ends(library: Library, entry: str, tried: Sequence[Mapping[str, int]]) -> list[dict[str, int]]:
    """An empty cache, and each bounded dimension at the top of its range."""
    spans = library.bundle.manifest["entries"][entry]["dims"]
    ends = [{name: span["max"]} for name, span in spans.items() if span["max"] <= MAX_TOP]
    ends = [end for end in ends if not any(end.items() <= sizes.items() for sizes in tried)]
    found = [samples.fitted(library, entry, {**tried[0], **end}) for end in ends]
    if empty := {name: 0 for name, span in spans.items() if "past" in name and span["min"] == 0}:
        found.append(samples.fitted(library, entry, {**tried[min(len(tried) - 1, 1)], **empty}))
    return found


def _other_values(
    library: Library, entry: str, sizes: Mapping[str, int], trial: Trial
) -> Iterator[Arrays]:
    """Many a fault does not show on 0 and 1, or on one side of a switch."""
    inputs, random = trial.inputs, np.random.default_rng(0)
    switches = {n: np.asarray(~a) for n, a in inputs.items() if a.dtype == bool and a.size == 1}
    if switches:
        yield inputs | switches
    described = library.bundle.manifest["entries"][entry]
    is_offloaded = (described.get("placement") or {}).get("placed")
    # Neither a vendor's function nor handwritten TIR need check an index.
    if not described.get("checks_indices", is_offloaded) or (
        is_offloaded and any(re.search("gather|scatter", call) for call in described["calls"])
    ):
        return
    indices = samples.index_ranges(library, entry, sizes)
    free = {name: array for name, array in _integers(inputs).items() if name not in indices}

    def wider(array: NDArray[Any], signs: Sequence[int]) -> NDArray[Any]:
        top = np.iinfo(array.dtype).max if array.itemsize == 1 and -1 in signs else 9
        values = random.integers(2, top + 1, array.shape)
        signed = values * random.choice(signs, array.shape) if array.dtype.kind == "i" else values
        return np.asarray(signed, array.dtype)

    for signs in ([1], [1, -1]) if free else ():
        yield inputs | {name: wider(array, signs) for name, array in free.items()}


def _positive(inputs: Arrays) -> Iterator[Arrays]:
    """Where a logarithm or a root gave NaN, nothing was compared."""
    random = np.random.default_rng(0)
    floats = {n: a for n, a in inputs.items() if is_float(a.dtype.name) and not samples.is_mask(n)}
    if floats:
        yield inputs | {
            name: converted(random.uniform(0.1, 1, array.shape), array.dtype.name)
            for name, array in floats.items()
        }
