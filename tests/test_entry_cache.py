"""A model is lowered again only when something that it depends on changes, and then it is."""

import errno
import os
import pickle
import shutil
import struct

import numpy as np
import onnx
import pytest
from cached_project import contents, pretend_another_release
from support import assert_close, model, normal, reference, write_recipe

import tvmpack
from tvmpack import worker
from tvmpack.builder import Builder
from tvmpack.cache.entries import Entries
from tvmpack.cache.lookup import Lookup
from tvmpack.cache.shared import Cache
from tvmpack.compiler import entry_cache
from tvmpack.recipe import load_jobs
from tvmpack.toolchain.driver import Driver

# It has an index that comes from data, a routine, a size that the data decides, and a branch.
TEXT = """g (float[n, 256] x, int64[2] i, bool c) => (float[2, 3] y, int64[1, m] z) {
    p = MatMul(x, w)
    g = Gather(p, i)
    t, places = TopK(g, k)
    y = If(c) <then_branch = a () => (float[2, 3] u) {u = Mul(t, scale)},
               else_branch = b () => (float[2, 3] v) {v = Neg(t)}>
    z = NonZero(i)
}"""
INPUTS = {"x": normal(4, 256), "i": np.array([3, 0]), "c": np.array(True)}
FUNCTION = """from tvm import te
def f():
    x = te.placeholder((4,), "float32", "x")
    return [x, te.compute((4,), lambda i: x[i] + 1)]
"""
LOWERING = """from tvmpack.compiler import kernel_cache, tasks
from tvmpack.compiler.ir.expr import new_axes
def after(serials, job, report):
    new_axes([1] * serials)
    tasks.lower(job, [], builder := tasks.ProgramBuilder(job, []), {}, report)
    return kernel_cache.key_of(builder.bodies)
"""


def large(seed=0):
    return model(TEXT, w=normal(256, 256, seed=seed), k=np.array([3]), scale=normal(3))


def write_large(folder, seed):
    (folder / "large.data").unlink(missing_ok=True)
    options = {"save_as_external_data": True, "location": "large.data"}
    onnx.save(large(seed), folder / "large.onnx", **options)


def imported(folder, *settings):
    """Builds it, and gives the entries that had to be imported."""
    steps, jobs = [], load_jobs(folder / "recipe.yaml", settings=settings)
    _, failures = Builder(Cache()).build_all(jobs, lambda _, step: steps.append(step))
    assert not failures
    return [step.split()[1] for step in steps if step.startswith("importing")]


def is_found(folder, *settings):
    cache, [job] = Cache(), load_jobs(folder / "recipe.yaml", settings=settings)
    return "large" in Entries(cache, job, Lookup(cache, job, Driver.for_job(job, folder))).find()


def assert_right(folder, seed):
    results = tvmpack.load(folder / "dist/cpu")["large"](INPUTS)
    for actual, expected in zip(results, reference(large(seed), INPUTS), strict=True):
        assert_close(actual, expected)


@pytest.fixture(scope="module")
def first(tmp_path_factory, run_cache):
    folder = tmp_path_factory.mktemp("entries")
    write_large(folder, 0)
    (folder / "more.py").write_text(FUNCTION)
    write_recipe(folder, {"large": "large.onnx"}, targets={"cpu": {"target": "llvm"}})
    assert imported(folder) == ["large"]
    saved = tmp_path_factory.mktemp("saved")
    for name in ("notes", "blobs"):
        shutil.copytree(run_cache / name, saved / name)
    return folder, saved


@pytest.fixture
def folder(first, run_cache, no_cached_bundles):
    shutil.copytree(first[1], run_cache, dirs_exist_ok=True)
    write_large(first[0], 0)
    assert is_found(first[0])
    return first[0]


@pytest.mark.parametrize(
    "setting",
    [
        "functions.large.dims.n=4",
        "functions.large.inputs.x=[4, 256]",
        "functions.large.precision=tf32",
        "targets.cpu.opt_level=0",
        "targets.cpu.target=llvm -mcpu=haswell",
        "targets.cpu.target=opencl",
    ],
)
def test_another_setting_is_a_miss(folder, setting):
    assert not is_found(folder, setting)


def test_another_model_tool_or_variable_is_a_miss(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TVM_LOG_DEBUG", "1")
        assert not is_found(folder)
    for package in ("numpy", "onnx"):
        with monkeypatch.context() as patch:
            pretend_another_release(package, patch)
            assert not is_found(folder)
    path = folder / "large.onnx"
    path.write_bytes(path.read_bytes().replace(b"Neg", b"Abs"))
    assert not is_found(folder)


def test_new_tuning_records_are_a_miss(folder, tmp_path):
    setting = f"tuning={tmp_path / 'records'}"
    assert imported(folder, setting) == ["large"] and is_found(folder, setting)
    (tmp_path / "records").write_text("\n")
    assert not is_found(folder, setting)


def test_more_functions_leave_it_lowered_and_change_no_byte(folder, run_cache):
    """Those before it give its kernels, routines and weights other numbers, and share some."""
    text = "g (float[n, 256] x) => (float[n, 3] y) {p = MatMul(x, v)\n q = MatMul(p, w)\n"
    weights = {"v": normal(256, 256, seed=5), "w": normal(256, 256), "k": np.array([3])}
    onnx.save(model(text + "y, i = TopK(q, k)}", **weights), folder / "other.onnx")
    setting = "functions={f: {python: 'more.py:f'}, other: {model: other.onnx}, "
    setting += "large: {model: large.onnx}}"
    assert imported(folder, setting) == ["other", "f"]
    assert_right(folder, 0)
    cached = contents(folder / "dist")
    # The bundle's record still knows of the external data, which that build never opened.
    write_large(folder, 1)
    assert imported(folder, setting) == ["large", "f"]
    assert_right(folder, 1)
    write_large(folder, 0)
    for name in ("jobs", "blobs", "notes"):
        shutil.rmtree(run_cache / name)
    assert imported(folder, setting) == ["other", "large", "f"]
    assert contents(folder / "dist") == cached


def test_a_gpus_entry_is_kept_too(folder, run_cache):
    setting = "targets.cpu.target=opencl"
    assert imported(folder, setting) == ["large"]
    cold = contents(folder / "dist")
    shutil.rmtree(run_cache / "jobs")
    assert imported(folder, setting) == [] and contents(folder / "dist") == cold


def test_the_params_are_the_same_from_another_file_system(folder, run_cache, monkeypatch):
    real = type(folder).rename

    def rename(path, target):
        if path.suffix == ".params":
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return real(path, target)

    write_large(folder, 3)
    assert imported(folder)
    moved = contents(folder / "dist")
    monkeypatch.setattr(type(folder), "rename", rename)
    for name in ("jobs", "notes"):
        shutil.rmtree(run_cache / name)
    assert imported(folder)
    assert contents(folder / "dist") == moved


def test_the_params_have_the_rights_that_their_folder_gives(folder, tmp_path):
    # The access list of a team's folder: its owner and group may write, and others do nothing.
    rules = [struct.pack("<HHi", *rule, -1) for rule in [(1, 7), (4, 7), (32, 0)]]
    os.setxattr(tmp_path, "system.posix_acl_default", struct.pack("<I", 2) + b"".join(rules))
    write_large(folder, 4)
    tvmpack.build(folder / "recipe.yaml", out=tmp_path)
    [params] = tmp_path.glob("cpu/*.params")
    assert params.stat().st_mode & 0o777 == 0o660


def test_an_entry_is_lowered_alike_whatever_was_lowered_before(tmp_path, monkeypatch):
    """Those from the cache take no serials, and a sum of two lookups is ordered by them."""
    text = "g (float[5, 6, 7] x, int64[4, 1] i, int64[4, 1] j) => (float[4, 7] y) {"
    text += "ij = Concat<axis = 1>(i, j)\n y = GatherND(x, ij)}"
    onnx.save(model(text), tmp_path / "m.onnx")
    write_recipe(tmp_path, {"m": "m.onnx"}, targets={"gpu": {"target": "opencl"}})
    (tmp_path / "lowering.py").write_text(LOWERING)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    [job] = load_jobs(tmp_path / "recipe.yaml")
    assert len({worker.call("lowering:after", serials, job) for serials in range(8)}) == 1


def test_damaged_weights_are_made_again(folder, run_cache):
    blob = max((run_cache / "blobs").iterdir(), key=os.path.getsize)
    with blob.open("r+b") as file:
        file.seek(100_000)
        file.write(b"damage")
    assert imported(folder) == ["large"] and is_found(folder)
    assert_right(folder, 0)


def test_the_users_python_cannot_change_how_a_model_is_lowered(folder):
    (folder / "meddler.py").write_text(
        f"import tvmpack.compiler.frontends.onnx.importer as i\ni.import_onnx = None\n{FUNCTION}"
    )
    write_large(folder, 2)
    setting = "functions={f: {python: 'meddler.py:f'}, large: {model: large.onnx}}"
    assert imported(folder, setting) == ["large", "f"]


def test_an_item_can_call_nothing(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    assert entry_cache._unpickled(pickle.dumps(Call())) is None
    assert entry_cache._unpickled(b"\x80\x04ctvmpack.compiler.lower\nreplace\n.") is None
    assert not (tmp_path / "made").exists()
