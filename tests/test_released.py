"""What has been released keeps working: the public surface, and the files that it wrote.

`data/released/VERSION/` has files as that release wrote them, and they are never edited. Bundles
there lack their libraries, headers and build systems' files.
"""

import hashlib
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import surface
from classic_executor import read_graph, read_params
from shipping import answer, command
from support import ROOT, assert_close, normal

from tvmpack import tuning_records
from tvmpack.bench.bench_file import read_profile
from tvmpack.bundle import Bundle
from tvmpack.emit.params import ParamsFile
from tvmpack.errors import InputError
from tvmpack.export import folder as export_folder
from tvmpack.layers.record import read_record
from tvmpack.layers.recording import read_recording
from tvmpack.program import Weight

FIRST = ROOT / "tests/data/released/0.1.0"
BUNDLES = sorted(path.parent for path in FIRST.parent.glob("*/*/manifest.json"))
each_bundle = pytest.mark.parametrize("path", BUNDLES, ids=lambda p: f"{p.parent.name}-{p.name}")


def test_the_public_surface_has_lost_nothing(tmp_path):
    assert not surface.lost(surface.RELEASED.read_text().splitlines(), surface.facts(tmp_path))


def test_only_a_removal_or_a_change_is_a_loss():
    def keys(value):
        return set(surface.json_keys("", value))

    released = keys({"runs": 5, "file": None})
    assert not surface.lost(released, keys({"runs": 6, "file": "out.npz", "new": []}))
    assert surface.lost(released, keys({"runs": 5})) == [".file"]
    assert surface.lost(released, keys({"runs": "5", "file": None})) == [".runs: integer"]


@each_bundle
def test_an_earlier_bundle_is_inspected_checked_and_drawn(path, tmp_path):
    manifest = json.loads((path / "manifest.json").read_text())
    report = answer("inspect", path, "--check", "--html", tmp_path / "page.html", code=1)
    assert report["needs"].items() <= manifest["needs"].items()
    for name, entry in manifest["entries"].items():
        assert report["entries"][name]["inputs"] == entry["inputs"]
        assert sum(report["entries"][name]["calls"].values()) == len(entry["calls"])
        assert all(kernel in (tmp_path / "page.html").read_text() for kernel in entry["calls"])
    left_out = {"libdemo.so", "demo.h", "demo.pc", "demoConfig.cmake"}
    assert {fault["file"] for fault in report["check"]["faults"]} == left_out
    assert command("inspect", path)[0] == 0


@each_bundle
def test_an_earlier_bundle_has_its_layers_and_graphs(path):
    bundle = Bundle.open(path)
    record = read_record(bundle, "one")
    assert [node for nodes in record.call_nodes for node in nodes] == ["mix", "skip"]
    assert record.layers[-1].name == "y"
    for name, entry in bundle.manifest["entries"].items():
        assert read_graph((path / entry["graph"]).read_text())["metadata"]["entry"] == name


@each_bundle
def test_the_same_weights_are_written_as_the_same_params(path, tmp_path):
    stored = (path / "demo.params").read_bytes()
    tensors, _ = read_params(stored)
    weights = [
        Weight(name, data, hashlib.sha256(data).hexdigest())
        for name, data in tensors.items()
        if not name.startswith("__tvmpack.")
    ]
    assert weights
    ParamsFile(SimpleNamespace(weights=weights)).write(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == stored


def test_an_earlier_recording_is_read():
    recording, x = read_recording(FIRST / "run.recording"), normal(1, 4)
    assert (recording.target, recording.entry, recording.run.error) == ("here", "one", "")
    assert recording.run.build == read_record(Bundle.open(FIRST / "here"), "one").build
    np.testing.assert_array_equal(recording.inputs[0], x)
    assert_close(recording.run.layers[0], x @ normal(4, 4))
    assert_close(recording.run.outputs[0], x @ normal(4, 4) + x)


def test_an_earlier_profile_is_read(tmp_path):
    assert read_profile(FIRST / "bench.json")["some"].inputs == {"x": [8, 4]}
    answer("inspect", FIRST / "here", "--html", tmp_path / "p", "--profile", FIRST / "bench.json")


def test_earlier_tuning_records_are_read_and_written_again_as_they_were(tmp_path):
    path = FIRST / "conv.tuning"
    read = tuning_records.read(path)
    assert not list(read.problems())
    found = read.of("x86_64/x86-64-v3").values()
    assert {record.kind for record in found} == {"kernel", "layer"}
    tuning_records.update(tmp_path / "again", found)
    assert (tmp_path / "again").read_text() == path.read_text()


def test_an_earlier_exported_tree_is_known_and_its_edits_are_guarded(tmp_path):
    tree = shutil.copytree(FIRST / "tree", tmp_path / "tree")
    export_folder.check(tree, force=False)
    (tree / "model.c").write_text("edited")
    with pytest.raises(InputError, match=r"model\.c"):
        export_folder.check(tree, force=False)
