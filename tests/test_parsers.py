"""A quick, seeded run of the fuzzing in reliability/: an input is read, or gets a message."""

import functools
import json
import random

import pytest
from parsers import PARSERS, bundle_files, faults

from tvmpack import BundleError, InputError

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


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("manifest", "params", ".."),
        ("manifest", "files.\ud800", {}),
        ("manifest", "built_from.entries.dense", ""),
        ("manifest", "entries.dense.dims.n.max", 1),
        ("manifest", "entries.dense.inputs", []),
        ("manifest", "entries.dense.shape_rules.requirements", [["size", 0, 2]]),
        ("manifest", "entries.dense.shape_rules.indices.i", ["measured", 0]),
        ("plan", "kernels", {}),
        ("plan", "entries.dense.outputs", [[99]]),
        ("plan", "entries.dense.slots", []),
        ("graph", "node_row_ptr", [0, 1, 2, 1 << 40]),
    ],
    ids=ascii,
)
def test_damage_of_each_kind_that_was_found(name, path, value, shared, tmp_path, monkeypatch):
    monkeypatch.setattr(bundle_files, "attempt", lambda step, *arguments: step(*arguments))
    parser, (*outer, key) = PARSERS[name](shared, tmp_path), path.split(".")
    content = json.loads(parser.seeds()[0])
    functools.reduce(dict.get, outer, content)[key] = value
    with pytest.raises(BundleError, match="is damaged"):
        parser.read(json.dumps(content).encode())


def test_a_size_that_no_file_can_have(shared, tmp_path, monkeypatch):
    monkeypatch.setattr(bundle_files, "attempt", lambda step, *arguments: step(*arguments))
    parser = PARSERS["manifest"](shared, tmp_path)
    content = json.loads(parser.seeds()[0])
    content["files"]["seed.h"]["bytes"] = 10**400
    with pytest.raises(BundleError, match="is damaged"):
        parser.read(json.dumps(content).encode())


@pytest.mark.parametrize(
    "text",
    ["f()\f" + "-" * 9000 + "1", "f()\f" + "1 / (" * 90 + "1" + ")" * 90, "/* " * 100_000],
    ids=["signs", "quotients", "comments"],
)
def test_a_call_that_nests_or_repeats(text, shared, tmp_path):
    assert faults.fault(PARSERS["call"](shared, tmp_path), text.encode()) is None


def test_a_crash_and_a_hang_are_faults_but_a_message_is_not(monkeypatch):
    class Parser:
        def read(self, content):
            while content == b"hang":
                pass
            raise {b"crash": KeyError, b"refused": InputError}[content]("")

    monkeypatch.setattr(faults, "CPU_SECONDS", 0.05)
    found = [faults.fault(Parser(), content) for content in (b"crash", b"hang", b"refused")]
    assert list(map(type, found)) == [KeyError, faults.Hang, type(None)]
