"""Divide a budget into rounds, from what the earlier ones have cost."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import NamedTuple

from tvmpack.tuning.cases import LEAST_PASSES

# More rounds build on each other's winners, but each must link a library.
_ROUNDS = 5
_LONGEST_ROUND = 60
_MEASURING_SHARE = 0.3
_FIRST_TRIALS, _MOST_TRIALS = 4, 16


class Size(NamedTuple):
    trials: int
    kernels: int
    seconds: float  # for measuring


@dataclass
class Pace:
    budget: float
    kernel_seconds: float  # to compile one, on all cores
    other_seconds: float = 2.0  # of a round, mostly to link
    run_seconds: float | None = None  # to run one trial once

    def __post_init__(self) -> None:
        self._deadline = time.monotonic() + self.budget

    @property
    def last_seconds(self) -> float:
        """For timing the whole, at the end."""
        return min(self.budget / 30, 10)

    @property
    def left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def next_round(self) -> Size | None:
        """None if there is only time for the last check. There is always a first."""
        trial_seconds = (LEAST_PASSES + 3) * (self.run_seconds or 0)
        reserve = self.other_seconds + max(self.last_seconds, 3 * trial_seconds)
        left = self.left - reserve
        overhead = self.other_seconds + 2 * trial_seconds
        if self.run_seconds is not None and left < overhead + trial_seconds + self.kernel_seconds:
            return None
        usual = max(min(self.budget / _ROUNDS, _LONGEST_ROUND), 4 * overhead)
        seconds = left if left < 1.4 * usual else usual
        measuring = max(_MEASURING_SHARE * seconds, 0)
        trials = _FIRST_TRIALS
        if self.run_seconds is not None:
            fitting = int(measuring / max(trial_seconds, 1e-3)) - 2
            trials = min(max(fitting, 1 + (seconds > 3 * overhead)), _MOST_TRIALS)
        compiling = seconds - self.other_seconds - max(measuring, (trials + 2) * trial_seconds)
        return Size(trials, max(int(compiling / self.kernel_seconds), trials), measuring * 2 / 3)
