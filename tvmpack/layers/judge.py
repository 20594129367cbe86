"""Decide for each layer of a run whether it is right, is wrong, or only passes an error on."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from tvmpack.dtypes import is_float
from tvmpack.layers.limits import Limit
from tvmpack.layers.parts import Array
from tvmpack.layers.record import Layer, Record
from tvmpack.layers.replay import Expected, Run
from tvmpack.verify.difference import relative_error
from tvmpack.verify.estimate import Estimate

_ROUNDING = re.compile("Quantize|DynamicQuantize|QLinear")
# After those, this share of the elements may be a step apart, of a type with at least 64 of them.
_TIES, _STEP = 1e-3, 1 / 64


@dataclass
class Finding:
    """Errors are relative to the reference's largest magnitude; None where they have no size."""

    index: int
    tensor: str
    shape: list[int] | None
    nodes: list[str]
    operators: list[str]
    kernels: list[str]
    rules: list[str]  # of the offloads that computed it
    result: Literal["ok", "wrong", "inherited", "not compared"] = "not compared"
    own_error: float | None = None
    total_error: float | None = None
    tolerance: float | None = None
    nan: int = 0
    infinite: int = 0
    note: str = ""
    reads: list[int] = field(default_factory=list)


def judge(
    record: Record,
    described: Mapping[str, Any],
    run: Run,
    expected: Mapping[int, Expected],
    tolerance: Callable[[Layer, Collection[str]], Limit],
) -> list[Finding]:
    """`described` is from the manifest. `tolerance` gets a layer, and the types that it reads."""
    findings: list[Finding] = []
    layers: list[Layer] = []
    joining = {index for index, each in expected.items() if each.joins_next}
    for index, layer in enumerate(record.layers):
        layers.append(layer := _joined(layer, layers, joining))
        findings.append(finding := _described(index, layer, described, record.call_nodes))
        if index not in run.layers:
            finding.note = "the run did not reach it"
            continue
        types = [layers[read].dtype for read in layer.reads]
        _measure(finding, run.layers[index], expected[index], tolerance(layer, types))
        spoilt = [findings[i] for i in layer.reads if findings[i].result in ("wrong", "inherited")]
        if finding.result == "wrong" and any(each.nan or each.infinite for each in spoilt):
            # Kernels need not agree on how far such a value spreads.
            finding.result, finding.note = "inherited", "it got NaN or infinity"
        elif finding.result == "ok" and spoilt and not _is_close(finding):
            finding.result = "inherited"
    return findings


def _is_close(finding: Finding) -> bool:
    return finding.total_error is not None and finding.total_error <= (finding.tolerance or 0)


def _joined(layer: Layer, earlier: list[Layer], joining: Collection[int]) -> Layer:
    """With the layers before it whose results the reference does not have."""
    parts = [*(earlier[read] for read in layer.reads if read in joining), layer]
    nodes = {name: op for part in parts for name, op in part.nodes.items()}
    reads = sorted({read for part in parts for read in part.reads if read not in joining})
    calls = sorted({call for part in parts for call in part.calls})
    return Layer(layer.name, layer.dtype, layer.stored_dtype, nodes, tuple(reads), tuple(calls))


def _described(
    index: int, layer: Layer, entry: Mapping[str, Any], call_nodes: Sequence[Sequence[str]]
) -> Finding:
    placed = (entry.get("placement") or {}).get("placed", [])
    nodes = set(layer.nodes)
    if not {"If", "Loop", "Scan"}.isdisjoint(layer.nodes.values()):
        nodes.update(node for call in layer.calls for node in call_nodes[call])
    rules = dict.fromkeys(item["rule"] for item in placed if nodes.intersection(item["nodes"]))
    return Finding(
        index=index,
        tensor=layer.name,
        shape=None,
        nodes=list(layer.nodes),
        operators=list(layer.nodes.values()),
        kernels=list(dict.fromkeys(entry["calls"][call] for call in layer.calls)),
        rules=list(rules),
        reads=list(layer.reads),
    )


def _measure(finding: Finding, actual: Array, expected: Expected, allowed: Limit) -> None:
    limit = max(allowed)
    finding.shape = list(actual.shape)
    if is_float(actual.dtype.name):
        finding.nan, finding.infinite = int(np.isnan(actual).sum()), int(np.isinf(actual).sum())
    if expected.whole is not None:
        finding.total_error = _shown(relative_error(actual, expected.whole))
    wanted = expected.own
    if wanted is None:
        finding.note = expected.reason
        return
    if isinstance(wanted, Estimate):
        limit, wanted = max(wanted.tolerance, allowed.rounding), wanted.nearest(actual)
    elif expected.spread is not None:
        limit = expected.spread
    error = relative_error(actual, wanted)
    finding.own_error, finding.tolerance = _shown(error), limit
    if error <= limit:
        finding.result = "ok"
    elif any(map(_ROUNDING.match, finding.operators)) and _differs_at_ties(actual, wanted, limit):
        finding.result, finding.note = "ok", "a few elements are rounded the other way"
    else:
        finding.result, finding.note = "wrong", _difference(actual, wanted)


def _shown(error: float) -> float | None:
    return error if math.isfinite(error) else None


def _differs_at_ties(actual: Array, wanted: Array, limit: float) -> bool:
    if relative_error(actual, wanted) == math.inf:
        return False
    ours, theirs = actual.astype("float64"), wanted.astype("float64")
    gaps, scale = np.abs(ours - theirs), np.abs(theirs).max()
    step = scale * _STEP if is_float(wanted.dtype.name) else 1
    return bool(gaps.max() <= step and (gaps > limit * scale).sum() <= 1 + _TIES * gaps.size)


def _difference(actual: Array, wanted: Array) -> str:
    if actual.shape != wanted.shape or actual.dtype != wanted.dtype:
        return f"it is {actual.dtype}{list(actual.shape)}, not {wanted.dtype}{list(wanted.shape)}"
    ours, theirs = actual.astype("float64"), wanted.astype("float64")
    with np.errstate(all="ignore"):
        same = (actual == wanted) | (np.isnan(ours) & np.isnan(theirs))
        gaps = np.where(same, -1, np.nan_to_num(np.abs(ours - theirs), nan=np.inf))
    at = np.unravel_index(gaps.argmax(), gaps.shape)
    texts = [f"{float(a[at]):.7g}" if is_float(a.dtype.name) else a[at] for a in (actual, wanted)]
    return "at {} it is {}, and should be {}".format(list(map(int, at)), *texts)
