"""What `tune` found, for a person and as JSON."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict

from tvmpack.cli import output
from tvmpack.job import Job
from tvmpack.tuning.batch import settings_text
from tvmpack.tuning.outcome import Outcome


def print_outcomes(done: Sequence[tuple[Job, Outcome]], as_json: bool) -> None:
    if as_json:
        output.print_json({"targets": {job.target_name: _described(job, own) for job, own in done}})
    else:
        for job, outcome in done:
            _print_outcome(job, outcome)


def _described(job: Job, outcome: Outcome) -> dict[str, object]:
    shown = {name: value for name, value in asdict(outcome).items() if name != "used"}
    return {"records": str(job.tuning), **shown}


def _print_outcome(job: Job, outcome: Outcome) -> None:
    count = f"{outcome.candidates} candidate{'s' * (outcome.candidates != 1)}"
    if outcome.pack:
        text = f"Wrote {count} to {outcome.pack}; its README.txt says more."
        print(output.printable(text))
        return
    if outcome.winners:
        rows = [
            (w.name, w.kind, f"{w.speedup:.2f}", settings_text(w.choices)) for w in outcome.winners
        ]
        output.print_table([f"in {job.target_name}", "kind", ">speed-up", "choices"], rows)
        print()
    if outcome.entries:
        unit = "ms (emulated)" if outcome.emulated else "ms"
        times = [
            (
                e.entry,
                output.shapes_text(e.inputs),
                outcome.threads,
                *(f"{value:.3f}" for value in (e.untuned_ms, e.tuned_ms)),
            )
            for e in outcome.entries
        ]
        headings = ["entry", "inputs", ">threads", f">untuned {unit}", f">tuned {unit}"]
        output.print_table(headings, times)
    assert job.tuning
    lines = [
        f"{job.target_name}: measured {count} for {outcome.machine}."
        + " Nothing is left to try." * outcome.is_exhausted,
        f"The records are as they were, since {outcome.reverted}."
        if outcome.reverted
        else f"The records are in {output.shortened(job.tuning)}.",
    ]
    print(output.printable("\n".join(lines)))
