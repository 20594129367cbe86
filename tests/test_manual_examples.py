"""The manual's examples run as they are written."""

import os
import re
import shutil
import sys
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import opencl_support
import pytest
import support
from manual import examples
from shipping import command, launcher, run
from support import ROOT, assert_close, model, normal, reference, require_program

import tvmpack
from tvmpack.compiler.frontends.onnx.importer import import_onnx
from tvmpack.compiler.frontends.onnx.operators import CONVERTERS
from tvmpack.compiler.ir import evaluate
from tvmpack.recipe import load_jobs

CLASSIFY = model(
    "g (float[batch,3,32,32] image) => (float[batch,10] scores) {"
    "f = Flatten(image)  scores = MatMul(f, w) }",
    w=normal(3072, 10),
)
BMM = model("g (float[2,3,4] A, float[2,4,5] B) => (float[2,3,5] C) { C = MatMul(A, B) }")
DETECT = model(
    "g (float[1,3,32,32] image) => (float[n,4] boxes) { rows = Reshape(image, shape)"
    "least = ReduceMin<axes=[1], keepdims=0>(rows)  keep = Greater(least, zero)"
    "boxes = Compress<axis=0>(rows, keep) }",
    shape=[768, 4],
    zero=np.float32(0),
)
IMAGE = normal(1, 3, 32, 32)
(SCORES,) = reference(CLASSIFY, {"image": IMAGE})


def find(page, words):
    [example] = [example for example in examples(page=page) if words in example.text]
    return example


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    """Runs a script in a folder, and stops at the first command that fails."""
    programs = launcher(tmp_path_factory.mktemp("programs") / "bin").parent
    path = os.pathsep.join(map(str, [programs, Path(sys.executable).parent, os.environ["PATH"]]))
    # pip installs into the folder, from which Python then imports.
    pip = {"PIP_TARGET": ".", "PIP_NO_DEPS": "1", "PIP_NO_INDEX": "1"}

    def run_script(script, folder):
        environment = {**os.environ, **pip, "PATH": path, "PYTHONPATH": str(ROOT)}
        return run("bash", "-euo", "pipefail", "-c", script, cwd=folder, env=environment)

    return run_script


def test_the_tutorial_leads_to_the_right_answer_on_a_board(shell, tmp_path):
    require_program("qemu-aarch64")
    require_program("aarch64-linux-gnu-gcc")
    _installing, *steps = examples(page="tutorial.md")
    for step in steps:
        if step.file_name:
            (tmp_path / step.file_name).write_text(step.text)
        else:
            assert set(step.printed) <= set(shell(step.script, tmp_path).splitlines()), step
    image = np.arange(64, dtype="float32").reshape(1, 64) / 64
    (scores,) = reference(onnx.load(tmp_path / "digits.onnx"), {"image": image})
    assert steps[-1].printed == [f"digit {scores.argmax()}, score {scores.max():.3f}"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The library "demo" that the other pages suppose, and the files that they name."""
    folder = tmp_path_factory.mktemp("project")
    net = model('g (float[1,3,32,32] "gpu_0/data") => (float[1,3,32,32] y) {y = Neg("gpu_0/data")}')
    recipe = support.write_recipe(
        folder,
        {"classify": CLASSIFY, "bmm": BMM, "net": net, "detect": DETECT},
        name="demo",
        targets={"native": {"target": "llvm"}},
    )
    tvmpack.build(recipe)
    for other in ("dist/x86", "before/native"):
        shutil.copytree(folder / "dist/native", folder / other)
    shutil.copy(ROOT / "configs/demo.c", folder)
    np.save(folder / "image.npy", IMAGE)
    return folder


@pytest.mark.parametrize(
    ("page", "words", "result"),
    [
        ("README.md", "tvmpack.load", "logits"),
        ("python-api.md", "tvmpack.build", "y"),
        ("python-api.md", "by position", "c"),
        ("formats.md", "tvm_ffi.load_module", "c"),
        ("control-flow.md", 'lib["detect"]', "boxes"),
    ],
)
def test_a_python_example_gives_the_right_result(project, monkeypatch, page, words, result):
    import tvm_ffi

    monkeypatch.chdir(project)
    a, b, rows = normal(2, 3, 4), normal(2, 4, 5), IMAGE.reshape(-1, 4)
    names = {"tvmpack": tvmpack, "tvm_ffi": tvm_ffi, "lib": tvmpack.load("dist/native")}
    names |= {"x": IMAGE, "image": IMAGE, "images": IMAGE, "a": a, "b": b, "c": 0 * (a @ b)}
    exec(find(page, words).text, names)
    expected = {"logits": SCORES, "y": SCORES, "c": a @ b, "boxes": rows[rows.min(axis=1) > 0]}
    assert_close(names[result], expected[result])


def test_the_opencl_example_gives_the_right_result(tmp_path, monkeypatch):
    images, weights = normal(1, 8), normal(8, 1000)
    classify = model("g (float[1,8] x) => (float[1,1000] y) { y = MatMul(x, w) }", w=weights)
    opencl_support.build(tmp_path, {"classify": classify})
    monkeypatch.chdir(tmp_path)
    names = {"tvmpack": tvmpack, "images": images}
    exec(find("opencl.md", "to_device").text, names)
    assert_close(names["logits"], images @ weights)


def test_the_plugin_example_writes_the_vendors_calls(tmp_path):
    shutil.copytree(ROOT / "configs/offloads/imp/vendor", tmp_path, dirs_exist_ok=True)
    (tmp_path / "plugin.py").write_text(find("offloads.md", "class Imp").text)
    offload = {"plugin": "plugin.py:Imp", "headers": ["imp.h"], "sources": ["imp.c"]}
    twice = model("g (int32[3] x) => (int32[3] y) { y = Add(x, x) }")
    bundle = support.build(tmp_path, {"twice": twice}, offloads={"imp": offload})["native"]
    assert bundle.manifest["entries"]["twice"]["vendor_calls"] == {"imp": 1}
    assert tvmpack.load(bundle)["twice"](np.int32([1, 2, 3])).tolist() == [2, 4, 6]


def test_the_wheel_is_installed_and_called(project, shell):
    (project / "labels.txt").write_text("cat")
    shell(find("packages.md", "pip install").script, project)
    start = "import numpy; image = numpy.load('image.npy')\n"
    end = "numpy.save('from_wheel', scores); assert labels == 'cat'"
    run(sys.executable, "-c", start + find("packages.md", "import demo").text + end, cwd=project)
    assert_close(np.load(project / "from_wheel.npy"), SCORES)


@pytest.mark.parametrize(
    ("page", "words", "made"),
    [
        ("README.md", "--html", "tree/model.c report.html"),
        ("inspect.md", "--html", "profile.json report.html"),
        ("ci.md", "--baseline", "baseline.json"),
        ("packages.md", "sha256sum", "demo-1.2-native/SHA256SUMS"),
        ("cmake.md", "PKG_CONFIG_PATH", "a.out"),
        ("boards.md", "./demo-run", "dist/native/scores.npy"),
    ],
)
def test_a_shell_example_runs(project, shell, tmp_path, page, words, made):
    folder = shutil.copytree(project, tmp_path / "project")
    script = find(page, words).script
    if page == "boards.md":
        script = f"tvmpack program dist/native; cp image.npy dist/native; cd dist/native\n{script}"
    if page == "ci.md":
        # A busy machine must not fail it.
        script = script.replace("--baseline", "--max-slowdown 100000% --baseline")
    shell(script.replace("tvmpack bench", "tvmpack bench --seconds 0.01"), folder)
    assert all((folder / name).exists() for name in made.split())


@pytest.mark.parametrize("page", ["cmake.md", "make.md"])
def test_a_build_systems_example_gives_a_program_that_runs(project, shell, tmp_path, page):
    folder = shutil.copytree(project, tmp_path / "project")
    if page == "cmake.md":
        start = "cmake_minimum_required(VERSION 3.20)\nproject(example C)\n"
        (folder / "CMakeLists.txt").write_text(start + find(page, "demo::demo").text)
        script = f"{find(page, 'cmake -S').script}cmake --build build; build/classify"
    else:
        (folder / "Makefile").write_text(find(page, "tvmpack_bundle").text)
        script = "cp recipe.yaml demo.yaml; cp demo.c app.c; make app BATCH=1\n"
        script += "LD_LIBRARY_PATH=build/native ./app"
    printed = re.findall(r"class \d: (\S+)", shell(script, folder))
    (expected,) = reference(CLASSIFY, {"image": np.full_like(IMAGE, 0.5)})
    assert_close(np.array([printed], "float32"), expected)


def test_the_guides_operator_computes_determinants(tmp_path):
    matrices = normal(3, 2, 2)
    recipe = support.write_recipe(
        tmp_path, {"f": model("g () => (float[3] y) { y = Det(x) }", x=matrices)}
    )
    with mock.patch.dict(CONVERTERS):
        exec(find("extending.md", "@converts").text, {})
        [stage] = import_onnx(load_jobs(recipe)[0].entries[0]).stages
    assert_close(evaluate.constant(stage.expr, stage.axes), np.linalg.det(matrices))


# All that the excerpts suppose. They may hide a name with one of their own.
AROUND = """
#include <stdio.h>
#include <stdlib.h>
#include "demo.h"
static float pixels[3072], result[10];
static int64_t in_shape[] = {1, 3, 32, 32}, out_shape[] = {1, 10}, *shape = in_shape;
#define TENSOR(data, ndim, shape) {data, {kDLCPU, 0}, ndim, {kDLFloat, 32, 1}, shape, NULL, 0}
static DLTensor image = TENSOR(pixels, 4, in_shape), scores = TENSOR(result, 2, out_shape);
static DLTensor images = TENSOR(pixels, 4, in_shape), logits = TENSOR(result, 2, out_shape);
static DLTensor *inputs[] = {&image}, *tensors[] = {&image, &scores};
static demo_model *model;
static void *stream, *other_stream, *queue, *other_queue, *buffer;
static uint64_t byte_offset;
@functions@
int main(void) {
    if (!fread(pixels, sizeof pixels, 1, stdin) || demo_open(NULL, NULL, &model))
        return 1;
    {
@statements@
    }
    if (*demo_error())
        return puts(demo_error()), 1;
    for (int i = 0; i < 10; i++)
        printf(" %.9g", result[i]);
}
"""
EXCERPTS = [e for e in examples("c") if "demo_" in e.text and not e.file_name]


@pytest.mark.parametrize("example", EXCERPTS, ids=str)
def test_a_c_example_compiles_and_unless_for_a_gpu_runs(project, tmp_path, example):
    functions, end, statements = example.text.replace('#include "demo.h"', "").rpartition("\n}\n")
    text = AROUND.replace("@functions@", functions + end)
    (tmp_path / "main.c").write_text(text.replace("@statements@", textwrap.indent(statements, " ")))
    IMAGE.tofile(tmp_path / "image")
    bundle = project / "dist/native"
    flags = ["-Wall", "-Wno-unused", "-Werror", f"-I{bundle}", f"-Wl,-rpath,{bundle}"]
    run(require_program("gcc"), *flags, "main.c", bundle / "libdemo.so", cwd=tmp_path)
    if example.page not in ("cuda.md", "opencl.md"):
        with (tmp_path / "image").open() as image:
            printed = run(tmp_path / "a.out", stdin=image)
        if "demo_run_classify" in example.text:
            assert_close(np.array([printed.split()[-10:]], "float32"), SCORES)


def test_a_newcomers_slips_get_a_remedy(project):
    code, _, message = command("inspect", project / "dist/x86_64")
    assert code == 5 and f"Did you mean {project}/dist/native or " in message
    code, _, message = command("bench", project / "recipe.yaml")
    assert code == 5 and "recipe.yaml is not a bundle" in message and "dist/TARGET" in message
    code, _, message = command("verify", project / "dist/native")
    assert code == 2 and "is a folder, not a recipe" in message
    code, _, message = command("run", project / "dist/native", "classify")
    assert code == 2 and "classify needs --inputs" in message
    assert "..." not in command("--help")[1].partition("Commands:")[2]
