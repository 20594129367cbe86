"""Whether a manifest has the form that its readers count on. Wheels run this, without Pydantic.

What only `inspect` and `verify --layers` read, they check themselves.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from tvmpack import limits
from tvmpack.dims import MAX_DIM
from tvmpack.dtypes import DTYPES

# A type, a test, [the items' form], {str: the values' form}, or each key's form. A key that ends
# in "?" may be missing, as it is from older bundles.
Form = type | Callable[[Any], object] | list[Any] | dict[Any, Any]

_MOST_RULE_DEPTH = 100


def damage(manifest: dict[str, Any]) -> str | None:
    """The path of the first key that is missing or wrong."""
    if (path := _misfit(manifest, _MANIFEST)) is not None:
        return ".".join(map(str, path))
    for name, entry in manifest["entries"].items():
        if "shape_rules" in entry:
            path = _misfit(entry["shape_rules"], _rules_form(entry))
            if path is not None:
                return ".".join(map(str, ["entries", name, "shape_rules", *path]))
    return None


def _misfit(value: Any, form: Form) -> list[Any] | None:
    if isinstance(form, type):
        return None if type(value) is form else []
    if callable(form):
        return None if form(value) else []
    if type(value) is not type(form):
        return []
    parts: list[tuple[Any, Form]]
    if isinstance(form, list):
        parts = [(position, form[0]) for position in range(len(value))]
    elif str in form:
        parts = [(key, form[str]) for key in value]
    else:
        if missing := [key for key in form if key not in value and not key.endswith("?")]:
            return missing[:1]
        parts = [(key.rstrip("?"), form[key]) for key in form if key.rstrip("?") in value]
    for key, inner in parts:
        if (path := _misfit(value[key], inner)) is not None:
            return [key, *path]
    return None


def _fits(value: Any, form: Form) -> bool:
    return _misfit(value, form) is None


def _is_number(value: Any) -> bool:
    return type(value) is int and abs(value) < 1 << 64


def _is_file_name(value: Any) -> bool:
    is_plain = isinstance(value, str) and re.fullmatch(r"[^/\\\0\ud800-\udfff]+", value)
    return bool(is_plain) and value not in (".", "..") and len(value.encode()) < 256


def _is_range(span: Any) -> bool:
    return _fits(span, {"min": int, "max": int}) and 0 <= span["min"] <= span["max"] <= MAX_DIM


def _is_shape(shape: Any) -> bool:
    has_sizes = _fits(shape, [lambda size: isinstance(size, str) or _is_number(size)])
    return has_sizes and len(shape) <= limits.AXES


def _rules_form(entry: dict[str, Any]) -> Form:
    """Of what `shape_rules.describe` writes."""
    ranks = [len(tensor["shape"]) for tensor in entry["inputs"]]

    def is_rule(rule: Any, measures: bool = False, depth: int = 0) -> bool:
        match rule:
            case ["size", int(position), int(axis)]:
                return 0 <= position < len(ranks) and 0 <= axis < ranks[position]
            case ["measured", int()]:
                return measures
            case ["floordiv" | "min" | "max", _, _] | ["sum" | "product", *_]:
                is_shallow = depth < _MOST_RULE_DEPTH
                return is_shallow and all(is_rule(part, measures, depth + 1) for part in rule[1:])
        return _is_number(rule)

    def is_span(span: Any) -> bool:
        return _fits(span, [is_rule]) and len(span) == 3 and _fits(span[1:], [int])

    return {
        "looseness": int,
        "ranges": [is_span],
        "inputs": [[is_rule]],
        "outputs": [[lambda rule: is_rule(rule, measures=True)]],
        "requirements?": [is_rule],
        "indices?": {str: is_rule},
    }


_TENSOR = {"name": str, "dtype": lambda name: name in list(DTYPES), "shape": _is_shape}
_TUNING = {
    "machines": [str],
    "tuned": _is_number,
    "untuned": [str],
    "other_machines": {str: _is_number},
    "warnings": [str],
}
_MANIFEST = {
    # It goes into generated C.
    "name": lambda name: isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII),
    "library": _is_file_name,
    "params": _is_file_name,
    "files": lambda files: isinstance(files, dict) and all(map(_is_file_name, files)),
    "target": dict,
    "needs?": {"libraries?": [str], "cpus?": [{"features": [str]}]},
    "entries": {
        str: {
            "inputs": [_TENSOR],
            "outputs": [_TENSOR],
            "dims": {str: _is_range},
            "calls": [str],
            "placement?": lambda placement: placement is None or _fits(placement, {"placed": list}),
        }
    },
    "tuning?": lambda use: use is None or _fits(use, _TUNING),
    "built_from?": {"target": dict, "entries": {str: dict}},
}
