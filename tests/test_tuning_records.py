"""The file of records, and what builds make of it."""

import json
import random

import pytest
from shipping import answer, command
from support import assert_close, model, normal, reference, write_recipe

import tvmpack
from tvmpack import tuning_records
from tvmpack.errors import InputError
from tvmpack.tuning_records import Record

ONE = "v1 x86_64/znver3 kernel 0123456789abcdef 4 1.08 block=4 tile=5x2x8  # conv_relu"
OTHER = "v1 cuda/sm_90 layer fedcba9876543210 1 1.00"


def parsed(*lines):
    return tuning_records.parse("\n".join(lines).encode())


def test_a_line_is_read_as_it_was_written():
    (record,) = parsed(ONE).by_key.values()
    settings = (("block", "4"), ("tile", "5x2x8"))
    assert record == Record("x86_64/znver3", "kernel", "0123456789abcdef", 4, 1.08, settings)
    assert record.line() == ONE
    assert tuning_records.parse(f"\ufeff{ONE}\r\n".encode()) == parsed(ONE)


def test_merged_files_give_the_faster_record_in_any_order():
    faster = ONE.replace("1.08 block=4", "1.20 block=8")
    lines = [ONE, faster, OTHER, ONE]
    assert parsed(*lines).by_key == parsed(*reversed(lines)).by_key == parsed(faster, OTHER).by_key


def test_what_cannot_be_read_is_named_and_kept(tmp_path):
    kept = ["<<<<<<< HEAD", "# ours", "v2 whatever comes", ONE[:30], f"{OTHER} a=1 a=2", "\udcff"]
    path = tmp_path / "a.tuning"
    path.write_bytes("\n".join([ONE, *kept]).encode("utf-8", "surrogateescape"))
    assert list(tuning_records.read(path).problems()) == [
        "skipped damaged records on lines 2, 5, 6, 7",
        "skipped records of version 2 on line 4; this tvmpack reads version 1",
    ]
    tuning_records.update(path, parsed(OTHER).by_key.values())
    lines = path.read_bytes().decode("utf-8", "surrogateescape").splitlines()
    assert lines == [tuning_records.HEADING, *kept, OTHER, ONE]
    with pytest.raises(InputError, match="not a regular file"):
        tuning_records.read(tmp_path)


def test_damage_to_one_line_costs_no_other():
    chance = random.Random(0)
    for _ in range(2000):
        line = bytearray(ONE.encode())
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(len(line))
            line[at : at + chance.randint(0, 3)] = chance.randbytes(chance.randint(0, 3))
        found = tuning_records.parse(bytes(line) + f"\n{OTHER}".encode()).by_key
        assert parsed(OTHER).by_key.items() <= found.items()
        assert parsed(*(record.line() for record in found.values())).by_key == found


CONV = model(
    """g (float[1,24,13,13] x) => (float[1,40,13,13] y) {
    a = Conv<pads=[1,1,1,1]>(x, u)  b = Relu(a)  y = Conv(b, v) }""",
    u=normal(40, 24, 3, 3),
    v=normal(40, 40, 1, 1),
)


def test_records_of_real_schedules_change_the_code_but_not_the_answer(tmp_path):
    recipe = write_recipe(tmp_path, {"conv": CONV}, tuning="conv.tuning")
    _, printed, messages = command("build", recipe, "--depfile", tmp_path / "deps")
    assert "does not exist yet" in messages and "0 of " in printed
    assert f"{tmp_path / 'conv.tuning'}:" in (tmp_path / "deps").read_text().splitlines()
    untuned = json.loads((tmp_path / "dist/native/manifest.json").read_text())

    (machine,), x = untuned["tuning"]["machines"], normal(1, 24, 13, 13)
    (tmp_path / "conv.tuning").write_text(f"v1 {machine} layer {'0' * 16} 1 1.00")
    options = ["--budget", "1s", "--threads", 2, "--prune"]
    outcome = answer("tune", recipe, *options)["targets"]["native"]
    assert "0" * 16 not in (tmp_path / "conv.tuning").read_text()
    assert outcome["candidates"] >= 3 and not outcome["rejected"] and outcome["threads"] == 2
    layers = [
        r
        for r in tuning_records.read(tmp_path / "conv.tuning").by_key.values()
        if r.kind == "layer"
    ]
    assert layers or outcome["reverted"]

    sizes = set()
    for transform in ("none", "winograd4"):
        lines = [f"v1 {machine} layer {r.signature} 1 1.00 transform={transform}" for r in layers]
        (tmp_path / "conv.tuning").write_text("\n".join(lines))
        bundle = tvmpack.build(recipe)["native"]
        assert_close(tvmpack.load(bundle)["conv"](x), *reference(CONV, {"x": x}))
        sizes.add((bundle.path / bundle.manifest["params"]).stat().st_size)
    assert len(sizes) == 2 or not layers
