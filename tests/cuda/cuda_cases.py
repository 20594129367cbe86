"""Layers that reach the paths which only the GPU's schedules have."""

import numpy as np
import onnx
from kernel_cases import CASES as COMMON
from kernel_cases import SAME, Case, attention, case, convolution, dense
from support import assert_close, model, normal, reference

import tvmpack


def sizes(names, *rows):
    return [dict(zip(names, row, strict=True)) for row in rows]


def typed(kind, dtype):
    text = f"g ({kind}[2,37,m] a, {kind}[2,m,48] b) => ({kind}[2,37,48] y) {{ y = MatMul(a, b) }}"
    feeds = [
        {"a": normal(2, 37, m, scale=9).astype(dtype), "b": normal(2, m, 48, scale=9).astype(dtype)}
        for m in (7, 64, 700)
    ]
    return Case(model(text), feeds)


def embeddings():
    tables = {f"t{i}": normal(11, 12, seed=i) for i in range(3)}
    bags = "\n".join(
        f"i{i} = Gather(ids, n{i})  e{i} = Gather(t{i}, i{i})"
        f"  s{i} = ReduceSum<keepdims=1>(e{i}, one)"
        for i in range(3)
    )
    body = f"{bags}  y = Concat<axis=1>(s0, s1, s2)"
    numbers = {f"n{i}": np.int64(i) for i in range(3)}
    text = f"g (int64[3,n,4] ids) => (float[n,3,12] y) {{ {body} }}"
    feeds = [{"ids": np.random.default_rng(n).integers(-11, 11, (3, n, 4))} for n in (1, 9)]
    return Case(model(text, one=[1], **tables, **numbers), feeds)


def projections():
    """Three products of one tensor, each with an epilogue of its own."""
    body = """
        p = MatMul(x, u)  q = MatMul(x, v)  r = MatMul(x, w)
        biased = Add(p, b)  clipped = Relu(q)
        t = Transpose(r)  near = Sub(biased, clipped)
        left = MatMul(near, t)  y = MatMul(left, near)
    """
    weights = {name: normal(24, 20, seed=seed) for seed, name in enumerate("uvw")}
    return case(body, {"x": ["m", 24]}, sizes("m", (1,), (37,)), b=normal(20), **weights)


PRODUCTS = sizes(
    "bmkn",
    *[(2, 5, 0, 8), (1, 130, 36, 68), (70, 128, 40, 128), (67, 129, 9, 127), (9, 250, 12, 256)],
    *[(1, 20, 4100, 36), (1, 3, 8, 4), (9, 200, 136, 200), (2, 1000, 72, 1000)],
)
MATRICES = sizes("mn", (1, 1), (3, 40), (5, 1028), (2, 40_001), (3000, 7), (70_000, 4), (0, 4))

CASES = {
    **COMMON,
    "rows_by_rows": case(
        "t = Transpose<perm=[0,2,1]>(b)  y = MatMul(a, t)",
        {"a": list("bmk"), "b": list("bnk")},
        PRODUCTS,
    ),
    "columns_by_columns": case(
        "t = Transpose<perm=[0,2,1]>(a)  y = MatMul(t, b)",
        {"a": list("bkm"), "b": list("bkn")},
        PRODUCTS,
    ),
    "rows_by_columns": case("y = MatMul(a, b)", {"a": list("bmk"), "b": list("bkn")}, PRODUCTS),
    "large_dense": dense(2100, 72, 1100),
    "medium_dense": dense(520, 200, 520),
    "few_rows": dense(5, 2048, 96),
    "deep_convolution": convolution([1, 256, 7, 7], [64, 256, 3, 3], SAME),
    "joined_weights": case(
        "w = Concat<axis=1>(u, v)  y = MatMul(x, w)", {"x": [40, 24], "u": [24, 9], "v": [24, 30]}
    ),
    "double_matmul": typed("double", "float64"),
    "integer_matmul": typed("int32", "int32"),
    "row_sums": case("y = ReduceSumSquare<axes=[1]>(x)", {"x": list("mn")}, MATRICES),
    "column_maxima": case("y = ReduceMax<axes=[0]>(x)", {"x": list("mn")}, MATRICES[:-1]),
    "total": case("y = ReduceL1(x)", {"x": [300, 1001]}),
    "open_softmax": case("y = LogSoftmax(x)", {"x": list("mn")}, MATRICES[:-1]),
    "middle_softmax": case("y = Softmax<axis=1>(x)", {"x": [3, 50, 20]}),
    "broadcast": case("s = Mul(x, b)  y = Tanh(s)", {"x": list("mn"), "b": ["n"]}, MATRICES),
    "open_transpose": case("y = Transpose(x)", {"x": list("mn")}, sizes("mn", (64, 36), (7, 5))),
    "embeddings": embeddings(),
    "projections": projections(),
    "long_attention": attention(1, 150, 1, 40),
}


def narrowed(original, dtype):
    """The case with 16-bit tensors, and a float32 twin that has the same values."""
    kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    protos = [onnx.ModelProto.FromString(original.model.SerializeToString()) for _ in range(2)]
    for value in (*protos[0].graph.input, *protos[0].graph.output):
        value.type.tensor_type.elem_type = kind
    for proto, final in zip(protos, (dtype, "float32"), strict=True):
        for tensor in proto.graph.initializer:
            array = onnx.numpy_helper.to_array(tensor)
            if array.dtype == "float32":
                rounded = array.astype(dtype).astype(final)
                tensor.CopyFrom(onnx.numpy_helper.from_array(rounded, tensor.name))
    protos[0].opset_import[0].version = 22
    feeds = [{name: x.astype(dtype) for name, x in feed.items()} for feed in original.feeds]
    return Case(protos[0], feeds), protos[1]


def with_twins(names, dtype=None):
    """Each case, and the model that gives its reference."""
    if dtype:
        return {name: narrowed(CASES[name], dtype) for name in names}
    return {name: (CASES[name], CASES[name].model) for name in names}


def compare(pairs, run, tolerance):
    """`run` takes a name, a feed, and the shape of the result."""
    wrong = []
    for name, (own, twin) in pairs.items():
        for feed in own.feeds:
            wide = {key: x.astype("float32") for key, x in feed.items()}
            try:
                (expected,) = reference(twin, feed if twin is own.model else wide)
                actual = run(name, feed, expected.shape)
                assert_close(actual.astype(expected.dtype), expected, tolerance)
            except (AssertionError, tvmpack.TvmpackError) as error:
                wrong.append(f"{name} {[x.shape for x in feed.values()]}: {str(error)[:300]}")
    assert not wrong, "\n".join(wrong)
