"""16-bit floats through the commands, and through the loader in a process of its own."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import support
import torch
from half_cases import HALVES, NETWORKS, through
from kernel_cases import dense
from support import normal

import tvmpack

SOURCE = support.ROOT / "tests" / "data" / "half_functions.py"


def round_trip(dtype):
    to = getattr(onnx.TensorProto, dtype.upper())
    body = f"h = Cast<to={to}>(x)  w = Cast<to=1>(h)  y = Sub(w, x)"
    return support.model(f"g (float[n] x) => (float[n] y) {{ {body} }}")


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    functions = {}
    for dtype in HALVES:
        cases = {"dense": dense(9, 300, 40), "transformer": NETWORKS["transformer"]}
        functions |= {f"{name}_{dtype}": through(case, dtype).model for name, case in cases.items()}
        functions[f"round_trip_{dtype}"] = round_trip(dtype)
        for name in ("product", "rounding_error", "network", "scheduled"):
            arguments = {"dtype": dtype, **({"widen": False} if name == "product" else {})}
            functions[f"{name}_{dtype}"] = {"python": f"{SOURCE}:{name}", "args": arguments}
    path = support.write_recipe(tmp_path_factory.mktemp("verify"), functions, out="out")
    tvmpack.build(path)
    return path


@pytest.fixture(scope="module")
def bundle(recipe):
    return next(recipe.parent.rglob("manifest.json")).parent


def verify(recipe):
    result = support.cli("verify", recipe, "--json")
    assert result.stdout, result.stderr
    return result.returncode, json.loads(result.stdout)["comparisons"]


def test_verify_passes_right_results(recipe):
    code, comparisons = verify(recipe)
    assert (code, [c for c in comparisons if not c["passed"]]) == (0, [])
    assert len({c["entry"] for c in comparisons}) == 14
    products = [c for c in comparisons if c["entry"] == "product_float16"]
    assert {c["tolerance"] for c in products} == {2.0**-10}


def test_verify_notices_one_missing_term_of_300(recipe):
    functions = {}
    for dtype in HALVES:
        changed = dense(9, 300, 40)
        weights = normal(300, 40)
        weights[-1] = 0
        changed.model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weights, "w"))
        onnx.save(through(changed, dtype).model, recipe.parent / f"changed_{dtype}.onnx")
        functions[f"dense_{dtype}"] = {"model": f"changed_{dtype}.onnx"}
    other = recipe.with_name("changed.json")
    other.write_text(json.dumps({"functions": functions, "out": "out"}))
    code, comparisons = verify(other)
    assert code != 0 and [c["passed"] for c in comparisons] == [False, False]


@pytest.mark.parametrize("dtype", HALVES)
def test_pytorch_tensors(bundle, dtype):
    x = torch.tensor(normal(5, 64)).to(getattr(torch, dtype))
    y = tvmpack.load(bundle)[f"scheduled_{dtype}"](x)
    assert y.dtype == x.dtype and torch.equal(y, x * x)


def test_only_bfloat16_needs_ml_dtypes(bundle):
    script = (
        "import sys, numpy, tvmpack\n"
        f"library = tvmpack.load({str(bundle)!r})\n"
        "print(library['scheduled_float16'](numpy.full((5, 64), 3, 'float16')).sum())\n"
        "print('ml_dtypes' in sys.modules)\n"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.split() == [str(np.float16(2880)), "False"], result.stderr


def test_run_reads_and_writes_bfloat16(bundle, tmp_path):
    x = normal(5, 64).astype("bfloat16")
    np.savez(tmp_path / "in.npz", x=x)
    files = ["--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz"]
    result = support.cli("run", bundle, "scheduled_bfloat16", *files)
    assert result.returncode == 0, result.stderr
    assert np.load(tmp_path / "out.npz")["y"].tobytes() == (x * x).tobytes()
