"""The bars that peers.py holds its results to, and their table for the benchmark page."""

from __future__ import annotations

import re
import statistics
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tvmpack.bench.runtimes import PEERS

_BOTH = ("onnxruntime", "openvino")
_START, _END = "<!-- benchmarks/peers.py writes from here -->", "<!-- to here -->"


@dataclass(frozen=True)
class Row:
    title: str
    rivals: tuple[str, ...]  # the faster of these sets the pace
    bar: float
    shown: tuple[str, ...] = _BOTH
    mean_bar: float | None = None
    own_bars: dict[str, float] = field(default_factory=dict)  # by model

    @property
    def against(self) -> str:
        titles = [PEERS[peer].title for peer in self.rivals]
        return f"the faster of {' and '.join(titles)}" if len(titles) > 1 else titles[0]


ROWS = {
    "untuned": Row("float32, untuned", ("onnxruntime",), 1.0, mean_bar=1.15),
    "tuned": Row("float32, tuned", _BOTH, 1.05, own_bars={"resnet50": 1.2, "resnet50_b8": 1.2}),
    "bf16": Row("bfloat16", ("openvino",), 0.95, shown=("openvino",)),
    "quantised": Row("Quantised", ("onnxruntime",), 1.0),
}


@dataclass(frozen=True)
class Result:
    row: str
    model: str
    title: str
    threads: int
    ms: float
    peer_ms: dict[str, float]
    versions: dict[str, str]
    differs_from: list[str]
    tuned_seconds: float

    @property
    def key(self) -> tuple[str, str, int]:
        return self.row, self.model, self.threads

    @property
    def speed(self) -> float:
        return min(self.peer_ms[peer] for peer in ROWS[self.row].rivals) / self.ms

    @property
    def bar(self) -> float:
        return ROWS[self.row].own_bars.get(self.model, ROWS[self.row].bar)

    @property
    def verdict(self) -> str:
        return "differs" if self.differs_from else "met" if self.speed >= self.bar else "missed"


def by_row(results: Sequence[Result]) -> dict[str, list[Result]]:
    return {row: [result for result in results if result.row == row] for row in ROWS}


def _means(results: Sequence[Result]) -> dict[int, float]:
    return {
        threads: statistics.geometric_mean(r.speed for r in results if r.threads == threads)
        for threads in sorted({result.threads for result in results})
    }


def on_threads(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"


def misses(results: Sequence[Result]) -> Iterator[str]:
    for row, own in by_row(results).items():
        for r in own:
            which = f"{ROWS[row].title}: {r.title} on {on_threads(r.threads)}"
            if r.differs_from:
                yield f"{which} differs from {' and '.join(r.differs_from)}"
            elif r.verdict == "missed":
                yield f"{which} is {r.speed:.3f}×, below {r.bar:.2f}×"
        for threads, mean in _means(own).items():
            if mean < (bar := ROWS[row].mean_bar or 0):
                which = f"{ROWS[row].title}: the mean on {on_threads(threads)}"
                yield f"{which} is {mean:.3f}×, below {bar:.2f}×"


def markdown(results: Sequence[Result], wanted: Mapping[str, int], cpu: str, cores: int) -> str:
    """`wanted` is how many results each row has when it is complete."""
    versions = {f"{PEERS[p].title} {v}" for r in results for p, v in r.versions.items()}
    parts = [f"Measured on {cores} cores ({cpu}), against {' and '.join(sorted(versions))}."]
    for name, own in by_row(results).items():
        row = ROWS[name]
        parts.append(f"### {row.title}")
        if not own:
            needs = " It needs a CPU with instructions for it." * (name == "bf16")
            parts.append(f"Not measured on this machine.{needs}")
            continue
        notes = [f"Speed is against {row.against}."]
        means = _means(own)
        each = " and ".join(f"{mean:.2f}× on {on_threads(n)}" for n, mean in means.items())
        notes.append(f"Its geometric mean is {each}.")
        if row.mean_bar:
            verdict = "met" if min(means.values()) >= row.mean_bar else "**missed**"
            notes.append(f"The bar for that, {row.mean_bar:.2f}×, is {verdict}.")
        if seconds := max(result.tuned_seconds for result in own):
            notes.append(f"Tuning took at most {seconds / 60:.1f} minutes a model.")
        if len(own) < wanted[name]:
            notes.append(f"Only {len(own)} of {wanted[name]} cases have been measured.")
        parts += [textwrap.fill(" ".join(notes), 100), _table(row, own)]
    return "\n\n".join(parts)


def _table(row: Row, results: Sequence[Result]) -> str:
    times = [f"{title}, ms" for title in (*(PEERS[peer].title for peer in row.shown), "tvmpack")]
    lines = [["model", "threads", *times, "speed", "bar"]]
    lines.append(["---"] * len(lines[0]))
    for r in results:
        times = [f"{ms:.2f}" for ms in (*map(r.peer_ms.__getitem__, row.shown), r.ms)]
        verdict = "met" if r.verdict == "met" else f"**{r.verdict}**"
        lines.append(
            [r.title, str(r.threads), *times, f"{r.speed:.2f}×", f"{r.bar:.2f}×: {verdict}"]
        )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def put_into(page: Path, text: str) -> None:
    pattern, section = f"(?s){re.escape(_START)}.*?{_END}", f"{_START}\n\n{text}\n\n{_END}"
    before = page.read_text() if page.exists() else ""
    after, count = re.subn(pattern, lambda _: section, before)
    page.write_text(after if count else f"{before}\n{section}\n".lstrip())
