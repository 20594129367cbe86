"""A small project that reads one input of each kind, and the means to see which it has read."""

import json
from pathlib import Path

import numpy as np
import onnx
from support import cli, model

import tvmpack
from tvmpack.cache.files import Files

RECIPE = """name: demo
functions:
  scale: {model: scale.onnx}
  shift: {python: "code/kernels.py:shift", args: {by: 1}}
targets:
  cpu: {target: llvm, offload: [acme]}
offloads:
  acme:
    headers: [acme.h]
    include_dirs: [vendor/first, vendor/include]
    sources: [vendor/acme.c]
    rules:
      - {match: sub, call: "acme_sub({in0}, {in1}, {out0}, {out0.size})"}
"""
KERNELS = """import os
from pathlib import Path

import numpy as np
from helpers.amounts import AMOUNT
from tvm import te

HERE = Path(__file__).parent


def shift(by):
    total = by + AMOUNT + int(np.load(HERE.parent.parent / "data" / ("table" + ".npy")))
    total += int(os.environ.get("EXTRA", 0)) + len(list((HERE / "marks").iterdir()))
    total += 100 * (HERE / ("local" + ".txt")).exists()
    x = te.placeholder((4,), "float32", "x")
    return [x, te.compute((4,), lambda i: x[i] + total)]
"""
FILES = {
    "recipe.yaml": RECIPE,
    "code/kernels.py": KERNELS,
    "code/helpers/__init__.py": "",
    "code/helpers/amounts.py": "AMOUNT = 2\n",
    "code/marks/one": "",
    "vendor/first/unused.h": "",
    "vendor/include/acme.h": "void acme_sub(const float *, const float *, float *, long);\n",
    "vendor/include/odd #1 $name.h": "#define BIAS 0\n",
    "vendor/acme.c": """#include <odd #1 $name.h>
const char acme_file[] = __FILE__;
void acme_sub(const float *a, const float *b, float *out, long n) {
    while (n--) out[n] = a[n] - b[n] + BIAS + !acme_file[n];
}
""",
}
# What `answers` gives for the project as it is written.
SCALE, SHIFT = 2.0, 9.0


def write_project(root):
    """Its folder, which is `root`/project. The Python reads a file outside that."""
    folder = root / "project"
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (root / "data").mkdir()
    np.save(root / "data/table.npy", 4)
    write_model(folder, 3)
    return folder


def write_model(folder, weight):
    """With its weights in a file of their own, so that they alone can change."""
    text = "g (float[4] x) => (float[4] y) {m = Mul(x, w)\n y = Sub(m, x)}"
    (folder / "scale.data").unlink(missing_ok=True)
    proto = model(text, w=np.array([weight, 5, 6, 7], "float32"))
    options = {"save_as_external_data": True, "location": "scale.data", "size_threshold": 0}
    onnx.save(proto, folder / "scale.onnx", **options)


def explained(folder, *options, env=None, target="cpu"):
    result = cli("build", "recipe.yaml", "--explain", "--json", *options, cwd=folder, env=env)
    assert result.returncode == 0, result.stderr
    return {**json.loads(result.stdout)["targets"][target]["explanation"], "stderr": result.stderr}


def answers(folder):
    library, ones = tvmpack.load(folder / "dist/cpu"), np.ones(4, "float32")
    return float(library["scale"](ones)[0]), float(library["shift"](ones)[0])


def contents(folder):
    return {
        str(path.relative_to(folder)): (path.read_bytes(), path.stat().st_mode)
        for path in folder.rglob("*")
        if path.is_file()
    }


def write_tiny(folder, targets="{cpu: {target: llvm}}", weight=3):
    """A recipe that has one ONNX model."""
    folder.mkdir(parents=True, exist_ok=True)
    write_model(folder, weight)
    text = f"name: demo\nfunctions: {{scale: {{model: scale.onnx}}}}\ntargets: {targets}\n"
    (folder / "recipe.yaml").write_text(text)
    return folder


def pretend_another_release(package, monkeypatch):
    """One line of its list of files is rewritten, as by a patch release or a local build."""
    read, look, marker = Path.read_bytes, Files.look, f"\n{package}/__init__.py,sha256=".encode()

    def look_later(files, path):
        found = look(files, path)
        is_rewritten = path.endswith("/RECORD") and marker in read(Path(path))
        return [*found[:-1], found[-1] + 1] if is_rewritten else found

    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path).replace(marker, marker + b"x"))
    monkeypatch.setattr(Files, "look", look_later)
