"""The placement report, as `build` and `inspect` print it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from tvmpack.errors import first_few

Rows = Iterator[tuple[str, str]]


def _listed(names: Sequence[str], whole: bool) -> str:
    return ", ".join(names) if whole else first_few(names)


def rows(placement: dict[str, Any], whole: bool) -> Rows:
    """A label and a text for each line. Unless `whole`, long lists are cut short."""
    by_rule: dict[str, list[str]] = {}
    for item in placement["placed"]:
        by_rule.setdefault(item["rule"], []).append(" + ".join(item["nodes"]))
    for rule, matches in by_rule.items():
        yield "offloaded", f"{rule}: {_listed(matches, whole)}"
    if regions := {item["region"] for item in placement["placed"]}:
        yield "regions", str(len(regions))
    by_reason: dict[tuple[str, str], list[str]] = {}
    for item in placement["declined"]:
        by_reason.setdefault((item["rule"], item["reason"]), []).append(item["node"])
    for (rule, reason), nodes in by_reason.items():
        yield "declined", f"{_listed(nodes, whole)}: {reason} ({rule})"
    if placement["kept"]:
        yield "kept", _listed(placement["kept"], whole)
