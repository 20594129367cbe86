"""What `build` and `verify` say of low precision."""

import json

import numpy as np
import onnx
import pytest
import support
from half_cases import through
from kernel_cases import case
from support import normal

import tvmpack
from tvmpack.recipe import load_jobs
from tvmpack.verify import entries
from tvmpack.verify.accuracy import figures
from tvmpack.verify.onnx_unrounded import unround
from tvmpack.verify.trials import Trial

W = normal(16, 16, scale=0.25)
STEP, W_STEP = np.float32(1 / 32), np.float32(1 / 128)
QUANTISED = {
    "step": STEP,
    "zero": np.uint8(128),
    "w": np.round(W / W_STEP).astype("int8"),
    "w_step": W_STEP,
}
X = {"x": normal(6, 16, seed=1)}
PLAIN = case("y = MatMul(x, w)", {"x": [6, 16]}, w=W)
NETWORK = case(
    "n = Softmax(x)  h = MatMul(n, w)  y = Softmax(h)", {"x": [6, 16]}, w=normal(16, 16, scale=40)
)
QDQ = case(
    """q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)
    v = DequantizeLinear(w, w_step)  y = MatMul(d, v)""",
    {"x": [6, 16]},
    **QUANTISED,
)
DYNAMIC = case(
    """q, s, z = DynamicQuantizeLinear(x)  p = MatMulInteger(q, w, z)  f = Cast<to=1>(p)
    both = Mul(s, w_step)  y = Mul(f, both)""",
    {"x": [6, 16]},
    **QUANTISED,
)
FUNCTIONS = {
    "network": {"model": NETWORK.model, "precision": "bf16"},
    "exact": PLAIN.model,
    "no_gain": {"model": PLAIN.model, "precision": "fp16"},
    "half": through(PLAIN, "float16").model,
    "qdq": QDQ.model,
}
TARGETS = {"t": {"target": "llvm -mtriple=x86_64-linux-gnu", "cpus": ["x86-64-v3", "znver4"]}}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accuracy")
    recipe = support.write_recipe(folder, FUNCTIONS, targets=TARGETS)
    np.savez(folder / "in.npz", **X)
    built = support.cli("build", recipe)
    assert built.returncode == 0, built.stderr
    return recipe, built.stdout


def verify(recipe, *options):
    result = support.cli("verify", recipe, "--json", *options)
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)


def test_the_build_says_what_it_did(project):
    printed = project[1]
    assert "network allows bf16: 1 kernel may round operands to bfloat16 (100%" in printed
    assert "on x86-64-v3 they are widened again" in printed
    assert "no_gain allows fp16, but stays exact" in printed
    assert "exact allows" not in printed


def test_without_the_instructions_it_stays_exact(tmp_path):
    targets = {"t": {"target": "llvm -mcpu=x86-64-v3", "precision": "bf16"}}
    bundle = support.build(tmp_path, {"f": PLAIN.model}, targets=targets)["t"]
    assert "on x86-64-v3" in bundle.manifest["entries"]["f"]["precision"]["reason"]
    support.assert_close(tvmpack.load(bundle)["f"](X), X["x"] @ W)


def test_verify_gives_each_cost_and_widens_limits_for_products_alone(project):
    recipe = project[0]
    result = verify(recipe, "--layers", "--inputs", recipe.parent / "in.npz")
    found = {each["entry"]: each for each in result["accuracy"]}
    assert {name: each["causes"] for name, each in found.items()} == {
        "network": ["bf16"],
        "qdq": ["quantised"],
    }
    library = tvmpack.load(recipe.parent / "dist" / "t")
    exact = {
        "network": support.reference(NETWORK.model, X)[0],
        "qdq": X["x"] @ (QUANTISED["w"] * W_STEP),
    }
    for name, theirs in exact.items():
        difference = library[name](X) - theirs
        rms = np.linalg.norm(difference) / np.linalg.norm(theirs)
        assert rms > 1e-4
        assert found[name]["rms_error"] == pytest.approx(rms, rel=1e-3)
    (layers,) = (run["layers"] for run in result["runs"] if run["entry"] == "network")
    stored_narrow, product, softmax = (layer["tolerance"] for layer in layers)
    assert (stored_narrow, softmax) == (2**-8 + 1e-4, 1e-4)
    assert 2**-7 <= product < 2**-5


def test_against_the_original_model(project):
    recipe = project[0]
    result = support.cli("verify", recipe, "--original", recipe.parent / "exact.onnx")
    assert result.returncode == 0, result.stderr
    costs = result.stdout.partition("What low precision costs")[2].splitlines()
    (half,) = (line.split() for line in costs if " half " in line)
    assert half[3:5] == ["float16", "model"]
    assert 1e-5 < float(half[5]) < 2e-3
    assert half[-4:] == ["6", "of", "6", "exact.onnx"]
    assert "Decide on real ones" in result.stderr


def test_an_original_of_no_entry_is_refused(project, tmp_path):
    onnx.save(case("y = Relu(other)", {"other": [3]}).model, tmp_path / "other.onnx")
    result = support.cli("verify", project[0], "--original", tmp_path / "other.onnx")
    assert result.returncode == 2
    assert "is the original of no entry" in result.stderr


@pytest.mark.parametrize(("fault", "passes"), [(0, True), (0.3, False)])
def test_a_measured_limit_tells_rounding_from_a_fault(project, fault, passes):
    (job,) = load_jobs(project[0])
    (spec,) = (spec for spec in job.entries if spec.name == "network")
    library = tvmpack.load(job.out)
    trial = Trial(X, [library["network"](X) * np.float32(1 + fault)])
    (found,) = entries.compare(job, spec, library.signatures["network"].outputs, [trial])
    assert "under noise" in found.reference
    assert found.passed == passes


def test_dynamic_quantisers_are_unrounded_too():
    model = onnx.ModelProto()
    model.CopyFrom(DYNAMIC.model)
    assert unround(model)
    support.assert_close(*support.reference(model, X), X["x"] @ (QUANTISED["w"] * W_STEP))


def test_figures():
    exact = np.array([[3, 4], [1, 0], [0, 0], [np.inf, 1]], "float32")
    ours = np.array([[4, 3], [1, 0], [0, 0], [np.inf, 1]], "float32")
    assert figures([ours], [exact]) == pytest.approx((1 / 4, (2 / 27) ** 0.5, 24 / 25, 2, 3))
    assert figures([ours[:1, :1]], [exact[:1, :1]]) == pytest.approx((1 / 3, 1 / 3, None, None, 0))
