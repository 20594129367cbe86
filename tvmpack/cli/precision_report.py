"""Say what a build made of `precision`, and what `verify` found that it costs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tvmpack.cli import output

if TYPE_CHECKING:
    from tvmpack.verify.accuracy import Accuracy


def summary(target: str, entry: str, used: Mapping[str, Any]) -> str:
    """`used` is the entry's "precision" in the manifest."""
    start = f"{target}: {entry} allows {used['asked']}"
    if not used["operands"]:
        return f"{start}, but stays exact: {used['reason']}"
    count = len(used["calls"])
    text = f"{start}: {count} kernel{'s' * (count != 1)} may round operands to {used['operands']}"
    if used["share"] is not None:
        text += f" ({used['share']:.0%} of the multiply-adds)"
    if used["widened_on"]:
        text += f"; on {', '.join(used['widened_on'])} they are widened again, which is slower"
    return text


def print_accuracy(found: Sequence[Accuracy], inputs_are_given: bool) -> None:
    def number(value: float | None) -> str:
        return "differs" if value is None else f"{value:.1e}"

    rows = [
        (
            a.target,
            a.entry,
            a.output,
            ", ".join(a.causes) or "none",
            number(a.largest_error),
            number(a.rms_error),
            "" if a.least_cosine is None else f"{a.least_cosine:.6f}",
            "" if a.top1_agreeing is None else f"{a.top1_agreeing} of {a.rows}",
            a.reference,
        )
        for a in found
    ]
    print("\nWhat low precision costs")
    headings = ["target", "entry", "output", "cause", ">largest error", ">RMS error"]
    output.print_table([*headings, ">least cosine", ">same top-1", "against"], rows)
    if not inputs_are_given:
        output.note("These inputs are made up. Decide on real ones, given with --inputs.")
