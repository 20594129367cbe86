"""The search, against a simulated machine whose true times are known."""

import random

import pytest

from tvmpack.errors import InputError
from tvmpack.tuning import results
from tvmpack.tuning.batch import CURRENT, Batch, Site, Trial, Variant
from tvmpack.tuning.cases import Case
from tvmpack.tuning.orders import Wish
from tvmpack.tuning.pace import Pace
from tvmpack.tuning.results import Heading
from tvmpack.tuning.search import Search
from tvmpack.tuning.session import why_worse
from tvmpack.tuning_records import Record

OPTIONS = {"tile": tuple("abcdef"), "block": tuple("1234")}
HOT, COLD = "a" * 16, "b" * 16


def batch_for(wishes):
    trials = []
    for number, wish in enumerate(wishes):
        sites = {
            key: Site("kernel", key[0], dict(wish.kernels.get(key, {})), OPTIONS, {"f": [i]}, 1)
            for i, key in enumerate((HOT, COLD))
        }
        base = trials[CURRENT].sites if number > CURRENT else None
        varied = [k for k, s in sites.items() if s.settings != (base[k].settings if base else {})]
        trials.append(Trial(sites, {"f": Variant(f"trial{number}", [[0], [1]], True)}, varied))
    return Batch("cpu", trials)


def printed(batch, factor, chance, noise=0.0, extra=()):
    """`factor` gives a kernel's time for its settings, over the default's."""
    lines = [Heading("native", batch, [Case("f", {}, True)]).line()]
    lines += [f"checked 0 {number}" for number in range(len(batch.trials))]
    for turn in range(12):
        for number, trial in enumerate(batch.trials):
            times = [
                int(usual * factor(key, trial.sites[key].settings) * (1 + noise * chance.random()))
                for key, usual in ((HOT, 900_000), (COLD, 100_000))
            ]
            lines.append(f"time 0 {number} {turn} {sum(times)} {times[0]} {times[1]}")
    return [f"{line}\n" for line in (*lines, *extra, "end")]


def searched(factor, rounds, noise=0.0, kernels=8, search=None):
    search, chance = search or Search("cpu", {}, {}), random.Random(0)
    for _ in range(rounds):
        fixed = [Wish({}, {}), search.current()]
        if not (wishes := search.propose(batch_for(fixed).trials[CURRENT], 8, kernels, False)):
            return search, True
        search.learn(results.parse(printed(batch_for(fixed + wishes), factor, chance, noise), ""))
    return search, False


def test_gains_add_up_even_where_two_changes_only_pay_together():
    def factor(key, settings):
        both = settings.get("tile") == "c" and settings.get("block") == "3"
        apart = (0.9 if settings.get("tile") == "f" else 1) * (
            0.8 if settings.get("block") == "2" else 1
        )
        return apart if key == HOT else 0.5 if both else 1

    search, is_exhausted = searched(factor, 30, noise=0.01)
    assert is_exhausted
    assert search.current().kernels == {
        HOT: {"tile": "f", "block": "2"},
        COLD: {"tile": "c", "block": "3"},
    }
    assert search.records[HOT].speedup == pytest.approx(1 / 0.72, abs=0.02)


def test_the_tries_go_where_the_time_is():
    search, _ = searched(lambda *_: 1, 4, kernels=4)
    assert len(search.histories[HOT].tried) >= 3 * len(search.histories[COLD].tried)


def test_noise_does_not_make_a_slower_candidate_win():
    search, _ = searched(lambda _, settings: 1.04 if settings else 1, 10, noise=0.15)
    assert search.measured > 10 and not search.current().kernels


def test_a_record_that_is_slower_than_the_default_goes():
    lucky = Record("cpu", "kernel", HOT, 1, 1.5, (("tile", "b"),))
    start = Search("cpu", {HOT: lucky}, {})
    search, _ = searched(lambda _, settings: 1.1 if settings else 1, 1, search=start)
    assert (search.records[HOT].settings, search.records[HOT].speedup) == ((), 1)


@pytest.mark.parametrize(
    ("line", "blamed"),
    [
        ("differs 0 2 1 2 32 1.9e-5", []),
        ("differs 0 2 1 2 32 2.1e-5", [COLD]),
        ("differs 0 2 0 0 8 1", []),
        ("differs 0 2 0 0 32 1", [HOT]),
        ("differs 0 2 -1 2 32 nan", [HOT, COLD]),
        ("failed 0 2 1 it hung", [COLD]),
    ],
)
def test_a_fault_costs_the_kernel_that_has_it(line, blamed):
    quick = {HOT: {"tile": "b"}, COLD: {"tile": "b"}}
    batch, search = batch_for([Wish({}, {})] * 2 + [Wish({}, quick)]), Search("cpu", {}, {})
    lines = printed(batch, lambda _, own: 0.5 if own else 1, random.Random(0), extra=[line])
    search.learn(results.parse(lines, ""))
    assert [rejection.signature for rejection in search.rejections] == blamed
    # After a failure, the rest of that trial has not been checked.
    assert set(search.current().kernels) == (set() if "failed" in line else {*quick} - {*blamed})


@pytest.mark.parametrize(("factor", "reason"), [(0.9, None), (1.1, "f became slower as a whole")])
def test_the_last_check_notices_a_slower_whole(factor, reason):
    batch = batch_for([Wish({}, {}), Wish({}, {HOT: {"tile": "b"}}), Wish({}, {})])
    lines = printed(batch, lambda _, own: factor if own else 1, random.Random(0), noise=0.02)
    assert why_worse(results.parse(lines, "")) == reason


def test_damaged_results_are_refused_or_harmless():
    chance = random.Random(0)
    batch = batch_for([Wish({}, {})] * 2 + [Wish({}, {HOT: {"tile": "b"}})])
    lines = printed(batch, lambda *_: 1, chance, extra=["differs 0 2 1 2 32 0", "machine 2"])
    refused = 0
    for _ in range(300):
        copy, at = list(lines), chance.randrange(len(lines))
        words = copy[at].split()
        words[chance.randrange(len(words))] = chance.choice(["", "-1", "0", "99", "x", "9" * 30])
        copy[at] = " ".join(words) + "\n"
        search = Search("cpu", {}, {})
        try:
            search.learn(results.parse(copy, "results.txt"))
        except InputError:
            refused += 1
        assert not search.current().kernels
    assert 0 < refused < 300


def test_rounds_fit_the_budget():
    pace = Pace(90, kernel_seconds=0.1, run_seconds=0.05)
    trials, kernels, seconds = pace.next_round()
    assert trials >= 4 and 10 < kernels * 0.1 + seconds + pace.other_seconds < 30
    assert Pace(0, 0.1).next_round() and not Pace(3, 0.1, run_seconds=0.05).next_round()
