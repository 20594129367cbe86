"""The GPU's kernels, compiled for the host, give ONNX Runtime's results within their tensors."""

from functools import partial

import ml_dtypes
import numpy as np
import support
from cuda_cases import CASES, compare, sizes, with_twins
from cuda_emulator import emulated
from kernel_cases import Case
from test_corner_cases import CASES as CORNERS
from test_corner_cases import check_corner
from test_random_graphs import check_batch

import tvmpack
from tvmpack.arrays import numpy_type

PRODUCTS = ["stem", "odd_dense", "few_rows", "rows_by_rows", "columns_by_columns"]
TRANSPOSITIONS = ("rows_by_rows", "rows_by_columns", "columns_by_columns")
# The least work that brings each tile, aligned and not, and a divided depth.
SMALL_PRODUCTS = sizes(
    "bmkn",
    *[(2, 5, 0, 8), (1, 3, 8, 4), (1, 130, 36, 68), (1, 20, 4100, 36), (1, 24, 2048, 40)],
    *[(110, 48, 72, 48), (110, 49, 9, 51), (220, 96, 8, 48), (220, 97, 3, 49)],
)
# Each takes the emulator seconds.
TOO_LARGE = ("large_dense", "medium_dense")
MOST_ROWS = 10_000


def affordable(name, case):
    if name in TRANSPOSITIONS:
        dtype, inputs = case.feeds[0]["a"].dtype, case.model.graph.input
        axes = {x.name: [size.dim_param for size in x.type.tensor_type.shape.dim] for x in inputs}
        feeds = [
            {x: support.normal(*map(own.get, axes[x]), seed=ord(x)).astype(dtype) for x in axes}
            for own in SMALL_PRODUCTS
        ]
        return Case(case.model, feeds)
    if name in ("row_sums", "open_softmax"):
        return Case(case.model, [feed for feed in case.feeds if len(feed["x"]) <= MOST_ROWS])
    return Case(case.model, list(case.feeds))


def run_guarded(gpu, library, shift, name, feed, shape):
    """Each tensor ends `shift` elements before a guard page."""
    dtype = numpy_type(library.signatures[name].outputs[0].dtype)
    inputs = {key: gpu.copy(x, shift=shift) for key, x in feed.items()}
    out = library[name](inputs, out=gpu.empty(shape, dtype, shift=shift))
    library.sync()
    result = out.read()
    for tensor in (*inputs.values(), out):
        tensor.free()
    return result


def check(gpu, folder, names, tolerance=2e-5, dtype=None, **settings):
    pairs = {n: (affordable(n, case), twin) for n, (case, twin) in with_twins(names, dtype).items()}
    models = {name: case.model for name, (case, _) in pairs.items()}
    library = tvmpack.load(gpu.build(folder, models, **settings))
    compare(pairs, partial(run_guarded, gpu, library, 0), tolerance)
    # Again with tensors that are not aligned, and with an arena that has been used.
    for case, _ in pairs.values():
        case.feeds[:] = [feed for feed in case.feeds if all(x.size < 20_000 for x in feed.values())]
    compare(pairs, partial(run_guarded, gpu, library, 1), tolerance)
    return library


@emulated
def test_float32(gpu, tmp_path):
    library = check(gpu, tmp_path, [n for n in CASES if n not in TOO_LARGE], cuda_graph=True)

    # Splitting into TF32 keeps infinities and extremes, and its errors do not grow with the depth.
    a, b = support.normal(1, 40, 2048), support.normal(1, 40, 2048, seed=1, scale=0.1)
    a[0, 1, 2], a[0, 2, 3], a[0, 3, 4] = np.inf, np.nan, np.finfo("float32").max
    b[0, 5, 6] = -np.inf
    with np.errstate(invalid="ignore"):
        expected = np.einsum("bmk,bnk->bmn", a.astype("float64"), b.astype("float64"))
    np.testing.assert_allclose(library["rows_by_rows"](a, b), expected, rtol=1e-5, atol=1e-4)
    a, b = (np.abs(support.normal(1, 32, 30_000, seed=seed)) for seed in (0, 1))
    expected = a.astype("float64") @ b.astype("float64").mT
    support.assert_close(library["rows_by_rows"](a, b).astype("float64"), expected, 2e-6)


@emulated
def test_without_tensor_cores_or_fusion(gpu, tmp_path):
    gpu.state.architectures[0] = 75
    names = ["stem", "few_rows", "rows_by_columns", "attention", "layer_norm"]
    check(gpu, tmp_path, names, options="-arch=sm_75", opt_level=0)


@emulated
def test_tf32(gpu, tmp_path):
    check(gpu, tmp_path, ["stem", "few_rows", "transposed_matmul"], 2e-3, precision="tf32")


@emulated
def test_float16(gpu, tmp_path):
    check(gpu, tmp_path, [*PRODUCTS, "softmax", "transpose"], 3e-3, "float16")


@emulated
def test_bfloat16(gpu, tmp_path):
    check(gpu, tmp_path, ["stem", "few_rows", "attention"], 2e-2, ml_dtypes.bfloat16)


@emulated
def test_products_by_cublas(gpu, tmp_path):
    names = [*TRANSPOSITIONS, "odd_dense", "attention_symbolic", "projections"]
    library = check(gpu, tmp_path, names, options="-arch=sm_80 -libs=cublas", cuda_graph=True)
    assert all(entry["vendor_calls"] for entry in library.bundle.manifest["entries"].values())


@emulated
def test_corner_cases(gpu, tmp_path):
    library = tvmpack.load(gpu.build(tmp_path, {name: own for name, (own, _) in CORNERS.items()}))
    for name in CORNERS:
        check_corner(library, name)


@emulated
def test_random_graphs(gpu, tmp_path):
    check_batch(0, partial(gpu.build, tmp_path), levels=[3])
