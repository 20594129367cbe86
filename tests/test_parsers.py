"""A quick, seeded run of the fuzzing in reliability/: an input is read, or gets a message."""

import random

import pytest
from parsers import PARSERS, bundle_files, faults

from tvmpack import InputError

INPUTS = 250


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzing")


@pytest.mark.parametrize("name", PARSERS)
def test_the_seeds_are_accepted(name, shared, tmp_path, monkeypatch):
    """Else the changed ones would all end at the first check."""
    monkeypatch.setattr(bundle_files, "attempt", lambda step, *arguments: step(*arguments))
    parser = PARSERS[name](shared, tmp_path)
    for seed in parser.seeds():
        parser.read(seed)


@pytest.mark.parametrize("name", PARSERS)
def test_changed_inputs(name, shared, tmp_path):
    parser, choices = PARSERS[name](shared, tmp_path), random.Random(name)
    seeds = parser.seeds()
    for _ in range(INPUTS):
        content = parser.mutate(choices.choice(seeds), choices)
        if error := faults.fault(parser, content):
            raise AssertionError(content) from error


def test_a_crash_and_a_hang_are_faults_but_a_message_is_not(monkeypatch):
    class Parser:
        def read(self, content):
            while content == b"hang":
                pass
            raise {b"crash": KeyError, b"refused": InputError}[content]("")

    monkeypatch.setattr(faults, "CPU_SECONDS", 0.05)
    found = [faults.fault(Parser(), content) for content in (b"crash", b"hang", b"refused")]
    assert list(map(type, found)) == [KeyError, faults.Hang, type(None)]
