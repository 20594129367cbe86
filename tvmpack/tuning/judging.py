"""Turn a batch's results into verdicts: who is at fault, and who is faster."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tvmpack.tuning.batch import CURRENT, UNTUNED, Rejection, Site, Trial, settings_text
from tvmpack.tuning.results import Results

# A smaller gain is not worth a record.
LEAST_GAIN = 0.01
# The share of the confirming passes that a winner must win.
_AGREEMENT = 0.75

# A time in each pass.
Series = Mapping[int, float]


def typical(times: Sequence[float]) -> float:
    """A busy machine only adds time, so the slower half is left out."""
    return statistics.fmean(sorted(times)[: (len(times) + 1) // 2])


def speedup(old: Series, new: Series) -> float:
    passes = old.keys() & new.keys()
    before, after = (typical([own[p] for p in passes]) if passes else 0 for own in (old, new))
    return before / after if before and after else 1.0


def is_faster(old: Series, new: Series) -> bool:
    """Both clearly, and steadily."""
    passes = old.keys() & new.keys()
    wins = sum(new[p] < old[p] for p in passes)
    is_steady = len(passes) >= 3 and wins >= _AGREEMENT * len(passes)
    return is_steady and speedup(old, new) > 1 + LEAST_GAIN


def half(series: Series, parity: int) -> Series:
    return {number: time for number, time in series.items() if number % 2 == parity}


@dataclass(frozen=True)
class Arm:
    """One setting of a site, with its time as a share of the current whole."""

    settings: dict[str, str]
    series: Series


class Judge:
    def __init__(self, results: Results) -> None:
        self._results, self._trials = results, results.heading.batch.trials
        cases = enumerate(results.heading.cases)
        self._cases = [(number, case) for number, case in cases if number not in results.skipped]
        self._timed = [(number, case.entry) for number, case in self._cases if case.is_timed]
        self._blamed = [self._blame(number) for number in range(len(self._trials))]
        # Each case counts alike, however long it takes.
        self._wholes = {
            number: typical(list(series.values())) * len(self._timed)
            for number, _ in self._timed
            if (series := self.whole(number, CURRENT) or self.whole(number, UNTUNED))
        }

    def whole(self, case: int, trial: int) -> Series:
        name = self._trials[trial].entries[self._results.heading.cases[case].entry].name
        return {p: times[0] for p, times in self._results.times[case, name].items()}

    def rejections(self) -> Iterator[Rejection]:
        for trial, blamed in zip(self._trials, self._blamed, strict=True):
            for signature, reason in blamed.items():
                site = trial.sites[signature]
                yield Rejection(signature, site.note, site.settings, reason)

    def shares(self) -> dict[str, float]:
        """Of every site, those of other algorithms too."""
        trials = [*self._trials[CURRENT + 1 :], self._trials[CURRENT]]
        latest = {signature: trial for trial in trials for signature in trial.sites}
        found = {key: self._series(trial, trial.sites[key]) for key, trial in latest.items()}
        return {key: typical(list(series.values())) for key, series in found.items() if series}

    def arms(self, signature: str) -> dict[str, Arm]:
        """By their settings' text. All trials with one setting are samples of it."""
        current, found = self._trials[CURRENT].sites[signature], dict[str, list[Series]]()
        settings = {}
        for number, (trial, blamed) in enumerate(zip(self._trials, self._blamed, strict=True)):
            site = trial.sites.get(signature)
            if site is None or signature in blamed:
                continue
            if site.kind == "layer":
                # Elsewhere its kernels may be candidates themselves.
                is_comparable = number == CURRENT or site.settings != current.settings
            else:
                is_comparable = _counts(site) == _counts(current)
            if is_comparable and (series := self._series(trial, site)):
                found.setdefault(text := settings_text(site.settings), []).append(series)
                settings[text] = site.settings
        return {text: Arm(settings[text], _pooled(own)) for text, own in found.items()}

    def _series(self, trial: Trial, site: Site) -> Series:
        """Empty unless the trial has been checked in every case that has the site."""
        keys = {
            n: (n, trial.entries[c.entry].name) for n, c in self._cases if c.entry in site.calls
        }
        timed = [(n, entry) for n, entry in self._timed if n in keys and self._wholes.get(n)]
        if not timed or not self._results.checked.issuperset(keys.values()):
            return {}
        times = self._results.times

        def share(case: int, entry: str, turn: int) -> float:
            calls = times[keys[case]][turn][1:]
            return sum(calls[i] for i in site.calls[entry] if i < len(calls)) / self._wholes[case]

        passes = set.intersection(*(set(times[keys[number]]) for number, _ in timed))
        return {turn: sum(share(*case, turn) for case in timed) for turn in passes}

    def _blame(self, number: int) -> dict[str, str]:
        """The sites that are at fault in a trial, and why. If that is unclear, all may be."""
        trial, blamed = self._trials[number], dict[str, str]()
        faults = self._results.faults
        for entry, variant in trial.entries.items():
            inherited = faults.get(self._trials[CURRENT].entries[entry].name) and number != CURRENT
            suspects = [s for s in trial.varied if entry in trial.sites[s].calls]
            own: dict[str, str] = {}
            for fault in faults.get(variant.name, ()):
                near = [s for s in suspects if trial.sites[s].meets(entry, fault.calls)]
                unexplained = not inherited and (fault.calls or not own)
                own = dict.fromkeys(near or suspects * bool(unexplained), fault.reason) | own
            blamed |= own
        return blamed


def _counts(site: Site) -> dict[str, int]:
    return {entry: len(calls) for entry, calls in site.calls.items()}


def _pooled(samples: Sequence[Series]) -> Series:
    passes = {turn for series in samples for turn in series}
    return {turn: statistics.median(s[turn] for s in samples if turn in s) for turn in passes}
