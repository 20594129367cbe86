"""The commands, run as a user runs them."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import jsonschema
import numpy as np
import onnx
import pytest
import yaml
from support import ROOT, assert_close, cli, contents, model, normal, require_program, write_recipe

import tvmpack
from tvmpack.recipe import load_jobs
from tvmpack.triple import Triple
from tvmpack.verify import entries as verify

FOREIGN = "aarch64" if Triple.host().architecture == "x86_64" else "x86_64"
WEIGHTS, X = normal(4, 3), normal(5, 4)
KERNEL = """
from tvm import te

def scale(factor):
    x = te.placeholder((te.var("n", "int64"),), "float32", name="v")
    return [x, te.compute(x.shape, lambda i: x[i] * factor, name="scaled")]
"""


def dense(weights=WEIGHTS, outputs="float[batch, 3] y"):
    text = f"g (float[batch, 4] x) => ({outputs}) {{ t = MatMul(x, w)  y = Relu(t) }}"
    return model(text, w=weights)


def write_project(folder):
    folder.mkdir(exist_ok=True)
    (folder / "k.py").write_text(KERNEL)
    np.savez(folder / "in.npz", x=X)
    variants = {"dense_any": {}, "dense_1": {"inputs": {"x": [1, 4]}}}
    functions = {
        "dense": {"model": dense(), "dims": {"batch": "1..32"}, "variants": variants},
        "scale": {"python": "k.py:scale", "args": {"factor": 2.5}},
    }
    targets = {
        "native": {"target": "llvm -mcpu=native"},
        "gcc": {"target": "llvm", "toolchain": "gcc", "opt_level": 0},
        "board": {"target": f"llvm -mtriple={FOREIGN}-apple-macos"},
    }
    files = {"library": "{name}_compiled.so", "graph": "{entry}_graph.json", "params": "w.params"}
    write_recipe(folder, functions, name="demo", targets=targets, files=files)
    return folder


def answer(folder, *arguments, code=0):
    result = cli(*arguments, "--json", cwd=folder)
    assert result.returncode == code, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    require_program("gcc")
    folder = write_project(tmp_path_factory.mktemp("project"))
    return folder, cli("build", "recipe.yaml", "--json", "-j", 1, cwd=folder)


@pytest.fixture
def project(built, tmp_path):
    assert built[1].returncode == 0, built[1].stderr
    return shutil.copytree(built[0], tmp_path / "project")


def test_build_writes_what_list_announces(built):
    folder, result = built
    written, listed = json.loads(result.stdout)["targets"], answer(folder, "list", "recipe.yaml")
    assert list(written) == ["native", "gcc", "board"]
    assert listed["entries"]["dense_1"] == {"function": "dense"}
    for name, target in written.items():
        sizes = {str(p): p.stat().st_size for p in Path(target["bundle"]).iterdir()}
        assert {file["path"]: file["bytes"] for file in target["files"]} == sizes
        assert set(listed["targets"][name]["files"]) == set(sizes)
    assert "native: linking\n" in result.stderr
    assert "\x1b" not in result.stderr


def test_builds_in_different_folders_give_the_same_bytes(built, tmp_path, no_cached_kernels):
    folder = write_project(tmp_path / "a longer, naïve name")
    options = ["--out", "o", "-j", 2]
    result = cli(
        "build", folder / "recipe.yaml", *options, cwd=tmp_path, env={"TMPDIR": str(folder)}
    )
    assert "o/native/demo_compiled.so" in result.stdout, result.stderr
    assert contents(tmp_path / "o") == contents(built[0] / "dist")


def test_a_rebuild_drops_our_old_files_and_keeps_the_users(project):
    (project / "dist/native/labels.txt").write_text("cat")
    recipe = write_recipe(project, {"other": dense()}, name="demo")
    bundle = tvmpack.build(recipe, only="native")["native"]
    assert set(bundle.path.iterdir()) == {*bundle.files, bundle.path / "labels.txt"}
    assert list(tvmpack.load(bundle)) == ["other"]


def test_one_failing_target_does_not_stop_the_others(tmp_path):
    require_program("gcc")
    board = {"target": f"llvm -mtriple={FOREIGN}-linux-gnu", "toolchain": "gcc"}
    write_recipe(tmp_path, {"f": dense()}, targets={"board": board, "here": {"target": "llvm"}})
    result = answer(tmp_path, "build", "recipe.yaml", code=4)
    assert (list(result["targets"]), result["failed"]) == (["here"], ["board"])
    assert FOREIGN in result["error"]["message"]
    assert Triple.host().architecture in result["error"]["message"]


def test_check_writes_nothing(tmp_path):
    before = contents(write_project(tmp_path))
    result = answer(tmp_path, "check", "recipe.yaml", "--only", "board")
    entries = ["dense_any", "dense_1", "scale"]
    assert result == {"ok": True, "targets": ["board"], "entries": entries}
    assert contents(tmp_path) == before


def test_list_needs_no_model(tmp_path):
    result = cli("list", write_recipe(tmp_path, {"f": "later.onnx"}), cwd=tmp_path)
    assert result.returncode == 0
    assert "dist/native/librecipe.so" in result.stdout


@pytest.mark.parametrize("target", ["native", "gcc"])
@pytest.mark.parametrize(("rows", "entry"), [(5, "dense_any"), (1, "dense_1")])
def test_run_picks_the_variant(project, target, rows, entry):
    np.savez(project / "in.npz", x=np.asfortranarray(X[:rows].astype(">f4")))
    files = ["--inputs", "in.npz", "--outputs", "out.npz"]
    result = answer(project, "run", f"dist/{target}", "dense", *files)
    assert result["entry"] == entry
    assert result["outputs"] == [{"name": "y", "dtype": "float32", "shape": [rows, 3]}]
    assert_close(np.load(result["file"])["y"], np.maximum(X[:rows] @ WEIGHTS, 0))


@pytest.mark.parametrize(
    ("arguments", "code", "hint"),
    [
        ("run dist dense", 5, "dist/native"),
        ("run dist/board dense", 5, "can only be linked"),
        ("run dist/native dens", 2, 'Did you mean "dense"?'),
        ("run dist/native scale", 2, "scale"),
        ("run dist/native scale --inputs in.npz", 2, 'no input "x"'),
        ("run dist/native dense --inputs doubles.npz", 2, "float64"),
        ("run dist/native dense --inputs k.py", 2, "not an .npz file"),
        ("run dist/native dense --inputs one.npy", 2, "without a name"),
        ("run dist/native dense --inputs text.zip", 2, "other things than arrays"),
        ("run dist/native dense --inputs in.npz --outputs k.py/o.npz", 2, "cannot write"),
        ("run dist/native dense --inputs in.npz --outputs .", 2, "cannot write"),
        ("bench dist/native --dim bacth=2", 2, 'Did you mean "batch"?'),
        ("bench dist/native --dim batch", 2, "NAME=SIZE"),
        ("bench dist/native --dim batch=33", 2, "32"),
        ("bench dist/native --dim n=999999999999999999", 2, "cannot make up"),
        ("bench dist/native --dim n=1 --inputs in.npz", 2, "cannot go with"),
        ("bench dist/native --inputs doubles.npz", 2, "fit no entry"),
        ("verify recipe.yaml --inputs doubles.npz", 2, "fit no entry"),
    ],
)
def test_mistakes_in_running(project, arguments, code, hint):
    np.savez(project / "doubles.npz", x=X.astype("float64"))
    np.save(project / "one.npy", X)
    with zipfile.ZipFile(project / "text.zip", "w") as archive:
        archive.writestr("x", "text")
    result = cli(*arguments.split(), cwd=project)
    assert (result.returncode, result.stdout) == (code, ""), result.stderr
    assert hint in result.stderr


def test_bench(project):
    bench = ["bench", "dist/native", "--seconds", 0]
    entries = answer(project, *bench, "--dim", "batch=8", "--threads", 1, "--profile")["entries"]
    assert {e["entry"]: e["inputs"] for e in entries} == {
        "dense_any": {"x": [8, 4]}, "dense_1": {"x": [1, 4]}, "scale": {"v": [64]},
    }  # fmt: skip
    assert all(e["threads"] == 1 and e["runs"] == 5 and e["kernels"] for e in entries)
    [entry] = answer(project, *bench, "--inputs", "in.npz")["entries"]
    assert (entry["entry"], entry["kernels"]) == ("dense_any", None)
    assert "kernel of scale" in cli(*bench, "scale", "--profile", cwd=project).stdout


def test_verify_passes_over_a_target_that_cannot_run_here(project):
    result = answer(project, "verify", "recipe.yaml")
    assert result["passed"]
    assert {(c["target"], c["entry"]) for c in result["comparisons"]} == {
        (t, e) for t in ("native", "gcc") for e in ("dense_any", "dense_1", "scale")
    }
    [skipped] = result["not_checked"]
    assert (skipped["target"], skipped["entry"]) == ("board", None)
    assert "can only be linked" in skipped["reason"]


def test_verify_fails_if_such_a_target_is_asked_for_or_alone(project):
    only = ["--only", "board", "--only", "native", "--inputs", "in.npz"]
    result = answer(project, "verify", "recipe.yaml", *only, code=5)
    assert (result["passed"], result["error"]["exit_code"]) == (False, 5)
    assert [c["entry"] for c in result["comparisons"]] == ["dense_any"]
    assert [item["entry"] for item in result["not_checked"]] == ["dense_1", "scale", None]
    write_recipe(
        project, {"f": dense()}, targets={"b": {"target": f"llvm -mtriple={FOREIGN}-apple-macos"}}
    )
    alone = cli("verify", "recipe.yaml", cwd=project)
    assert alone.returncode == 5
    assert "b: not checked" in alone.stderr


def test_verify_passes_over_a_cpu_that_this_machine_lacks(project):
    path = project / "dist/native/manifest.json"
    manifest = json.loads(path.read_text())
    manifest["needs"]["cpus"][0]["features"].append("avx9000")
    path.write_text(json.dumps(manifest))
    verdict = verify.verify_all(load_jobs(project / "recipe.yaml", ["native"]), None, print)
    assert verdict.comparisons == []
    assert [item.reason for item in verdict.not_checked] == ["this machine's CPU lacks avx9000"]


def test_verify_fails_on_a_stale_bundle(project):
    onnx.save(dense(WEIGHTS * np.float32(1.001)), project / "dense.onnx")
    (project / "k.py").write_text(KERNEL.replace("* factor", "+ factor"))
    result = answer(project, "verify", "recipe.yaml", "--only", "native", code=1)
    assert not result["passed"]
    failed = {c["entry"] for c in result["comparisons"] if not c["passed"]}
    assert failed == {"dense_any", "dense_1", "scale"}


def test_verify_fails_when_the_model_has_gained_an_output(project):
    onnx.save(dense(outputs="float[batch, 3] y, float[batch, 3] t"), project / "dense.onnx")
    result = cli("verify", "recipe.yaml", "--inputs", "in.npz", cwd=project)
    assert result.returncode == 1
    assert "FAILED" in result.stdout


@pytest.mark.parametrize(
    ("actual", "wanted", "error"),
    [
        ([1.0, 4.0], [2.0, 4.0], 0.25),
        ([np.nan, 1.0], [np.nan, 1.0], 0),
        ([1.0], [np.inf], np.inf),
        ([np.nan], [1.0], np.inf),
        ([1.0], [[1.0]], np.inf),
        ([2**60], [2**60 + 1], np.inf),
    ],
)
def test_the_measure_of_error(actual, wanted, error):
    assert verify.relative_error(np.array(actual), np.array(wanted)) == error


def test_init_writes_a_portable_recipe_that_verifies(tmp_path):
    proto = dense()
    proto.graph.input[0].name = proto.graph.node[0].input[0] = "gpu_0/data"
    proto.graph.input[0].type.tensor_type.shape.dim[0].Clear()
    (tmp_path / "my models").mkdir()
    path = tmp_path / "my models/true.onnx"
    onnx.save(proto, path, save_as_external_data=True, location="w.bin", size_threshold=0)
    text = answer(tmp_path, "init", "my models/true.onnx")["text"]
    assert "native" not in text
    assert "--force" in answer(tmp_path, "init", path, code=2)["error"]["remedy"]
    # The commented lines are meant to be switched on.
    (tmp_path / "recipe.yaml").write_text(text.replace("# dims", "dims").replace("#   ", "  "))
    assert load_jobs(tmp_path / "recipe.yaml")[0].entries[0].dims == (("gpu_0/data_dim0", (1, 64)),)
    assert answer(tmp_path, "verify", "recipe.yaml")["passed"]


def test_the_schema_takes_recipes_and_refuses_misspellings(project):
    validator = jsonschema.Draft202012Validator(answer(project, "schema"))
    for path in [project / "recipe.yaml", *ROOT.glob("configs/*.yaml")]:
        validator.validate(yaml.safe_load(path.read_text()))
    assert validator.is_valid({"x-notes": 1, "functions": {"f": {"model": "m.onnx"}}})
    assert not validator.is_valid({"functions": {"f": {"modle": "m.onnx"}}})


@pytest.mark.parametrize(
    "arguments",
    [
        ["-m", "tvmpack", "--help"],
        ["-m", "tvmpack", "list", "recipe.yaml"],
        ["-m", "tvmpack", "run", "dist/native", "dense", "--inputs", "in.npz"],
        ["-c", "import tvmpack; tvmpack.load('dist/native')['dense']"],
    ],
    ids=["help", "list", "run", "load"],
)
def test_tvm_is_not_imported(project, arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    result = subprocess.run(command, cwd=project, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "tvmpack" in modules
    assert not modules & {"tvm", "tvm_ffi", "onnx", "tvmpack.compiler", "tvmpack.worker"}
