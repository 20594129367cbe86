"""What low precision costs: a bundle's outputs beside those of an exact reference."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmpack.verify.difference import relative_error, rms_error


@dataclass(frozen=True)
class Accuracy:
    """Over all calls. A row runs along the last axis; rows that are not finite are left out."""

    target: str
    entry: str
    output: str
    causes: list[str]  # "bf16", "tf32", "float16 model", "bfloat16 model", "quantised"
    reference: str
    largest_error: float | None  # the worst call's; None where shapes, infinities or NaN differ
    rms_error: float | None
    least_cosine: float | None  # of any row; None for rows of one element
    top1_agreeing: int | None  # the rows whose largest element is in the same place
    rows: int


Figures = tuple[float | None, float | None, float | None, int | None, int]


def figures(actual: Sequence[NDArray[Any]], exact: Sequence[NDArray[Any]]) -> Figures:
    """The numbers of an `Accuracy`, from each call's output."""
    pairs = [(a.astype("float64"), e.astype("float64")) for a, e in zip(actual, exact, strict=True)]
    largest = max((relative_error(*pair) for pair in pairs), default=0)
    pairs = [(ours, theirs) for ours, theirs in pairs if ours.shape == theirs.shape and ours.size]
    joined = [np.concatenate([[], *(pair[side].ravel() for pair in pairs)]) for side in (0, 1)]
    rms = rms_error(*joined) if pairs else math.inf
    cosines: list[float] = []
    agreeing = 0
    for pair in (pair for pair in pairs if pair[0].ndim and pair[0].shape[-1] > 1):
        ours, theirs = (side.reshape(-1, side.shape[-1]) for side in pair)
        finite = np.isfinite(ours).all(axis=1) & np.isfinite(theirs).all(axis=1)
        ours, theirs = ours[finite], theirs[finite]
        lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
        same = (ours == theirs).all(axis=1).astype("float64")
        cosines += np.divide((ours * theirs).sum(axis=1), lengths, same, where=lengths > 0).tolist()
        # Where the reference has several largest elements, any of them will do.
        chosen = theirs[np.arange(len(theirs)), ours.argmax(axis=1)]
        agreeing += int((chosen == theirs.max(axis=1)).sum())
    return (
        largest if math.isfinite(largest) else None,
        rms if math.isfinite(rms) else None,
        min(*cosines, 1.0) if cosines else None,
        agreeing if cosines else None,
        len(cosines),
    )
