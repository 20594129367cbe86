"""Use a bundle through TVM's own loaders. They run in other processes, which a crash may end."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from classic_executor import read_params
from support import assert_close, build, model, normal

KERNELS = """
import tvm
from tvm import te

def scheduled():
    x = te.placeholder((te.var("n", "int64"),), "float32", name="x")
    y = te.compute(x.shape, lambda i: x[i] + 1, name="y")
    schedule = tvm.s_tir.Schedule(te.create_prim_func([x, y]))
    (loop,) = schedule.get_loops(schedule.get_sblock("y"))
    schedule.parallel(schedule.split(loop, [None, 16])[0])
    return schedule
"""
WEIGHT = normal(8)
LOADERS = {
    "tvm_ffi": "import tvm_ffi\nload, tensor = tvm_ffi.load_module, lambda array: array",
    "tvm": "import tvm\nload, tensor = tvm.runtime.load_module, tvm.runtime.tensor",
}
PRELUDE = """
import os, sys
sys.modules["torch"] = None  # TVM would spend seconds importing it
import numpy as np
{loader}

def call(function, *arrays):
    tensors = [tensor(a) if isinstance(a, np.ndarray) else a for a in arrays]
    try:
        function(*tensors)
    except Exception as error:
        return print(type(error).__name__, *str(error).split())
    return np.from_dlpack(tensors[-1])

a, b = np.ones((30000, 8), "float32"), np.full((30000, 8), 2, "float32")
"""


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loaders")
    (folder / "kernels.py").write_text(KERNELS)
    text = "g (float[n, 8] a, float[n, 8] b) => (float[n, 8] c) { t = Mul(a, w) c = Add(t, b) }"
    variants = {"axpy_one": {"dims": {"n": 1}}, "axpy_any": {}}
    functions = {
        "axpy": {"model": model(text, w=WEIGHT), "variants": variants},
        "scheduled": {"python": "kernels.py:scheduled"},
    }
    return build(folder, functions, name="net")["native"].path


def run(loader, script, folder, cwd):
    result = subprocess.run(
        [sys.executable, "-c", PRELUDE.format(loader=LOADERS[loader]) + script, folder],
        cwd=cwd,
        env={**os.environ, "TVMPACK_NUM_THREADS": "3"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@pytest.mark.parametrize("loader", LOADERS)
def test_results_and_errors(bundle, tmp_path, loader):
    script = """
def threads():
    return len(os.listdir("/proc/self/task"))

before, start = threads(), os.getcwd()
# The params are found beside the library, although its path was relative.
os.chdir(sys.argv[1])
module = load("./libnet.so")
os.chdir(start)
np.savez(
    "results.npz",
    any=call(module["axpy"], a, b, a * 0),
    one=call(module["axpy_one"], a[:1], b[:1], a[:1] * 0),
    scheduled=call(module["scheduled"], b.ravel(), a.ravel() * 0),
)
print(threads() - before)
call(module["axpy_any"], a, b)
call(module["axpy_any"], *[1] * 50)
call(module["axpy_any"], a, 1.5, a)
call(module["axpy_any"], a, b.astype("int32"), a)
call(module["axpy_any"], a, b, a[:2])
del module
"""
    started, few, many, number, dtype, shape = run(loader, script, bundle, tmp_path)
    results = np.load(tmp_path / "results.npz")
    assert_close(results["any"], np.tile(WEIGHT + 2, (30000, 1)))
    assert_close(results["one"], WEIGHT[None] + 2)
    assert_close(results["scheduled"], np.full(240000, 3, "float32"))
    assert started == "2"
    assert few == "ValueError axpy_any takes 3 tensors, inputs then outputs (a, b, c), but got 2"
    assert many.endswith("but got 50")
    assert number == 'ValueError axpy_any: input "b" is NULL, or not a tensor'
    assert dtype.startswith('ValueError axpy_any: input "b" must be float32[n, 8]')
    assert shape.startswith('ValueError axpy_any: output "c" must be float32[n, 8]')


def test_missing_params_then_a_fork_and_an_unload(bundle, tmp_path):
    shutil.copy(bundle / "libnet.so", tmp_path)
    script = """
import shutil
module = load("./libnet.so")
call(module["axpy"], a, b, a * 0)
shutil.copy(sys.argv[1] + "/net.params", ".")
expected = call(module["axpy"], a, b, a * 0)

def agrees_in_a_child(module):
    if os.fork() == 0:
        os._exit(0 if np.array_equal(call(module["axpy"], a, b, a * 0), expected) else 1)
    return os.wait()[1] == 0

print(agrees_in_a_child(module))
del module
print(agrees_in_a_child(load("./libnet.so")))
"""
    missing, *agreed = run("tvm_ffi", script, bundle, tmp_path)
    assert missing.startswith("RuntimeError cannot open the params") and "net.params" in missing
    assert agreed == ["True", "True"]


def test_tvm_reads_the_params(bundle, tmp_path):
    script = """
params = tvm.runtime.load_param_dict(open(sys.argv[1] + "/net.params", "rb").read())
np.savez("params.npz", **{name: value.numpy() for name, value in params.items()})
"""
    run("tvm", script, bundle, tmp_path)
    theirs, (ours, _) = (
        np.load(tmp_path / "params.npz"),
        read_params((bundle / "net.params").read_bytes()),
    )
    assert sorted(theirs) == sorted(ours)
    for name, tensor in ours.items():
        assert_close(theirs[name], tensor, 0)
    assert any(np.array_equal(theirs[name].ravel(), WEIGHT) for name in theirs)
