"""Decide what to try next, and keep what wins. It changes one choice at a time, and then two."""

from __future__ import annotations

import heapq
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations

from tvmpack.tuning import judging
from tvmpack.tuning.batch import CURRENT, Rejection, Site, Trial, settings_text
from tvmpack.tuning.judging import Judge
from tvmpack.tuning.orders import Wish
from tvmpack.tuning.results import Results
from tvmpack.tuning_records import Record

Settings = dict[str, str]
# Each of these trials lowers the models again.
_MOST_LAYER_TRIALS = 3
# A change that loses more than this alone is not tried in company.
_HOPELESS = -0.05
_MOST_TRIES = 80  # for one site
# What each place further down a schedule's list takes from the gain that is hoped for.
_RANK_COST = 0.005


@dataclass
class History:
    """Of one site."""

    best: str = ""  # the settings that it had led to
    tried: set[str] = field(default_factory=set)
    retried: set[str] = field(default_factory=set)
    gains: dict[str, float] = field(default_factory=dict)  # of each "name=option" alone


class Search:
    def __init__(
        self, machine: str, records: Mapping[str, Record], histories: Mapping[str, History]
    ) -> None:
        self.machine, self.records = machine, dict(records)
        # One counts only with the record that it led to, which the user may have deleted.
        self.histories = defaultdict(History) | {
            signature: history
            for signature, history in histories.items()
            if signature in records and history.best == settings_text(self._settings(signature))
        }
        self.rejections: list[Rejection] = []
        self.measured = 0
        self._shares: dict[str, float] = {}

    def current(self) -> Wish:
        def table(kind: str) -> dict[str, Settings]:
            own = (r for r in self.records.values() if r.kind == kind and r.settings)
            return {record.signature: dict(record.settings) for record in own}

        return Wish(table("layer"), table("kernel"))

    def propose(self, current: Trial, trials: int, kernels: int, is_only: bool) -> list[Wish]:
        """Up to so many trials beyond the layers', with about so many new kernels in all.

        A layer's kernels wait until its algorithm is settled, unless this `is_only` batch.
        """
        sites, shares, now = current.sites, self._shares_of(current), self.current()
        priors = self._priors()
        queues = {
            signature: queue
            for signature in sorted(sites, key=lambda signature: -shares[signature])
            if (queue := self._untried(signature, sites[signature], priors))
        }
        layers = {s: queue for s, queue in queues.items() if sites[s].kind == "layer"}
        wishes = []
        for changes in _apart(layers, sites, max(kernels, 1)):
            wishes.append(Wish({**now.layers, **changes}, now.kernels))
            kernels -= len(changes)

        waiting = [] if is_only else [sites[signature] for signature in layers]
        columns: list[dict[str, Settings]] = [{} for _ in range(trials)]
        # The most time for each try so far goes first.
        ready = [
            (-shares[s] / (len(self.histories[s].tried) + 1), s, 0)
            for s in queues
            if s not in layers and not any(map(sites[s].overlaps, waiting))
        ]
        heapq.heapify(ready)
        for _ in range(max(kernels, 0 if wishes else 1)):
            if not ready:
                break
            _, signature, count = heapq.heappop(ready)
            columns[count][signature] = queues[signature][count]
            if (count := count + 1) < min(trials, len(queues[signature])):
                tries = len(self.histories[signature].tried) + count + 1
                heapq.heappush(ready, (-shares[signature] / tries, signature, count))
        return wishes + [Wish(now.layers, {**now.kernels, **own}) for own in columns if own]

    def learn(self, results: Results) -> None:
        batch, judge = results.heading.batch, Judge(results)
        self._shares |= judge.shares()
        self.reject([*batch.uncompiled, *judge.rejections()])
        for signature, site in batch.trials[CURRENT].sites.items():
            arms, history = judge.arms(signature), self.histories[signature]
            held = arms.pop(settings_text(site.settings), None)
            # A pack's results may be older than the record.
            if held is None or self._settings(signature) != site.settings:
                continue
            self.measured += len(arms.keys() - history.tried - history.retried - {""})
            history.tried.update([*arms, settings_text(site.settings)])
            for arm in arms.values():
                if len(changes := _changes(site, arm.settings)) == 1:
                    history.gains[changes[0]] = judging.speedup(held.series, arm.series) - 1
            has_choice = any(len(options) > 1 for options in site.options.values())
            is_done = len(history.tried) > 1 or not has_choice
            if arms or (is_done and signature not in self.records):
                self._settle(signature, site, held, arms, results.threads)

    def conform(self, current: Trial) -> None:
        """Records lose the options that are no longer on offer."""
        for signature, site in current.sites.items():
            if self._settings(signature) != site.settings:
                settings = tuple(sorted(site.settings.items()))
                self.records[signature] = replace(
                    self.records[signature], settings=settings, speedup=1.0
                )

    def reject(self, rejections: Iterable[Rejection]) -> None:
        for rejection in rejections:
            self._reject(rejection)

    def pass_over(self, wishes: list[Wish], trials: list[Trial]) -> None:
        """A wish for options that its other choices rule out has come to something else."""
        made = {(s, settings_text(site.settings)) for t in trials for s, site in t.sites.items()}
        for wish in wishes:
            for signature, settings in (*wish.layers.items(), *wish.kernels.items()):
                if (signature, settings_text(settings)) not in made:
                    self.histories[signature].tried.add(settings_text(settings))

    def _settle(
        self,
        signature: str,
        site: Site,
        held: judging.Arm,
        rivals: Mapping[str, judging.Arm],
        threads: int,
    ) -> None:
        """The even passes name a challenger. The odd ones, which did not choose it, decide."""
        first, second = (judging.half(held.series, parity) for parity in (0, 1))
        best = max(rivals.values(), key=lambda a: judging.speedup(first, a.series), default=held)
        gain = self.records[signature].speedup if signature in self.records else 1.0
        if judging.speedup(first, best.series) > 1 and judging.is_faster(second, best.series):
            gain *= judging.speedup(second, best.series)
        else:
            history, text = self.histories[signature], settings_text(best.settings)
            is_close = judging.speedup(held.series, best.series) > 1 + 2 * judging.LEAST_GAIN
            if is_close and text not in history.retried:
                # Noise may have cost it the win, so it gets one more chance.
                history.retried.add(text)
                history.tried.discard(text)
            best = held
        if "" in rivals and site.kind == "kernel":
            gain = judging.speedup(rivals[""].series, best.series)
        settings = tuple(sorted(best.settings.items()))
        gain = min(round(gain, 2), 9999) if settings else 1.0
        record = Record(self.machine, site.kind, signature, threads, gain, settings, site.note)
        # Figures that only wander would make every run change the file.
        before = self.records.get(signature)
        if before is None or replace(before, speedup=gain) != record:
            self.records[signature] = record
        self.histories[signature].best = settings_text(best.settings)

    def _reject(self, rejection: Rejection) -> None:
        signature, history = rejection.signature, self.histories[rejection.signature]
        if rejection not in self.rejections:
            self.rejections.append(rejection)
        history.tried.add(settings_text(rejection.settings))
        if signature in self.records and self._settings(signature) == rejection.settings:
            self.records[signature] = replace(self.records[signature], settings=(), speedup=1.0)
            history.best = ""

    def _settings(self, signature: str) -> Settings:
        return dict(self.records[signature].settings) if signature in self.records else {}

    def _shares_of(self, current: Trial) -> dict[str, float]:
        """As measured, else as the work suggests."""
        total = sum(site.work for site in current.sites.values() if site.kind == "kernel") or 1
        return {s: self._shares.get(s, site.work / total) for s, site in current.sites.items()}

    def _priors(self) -> dict[str, float]:
        """What each change has gained at other sites, drawn towards nothing."""
        gains = defaultdict(list)
        for history in self.histories.values():
            for change, gain in history.gains.items():
                gains[change].append(min(max(gain, _HOPELESS), -_HOPELESS))
        return {change: statistics.fmean([0, *own]) for change, own in gains.items()}

    def _untried(self, signature: str, site: Site, priors: Mapping[str, float]) -> list[Settings]:
        """The most promising first."""
        history, hopes = self.histories[signature], dict[tuple[tuple[str, str], ...], float]()
        known = []
        for name, options in site.options.items():
            for rank, option in enumerate(options):
                if option == site.settings.get(name, options[0]):
                    continue
                change = f"{name}={option}"
                if (gain := history.gains.get(change)) is None:
                    hopes[(name, option),] = priors.get(change, 0) - _RANK_COST * rank
                elif gain > _HOPELESS:
                    known.append(((name, option), gain))
                    # What did nothing before waits until all else has been tried.
                    hopes[(name, option),] = gain - (gain < judging.LEAST_GAIN)
        for (first, one), (second, other) in combinations(known, 2):
            if first[0] != second[0]:
                hopes[first, second] = one + other - (min(one, other) < judging.LEAST_GAIN)
        found = {}
        for changes in sorted(hopes, key=lambda changes: -hopes[changes]):
            merged = {**site.settings, **dict(changes)}
            settings = {name: own for name, own in merged.items() if own != site.options[name][0]}
            if (text := settings_text(settings)) not in history.tried:
                found[text] = settings
        return list(found.values())[: max(_MOST_TRIES - len(history.tried), 0)]


def _changes(site: Site, settings: Settings) -> list[str]:
    taken = {name: settings.get(name, options[0]) for name, options in site.options.items()}
    return [
        f"{name}={option}"
        for name, option in taken.items()
        if option != site.settings.get(name, site.options[name][0])
    ]


def _apart(
    queues: Mapping[str, list[Settings]], sites: Mapping[str, Site], most: int
) -> Iterator[dict[str, Settings]]:
    """Changes for each trial, of layers that share no call, so that each one's time is its own."""
    left = {signature: list(queue) for signature, queue in queues.items()}
    for _ in range(_MOST_LAYER_TRIALS):
        changes: dict[str, Settings] = {}
        for signature, queue in left.items():
            is_apart = not any(sites[signature].overlaps(sites[other]) for other in changes)
            if queue and most and is_apart:
                changes[signature], most = queue.pop(0), most - 1
        if changes:
            yield changes
