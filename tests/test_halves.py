"""float16 and bfloat16 layers and models, against float32 and float64 on the same values."""

import json

import numpy as np
import onnx
import pytest
import support
import torch
from half_cases import ALL, HALVES, NETWORKS, ROUNDING, through
from support import normal

import tvmpack
from tvmpack.compiler import passes
from tvmpack.compiler.frontends import import_entry
from tvmpack.compiler.ir import expr as ir
from tvmpack.dtypes import is_half
from tvmpack.job import EntrySpec, OnnxSource
from tvmpack.plan_file import read_plan

SOURCE = support.ROOT / "tests" / "data" / "half_functions.py"
both_types = pytest.mark.parametrize("dtype", HALVES)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    functions = {}
    for dtype in HALVES:
        functions |= {f"{name}_{dtype}": through(case, dtype).model for name, case in ALL.items()}
        for name in ("rounding_error", "network", "scheduled"):
            functions[f"{name}_{dtype}"] = {"python": f"{SOURCE}:{name}", "args": {"dtype": dtype}}
        for widen in (False, True):
            arguments = {"dtype": dtype, "widen": widen}
            functions[f"product{widen:d}_{dtype}"] = {
                "python": f"{SOURCE}:product",
                "args": arguments,
            }
    return support.build(tmp_path_factory.mktemp("halves"), functions)["native"]


@pytest.fixture(scope="module")
def library(bundle):
    return tvmpack.load(bundle, 2)


def assert_within(roundings, actual, exact, dtype):
    assert actual.dtype == dtype
    tolerance = roundings * ROUNDING[dtype] + 2e-5
    support.assert_close(actual.astype("float64"), exact.astype("float64"), tolerance)


@both_types
@pytest.mark.parametrize("name", ALL)
def test_onnx(library, name, dtype):
    wide = through(ALL[name], dtype, "float32")
    for feed, wide_feed in zip(through(ALL[name], dtype).feeds, wide.feeds, strict=True):
        (exact,) = support.reference(wide.model, wide_feed)
        roundings = 3 if name in NETWORKS else 0 if name == "moves" else 1
        assert_within(roundings, library[f"{name}_{dtype}"](feed), exact, dtype)


@both_types
@pytest.mark.parametrize("spelling", ["product0", "product1"])
def test_a_te_product_sums_in_float32(library, spelling, dtype):
    for depth in (1, 45, 5000):
        a, b = (np.abs(normal(3, rows, depth)).astype(dtype) for rows in (19, 37))
        exact = a.astype("float64") @ b.astype("float64").mT
        assert_within(1, library[f"{spelling}_{dtype}"](a, b), exact, dtype)


@both_types
def test_an_explicit_cast_rounds(library, dtype):
    x = normal(50)
    expected = x.astype(dtype).astype("float32") - x
    np.testing.assert_array_equal(library[f"rounding_error_{dtype}"](x), expected)


@both_types
def test_relax(library, dtype):
    x = normal(6, 20).astype(dtype)
    weights = (np.sin(np.arange(20 * 12)).reshape(20, 12) / 3).astype(dtype)
    product = torch.tensor(x.astype("float64") @ weights.astype("float64"))
    exact = torch.nn.functional.gelu(product).softmax(1).numpy()
    assert_within(3, library[f"network_{dtype}"](x), exact, dtype)


@both_types
def test_scheduled_tir(library, dtype):
    x = normal(5, 64).astype(dtype)
    assert_within(1, library[f"scheduled_{dtype}"](x), x.astype("float64") ** 2, dtype)


@both_types
def test_strided_arrays_and_given_outputs(library, dtype):
    x = normal(21, 19).astype(dtype).T
    expected = library[f"moves_{dtype}"](x.copy())
    out = np.zeros_like(expected)
    assert library[f"moves_{dtype}"](x, out=out) is out
    assert out.tobytes() == expected.tobytes()
    for other in {"uint16", *HALVES} - {dtype}:
        with pytest.raises(tvmpack.ArgumentError, match=other):
            library[f"moves_{dtype}"](x.view(other))


@both_types
def test_rows_and_attention_are_one_kernel_on_a_cpu(bundle, dtype):
    entries = bundle.manifest["entries"]
    for name in ("softmax", "layer_norm"):
        assert len(entries[f"{name}_{dtype}"]["calls"]) == 1
    graph = json.loads((bundle.path / f"transformer_{dtype}.graph.json").read_text())
    kernels = [[name.split("_")[0] for name in n] for n in graph["metadata"]["source_nodes"]]
    assert any(kernel.count("MatMul") == 2 and "Softmax" in kernel for kernel in kernels)
    assert dtype in graph["attrs"]["dltype"][1]


def fused(proto, folder):
    """The graph after the passes that suit every device."""
    onnx.save(proto, folder / "model.onnx")
    graph = import_entry(EntrySpec("f", "f", OnnxSource(folder / "model.onnx")))
    graph.remove_dead_steps()
    passes.choose_layouts(graph)
    passes.inline_moves(graph, True)
    passes.fuse_producers(graph, True)
    passes.flatten_and_drop_copies(graph)
    passes.fold_scales_into_weights(graph)
    return graph


@both_types
@pytest.mark.parametrize("name", ALL)
def test_they_fuse_as_float32_does_and_are_only_stored(tmp_path, name, dtype):
    wide, narrow = (fused(through(ALL[name], t).model, tmp_path) for t in ("float32", dtype))
    for ours, theirs in zip(narrow.stages, wide.stages, strict=True):
        assert [o.name for o in ours.origins] == [o.name for o in theirs.origins]
        assert (ours.out.dtype, ours.out.order) == (dtype, theirs.out.order)
        assert len(ours.reads) == len(theirs.reads)
        ops = {part.op for part in ir.walk(ours.expr) if is_half(part.dtype)}
        assert ops <= {"load", "const", "cast", "guard", "select"}
        assert name != "moves" or not any(map(ir.is_half_cast, ir.walk(ours.expr)))
        if theirs.nest.contraction:
            product = ours.nest.contraction
            types = [part.dtype for part in (product.left, product.right, product.reduction)]
            assert types == [dtype, dtype, "float32"]


@both_types
def test_weights_stay_narrow(bundle, dtype):
    weights = [t for t in read_plan(bundle).entries[f"gelu_{dtype}"].tensors if t.home == "weight"]
    (cpu,) = bundle.manifest["needs"]["cpus"]
    # A CPU that multiplies bfloat16 may take them two to a word.
    has_pairs = dtype == "bfloat16" and {"avx512bf16", "bf16"}.intersection(cpu["features"])
    assert [tensor.dtype for tensor in weights] in ([dtype], ["int32" if has_pairs else dtype])
    assert int(weights[0].bytes) == 2 * 20 * 48  # in three panels of 16 columns
