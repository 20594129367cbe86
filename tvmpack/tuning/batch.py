"""A batch of trials, as plain data. A trial is the whole job with some choices made otherwise."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

# By signature, the choices that are not left to their defaults.
Table = Mapping[str, Mapping[str, str]]
# The first two trials of every batch: no record at all, and the best so far.
UNTUNED, CURRENT = 0, 1


@dataclass
class Site:
    """A kernel or a layer that has something to choose, as it is in one trial."""

    kind: str
    note: str
    settings: dict[str, str]  # the options taken that are not the default
    options: dict[str, tuple[str, ...]]  # of each choice, the default first
    calls: dict[str, list[int]] = field(default_factory=dict)  # their positions in each entry
    work: int = 0  # a guess at its cost

    def meets(self, entry: str, calls: list[int]) -> bool:
        return not set(self.calls.get(entry, ())).isdisjoint(calls)

    def overlaps(self, other: Site) -> bool:
        return any(self.meets(*item) for item in other.calls.items())


@dataclass
class Variant:
    """One of the job's entries in one trial."""

    name: str  # of its entry in the bundle, which equal variants share
    layers: list[list[int]]  # the calls that compute each
    is_exact: bool


@dataclass
class Trial:
    sites: dict[str, Site]
    entries: dict[str, Variant]
    varied: list[str]  # the sites at which it differs from the current one, or that from none


@dataclass
class Rejection:
    signature: str
    note: str
    settings: dict[str, str]
    reason: str

    def __str__(self) -> str:
        return f"rejected {settings_text(self.settings)} for {self.note}, since {self.reason}"


@dataclass
class Batch:
    machine: str
    trials: list[Trial]
    uncompiled: list[Rejection] = field(default_factory=list)

    def is_whole(self, entries: Iterable[str]) -> bool:
        """Whether one that came from a file has all that its parts and `entries` refer to."""
        named = set(entries).union(*(trial.entries for trial in self.trials))
        sites = [site for trial in self.trials for site in trial.sites.values()]
        return (
            len(self.trials) > CURRENT
            and all(named == set(t.entries) and set(t.varied) <= set(t.sites) for t in self.trials)
            and all(all(site.options.values()) for site in sites)
            and all(call >= 0 for site in sites for own in site.calls.values() for call in own)
        )

    def names(self, entry: str) -> list[str]:
        """The bundle's entries that stand for this one, the untuned first."""
        return list(dict.fromkeys(trial.entries[entry].name for trial in self.trials))


def settings_text(settings: Mapping[str, str]) -> str:
    return " ".join(map("=".join, sorted(settings.items())))
