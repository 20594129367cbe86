"""Say what a build made of its tuning records."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from tvmpack.errors import first_few


def warnings(uses: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    """`uses` has each target's "tuning" as in its manifest. Targets may share one file."""
    built = {machine for use in uses.values() for machine in use["machines"]}
    for target, use in uses.items():
        others = {name: n for name, n in use["other_machines"].items() if name not in built}
        texts = list(use["warnings"])
        if others:
            texts.append(
                f"skipped {sum(others.values())} for another target ({first_few(list(others))});"
                f" this one is {', '.join(use['machines'])}"
            )
        yield from (f'tuning records of "{target}": {text}' for text in texts)


def summary(target: str, use: Mapping[str, Any]) -> str:
    tuned, untuned = use["tuned"], use["untuned"]
    text = f"{target}: {tuned} of {tuned + len(untuned)} tunable kernels had a tuning record"
    return text + f"; none for {first_few(untuned)}" * bool(untuned)
