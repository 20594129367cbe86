"""Make small ONNX models, build them, and judge results against ONNX Runtime."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml

import tvmpack
from tvmpack import telemetry

onnxruntime = telemetry.onnxruntime()
# Its last release for Python 3.10 has faults that later ones have mended.
IS_OLD_ONNX_RUNTIME = onnxruntime.__version__.startswith("1.23.")
ROOT = Path(__file__).parent.parent


def model(text, opset=17, **weights):
    """A model from a graph in ONNX's text syntax, with the keyword arguments as initializers."""
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]>\n{text}')
    for name, array in weights.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return proto


def normal(*shape, seed=0, scale=1.0):
    return np.asarray(np.random.default_rng([seed, *shape]).normal(0, scale, shape), "float32")


def write_recipe(folder, functions, **keys):
    """A function may be an ONNX model, or settings whose "model" is one; it is saved beside."""
    settings = {}
    for name, function in functions.items():
        settings[name] = dict(function) if isinstance(function, dict) else {"model": function}
        if isinstance(settings[name].get("model"), onnx.ModelProto):
            onnx.save(settings[name]["model"], folder / f"{name}.onnx")
            settings[name]["model"] = f"{name}.onnx"
    path = folder / "recipe.yaml"
    path.write_text(yaml.safe_dump({"functions": settings, **keys}, sort_keys=False))
    return path


def build(folder, functions, **keys):
    """Each target's bundle. A build takes seconds, so put many functions into one."""
    return tvmpack.build(write_recipe(folder, functions, **keys))


def reference(proto, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, inputs)


def assert_close(actual, expected, tolerance=2e-5):
    """Within `tolerance` of the largest finite magnitude; integers must be equal."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * float(scale))


def as_list(result):
    return list(result) if isinstance(result, tuple) else [result]


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def cli(*arguments, cwd=None, env=None):
    command = [sys.executable, "-m", "tvmpack", *map(str, arguments)]
    environment = {**os.environ, **(env or {})}
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900
    )


def require_module(name):
    """A GPU's machine may have only what running needs."""
    if not os.environ.get("CI") and not importlib.util.find_spec(name):
        pytest.skip(f"{name} is not installed")


def require_program(name):
    """Its path. A missing program fails in CI, and skips elsewhere."""
    found = shutil.which(name)
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return found
