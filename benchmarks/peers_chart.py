"""The README's chart of peers.py's results. Bars start at a tie, so that a loss points left."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from peers_table import ROWS, Result, by_row, on_threads

# For the fewest threads, and for more.
_WINS, _LOSSES = ("#1f6fb4", "#8fbfe6"), ("#c62f2f", "#ee9d94")
_INCHES_PER_MODEL, _INCHES_PER_PANEL = 0.36, 0.6


def draw(results: Sequence[Result], cpu: str, path: Path) -> None:
    panels = {row: own for row, own in by_row(results).items() if own}
    counts = [len({result.model for result in own}) for own in panels.values()]
    threads = sorted({result.threads for result in results})
    height = 0.6 + sum(_INCHES_PER_PANEL + _INCHES_PER_MODEL * count for count in counts)
    # Half the speed is as far from a tie as twice the speed.
    logs = [math.log2(speed) for result in results for speed in (result.speed, result.bar)]
    span = min(*logs, -0.15) - 0.15, max(*logs, 0.5) + 0.15
    with matplotlib.rc_context({"font.size": 9, "svg.hashsalt": "", "svg.fonttype": "none"}):
        figure = Figure(figsize=(7.6, height), layout="constrained", facecolor="white")
        plots = figure.subplots(len(panels), squeeze=False, height_ratios=counts)[:, 0]
        for plot, (row, own) in zip(plots, panels.items(), strict=True):
            _panel(plot, own, threads, span)
            title = f"{ROWS[row].title}: speed against {ROWS[row].against}"
            plot.set_title(title, loc="left", fontsize=10, fontweight="bold")
        keys: list[Any] = [Patch(color=_WINS[n > threads[0]], label=on_threads(n)) for n in threads]
        keys.append(Patch(color=_LOSSES[0], label="slower than the peer"))
        keys.append(Line2D([], [], color="black", marker="|", ls="", label="our target"))
        figure.legend(handles=keys, loc="outside lower center", ncols=5, frameon=False, title=cpu)
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _panel(
    plot: Any, results: Sequence[Result], threads: Sequence[int], span: tuple[float, float]
) -> None:
    titles, thickness = list(dict.fromkeys(r.title for r in results)), 0.8 / len(threads)
    for r in results:
        place = titles.index(r.title) - 0.4 + (threads.index(r.threads) + 0.5) * thickness
        length, bar = math.log2(r.speed), math.log2(r.bar)
        colour = (_LOSSES if length < 0 else _WINS)[r.threads > threads[0]]
        plot.barh(place, length, thickness, color=colour)
        plot.vlines(bar, place - thickness / 2, place + thickness / 2, color="black", linewidth=1.2)
        label = f" {r.speed:.2f}×{' (differs)' * bool(r.differs_from)} "
        at, side = (min(length, bar), "right") if length < 0 else (max(length, bar), "left")
        plot.text(at, place, label, ha=side, va="center_baseline", fontsize=8)
    ticks = [
        t for t in (0.25, 0.5, 0.67, 0.8, 1, 1.25, 1.5, 2, 3, 4) if span[0] < math.log2(t) < span[1]
    ]
    plot.axvline(0, color="#555555", linewidth=0.8)
    plot.set_xticks(list(map(math.log2, ticks)), [f"{tick:g}×" for tick in ticks])
    plot.set_yticks(range(len(titles)), titles)
    plot.set(xlim=span, ylim=(len(titles) - 0.5, -0.5))
    plot.tick_params(left=False)
    plot.spines[["top", "right", "left"]].set_visible(False)
