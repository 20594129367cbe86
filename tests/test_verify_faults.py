"""`verify` passes right bundles, and finds planted faults on the inputs that it makes up.

A fault is planted by building a model with a small change, and judging it against the original.
"""

from dataclasses import replace

import numpy as np
import pytest
import support
from support import model, normal

import tvmpack
from tvmpack.loader import samples
from tvmpack.recipe import load_jobs
from tvmpack.verify import entries as verify
from tvmpack.verify.difference import relative_error
from tvmpack.verify.trials import Trial, run_trials

TABLE = normal(1000, 4)


def embedding(table=TABLE):
    text = "g (int64[n] ids) => (float[n, 4] y) { i = Cast<to=6>(ids)  y = Gather(table, i) }"
    return model(text, table=table)


def of_floats(body, **weights):
    return model(f"g (float[n] x) => (float[n] y) {{ {body} }}", **weights)


def of_integers(body):
    return model(f"g (int32[n] a, int32[n] b) => (int32[n] y) {{ {body} }}")


def masked(factor):
    text = "g (float[8] x, bool[8] mask) => (float[8] y) { s = Mul(x, f)  y = Where(mask, s, m) }"
    return model(text, f=np.float32(factor), m=np.float32(-1e9))


def switched(op):
    return model(f"g (float[3] x, bool on) => (float[3] y) {{ s = {op}(x)  y = Where(on, x, s) }}")


def ranged(limit):
    body = "s = Size(x)  c = Min(s, limit)  f = Cast<to=1>(c)  y = Mul(x, f)"
    return {"model": of_floats(body, limit=np.int64(limit)), "dims": {"n": "1..200"}}


def cached(least):
    text = """g (float[past_length] past, float[1] x) => (float[1] y) {
        s = Size(past)  c = Max(s, least)  f = Cast<to=1>(c)  y = Add(x, f) }"""
    return model(text, least=np.int64(least))


def quantised_layers(scale=1.0, zero=0):
    """Wide enough for some rounding to flip, and with weights that saturate 16-bit pairs."""
    body, weights = "", {}
    for i in range(3):
        body += f"""
            n{i} = LayerNormalization(x{i}, gain)
            q{i}, s{i}, z{i} = DynamicQuantizeLinear(n{i})
            p{i} = MatMulInteger(q{i}, w{i}, z{i}, zero{i})
            f{i} = Cast<to=1>(p{i})  k{i} = Mul(s{i}, step{i})  r{i} = Mul(f{i}, k{i})
            x{i + 1} = Tanh(r{i})"""
        weights[f"w{i}"] = np.clip(normal(256, 256, seed=i, scale=70), -128, 127).astype("int8")
        weights[f"step{i}"] = np.float32(1e-3 * (scale if i == 1 else 1))
        weights[f"zero{i}"] = np.int8(zero if i == 1 else 0)
    text = f"g (float[n, 256] x0) => (float[n, 256] x3) {{ {body} }}"
    return model(text, gain=normal(256), **weights)


def quantiser(shift):
    text = """g (float[n, 64] x) => (uint8[n, 64] y) {
        t = Tanh(x)  s = Add(t, shift)  y = QuantizeLinear(s, step, zero) }"""
    return model(text, shift=np.float32(shift / 100), step=np.float32(0.01), zero=np.uint8(128))


# The right model, and one with a fault.
FAULTS = {
    "high_rows": (embedding(), embedding(np.concatenate([TABLE[:512], TABLE[:488]]))),
    "last_row": (embedding(), embedding(np.concatenate([TABLE[:999], TABLE[:1]]))),
    "right_on_0_and_1": (of_integers("y = Mul(a, b)"), of_integers("y = Min(a, b)")),
    "sign_of_remainder": (of_integers("y = Mod(a, b)"), of_integers("y = Mod<fmod=1>(a, b)")),
    "beside_a_mask": (masked(1), masked(1.001)),
    "behind_nan": tuple(
        model(f"g (float[50] x) => (float[1] y) {{ m = ReduceMin(x)  y = {op}(m) }}")
        for op in ("Log", "Sqrt")
    ),
    "other_branch": (switched("Neg"), switched("Abs")),
    "top_of_range": (ranged(1000), ranged(128)),
    "empty_cache": (cached(0), cached(1)),
    "quantised_scale": (quantised_layers(), quantised_layers(scale=1.02)),
    "quantised_zero": (quantised_layers(), quantised_layers(zero=1)),
    "truncation": (quantiser(0), quantiser(-0.5)),
}
DECODER = model(
    """g (float[past] cache, int64[2, n] position_ids, float[2, total] mask)
        => (float[2, total] y) {
        p = Gather(table, position_ids)  first = ReduceMax<axes=[0], keepdims=0>(p)
        all = Concat<axis=0>(cache, first)  y = Mul(all, mask) }""",
    table=normal(500),
)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    functions = {name: faulty for name, (_, faulty) in FAULTS.items()}
    functions |= {"quantised": quantised_layers(), "decoder": DECODER}
    return tvmpack.load(support.build(tmp_path_factory.mktemp("faults"), functions)["native"], 1)


def judged(library, entry, proto, folder, trials=None):
    (job,) = load_jobs(support.write_recipe(folder, {entry: proto}))
    trials = trials or list(run_trials(library, entry, None))
    return list(verify.compare(job, job.entries[0], library.signatures[entry].outputs, trials))


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found(library, name, tmp_path):
    right, faulty = FAULTS[name]
    assert all(c.passed for c in judged(library, name, faulty, tmp_path))
    assert not all(c.passed for c in judged(library, name, right, tmp_path))


def test_a_right_quantised_model_passes_although_roundings_flip(library, tmp_path):
    feeds = [{"x0": normal(rows, 256, seed=seed)} for rows in (3, 200) for seed in range(8)]
    trials = [Trial(inputs, [library["quantised"](inputs)]) for inputs in feeds]
    comparisons = judged(library, "quantised", quantised_layers(), tmp_path, trials)
    assert all(c.passed for c in comparisons)
    assert any(c.error > 1e-4 for c in comparisons)
    assert any(c.tolerance == 1e-4 for c in comparisons)


def test_more_small_calls_follow_when_noise_had_to_be_allowed_for(library, tmp_path, monkeypatch):
    inputs = {"x0": normal(2000, 256)}
    first = list(run_trials(library, "quantised", None))[:1]
    large = Trial(inputs, [library["quantised"](inputs)])
    monkeypatch.setattr(verify, "run_trials", lambda *_: [*first, large])
    recipe = support.write_recipe(tmp_path, {"quantised": quantised_layers()}, name="recipe")
    job, verdict = replace(load_jobs(recipe)[0], out=library.bundle.path), verify.Verdict()
    verify._verify_job(job, None, verdict, ())
    assert [c.inputs["x0"][0] for c in verdict.comparisons] == [1, 2000, 1, 1, 1, 1, 1, 1]
    assert all(c.passed for c in verdict.comparisons)


@pytest.mark.parametrize(
    ("settings", "target", "text"),
    [
        ({}, {}, None),
        ({"model": ranged(300)["model"]}, {}, 'the source of "top_of_range"'),
        ({"dims": {"n": "1..300"}}, {}, 'the dims of "top_of_range"'),
        ({}, {"opt_level": 1}, "the target's opt_level"),
    ],
)
def test_a_stale_bundle_is_noticed_where_results_match(library, tmp_path, settings, target, text):
    function = {**FAULTS["top_of_range"][1], **settings}
    targets = {"native": {"target": "llvm -mcpu=native", **target}}
    recipe = support.write_recipe(tmp_path, {"top_of_range": function}, targets=targets)
    jobs = load_jobs(recipe, out=library.bundle.path.parent)
    verdict = verify.verify_all(jobs, {"x": normal(5)}, print)
    assert [comparison.passed for comparison in verdict.comparisons] == [True]
    assert verdict.out_of_date == ({"native": [text]} if text else {})
    assert not verdict.errors


def test_sizes_and_positions_agree_whatever_their_names(library):
    sizes = samples.dimension_values(library, "decoder", 7, spread=True)
    assert sizes["total"] == sizes["past"] + sizes["n"]
    inputs = samples.made_up_inputs(library, "decoder", sizes)
    assert inputs["position_ids"][1].tolist() == list(range(sizes["past"], sizes["total"]))
    assert inputs["mask"][0, -1] == 0 and inputs["mask"][1].all()


def test_an_infinity_must_have_the_right_sign():
    assert relative_error(np.array([np.inf, 1]), np.array([-np.inf, 1])) == np.inf
