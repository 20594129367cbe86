"""Operators' attributes in one form, whichever front end they come from, and their defaults."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tvmpack.compiler.ir.expr import Buffer
from tvmpack.compiler.ir.steps import Operator, Step
from tvmpack.compiler.offload import names

# Where Relax and ONNX have the same operator, these must hold for both.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "matmul": {"trans_a": 0, "trans_b": 0, "alpha": 1.0, "beta": 1.0},
    "conv": {"group": 1},
    "max_pool": {"ceil_mode": 0},
    "avg_pool": {"ceil_mode": 0, "count_include_pad": 0},
    **{kind: {"axis": -1, "flatten": 0} for kind in names.FLATTENING},
    "gelu": {"approximate": "none"},
    "leaky_relu": {"alpha": 0.01},
    "clip": {"min": -math.inf, "max": math.inf},
    "layer_norm": {"axis": -1, "epsilon": 1e-5},
}


def described(
    name: str,
    kind: str,
    inputs: Sequence[Buffer | None],
    outputs: Sequence[Buffer],
    steps: list[Step],
    given: Mapping[str, Any],
    defaults: Mapping[str, Any] | None = None,
) -> Operator:
    """Axes count from the front. An attribute without a default is always unusual."""
    family = names.family(kind)
    usual = {**(defaults or {}), **_DEFAULTS.get(family, {})}
    rank = len(inputs[0].shape) if inputs and inputs[0] else 0
    if family in names.WINDOWED:
        ones = (1,) * (rank - 2)
        usual.update(strides=ones, dilations=ones, pads=(0, 0) * (rank - 2))
    if family == "conv" and inputs[1]:
        usual["kernel_shape"] = tuple(inputs[1].shape[2:])
    if kind == "clip" and "int" in outputs[0].dtype:
        # C leaves it undefined which integer an infinity becomes.
        limits = np.iinfo(outputs[0].dtype)
        usual.update(min=limits.min, max=limits.max)
    values = {**usual, **given}
    if kind.startswith("reduce_"):
        every = () if values.pop("noop_with_empty_axes", 0) else range(rank)
        values["axes"] = tuple(sorted(axis % rank for axis in values.get("axes") or every))
        # The output's memory is the same either way.
        usual["keepdims"] = values.setdefault("keepdims", 1)
    if kind == "transpose":
        values["perm"] = tuple(axis % rank for axis in values.get("perm") or range(rank)[::-1])
    if kind == "split":
        values["split"] = tuple(part.shape[values["axis"]] for part in outputs)
        usual["split"] = values["split"][:1] * len(outputs)
    for table in (values, usual):
        if isinstance(table.get("axis"), int) and table["axis"] < 0:
            table["axis"] += len(outputs[0].shape) if kind == "one_hot" else rank
    unusual = frozenset(key for key, value in values.items() if not _same(value, usual.get(key)))
    present = list(inputs)
    while present and present[-1] is None:
        present.pop()
    return Operator(name, kind, present, list(outputs), steps, values, unusual)


def _same(value: Any, usual: Any) -> bool:
    if isinstance(value, float) and isinstance(usual, float):
        return math.isclose(value, usual, rel_tol=1e-7)  # ONNX stores them as float32
    return bool(value == usual)
