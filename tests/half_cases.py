"""Float32 cases, turned into float16 and bfloat16 ones that have the same values."""

import ml_dtypes
import numpy as np
import onnx
from kernel_cases import CASES, GELU, GELU_WEIGHTS, Case, case
from onnx import numpy_helper
from support import normal

HALVES = {"float16": np.dtype("float16"), "bfloat16": np.dtype(ml_dtypes.bfloat16)}
# The most that one rounding changes a number by, relative to it.
ROUNDING = {"float16": 2.0**-11, "bfloat16": 2.0**-8}

CONVOLUTIONS = case(
    """
    a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, first)
    b = BatchNormalization(a, scale, bias, mean, variance)
    c = Relu(b)
    d = Conv<pads=[1,1,1,1]>(c, second, bias)  e = Add(d, c)  f = Relu(e)
    g = Conv<pads=[1,1,1,1], group=32>(f, depthwise)
    h = MaxPool<kernel_shape=[2,2], strides=[2,2]>(g)
    i = GlobalAveragePool(h)  j = Flatten(i)
    y = Gemm<transB=1>(j, last)
    """,
    {"x": [2, 3, 32, 32]},
    opset=22,
    first=normal(32, 3, 3, 3, scale=0.2),
    second=normal(32, 32, 3, 3, scale=0.06),
    depthwise=normal(32, 1, 3, 3, scale=0.3),
    last=normal(10, 32, scale=0.2),
    variance=np.abs(normal(32)) + 0.5,
    **{name: normal(32, seed=i) for i, name in enumerate(["scale", "bias", "mean"], 1)},
)
TRANSFORMER = case(
    f"""
    n = LayerNormalization(x, scale, bias)
    q = MatMul(n, wq)  k = MatMul(n, wk)  v = MatMul(n, wv)
    q4 = Reshape(q, split)  k4 = Reshape(k, split)  v4 = Reshape(v, split)
    qt = Transpose<perm=[0,2,1,3]>(q4)
    kt = Transpose<perm=[0,2,3,1]>(k4)
    vt = Transpose<perm=[0,2,1,3]>(v4)
    s = MatMul(qt, kt)  scaled = Div(s, four)  p = Softmax<axis=-1>(scaled)
    o = MatMul(p, vt)  ot = Transpose<perm=[0,2,1,3]>(o)  joined = Reshape(ot, join)
    r = Add(joined, x)  m = MatMul(r, wh)  h = Add(m, bias)
    {GELU}
    """,
    {"x": [2, 21, 32]},
    opset=22,
    split=[0, 0, 2, 16],
    join=[0, 0, -1],
    four=np.float32(4),
    scale=normal(32, scale=0.1) + 1,
    bias=normal(32, scale=0.1),
    **{f"w{name}": normal(32, 32, seed=i, scale=0.18) for i, name in enumerate("qkvh")},
    **GELU_WEIGHTS,
)
MOVES = case(
    "p = Pad(x, pads)  t = Transpose(p)  c = Concat<axis=0>(t, t)  y = Gather(c, picks)",
    {"x": [19, 21]},
    opset=22,
    pads=[1, 2, 0, 3],
    picks=[3, 0, 40, 27],
)
LONG_MEAN = case("s = Mul(x, x)  y = ReduceMean(s)", {"x": [70001]}, opset=22)
NETWORKS = {"convolutions": CONVOLUTIONS, "transformer": TRANSFORMER}
ALL = {
    **NETWORKS,
    "moves": MOVES,
    "long_mean": LONG_MEAN,
    **{name: CASES[name] for name in ("softmax", "layer_norm", "gelu")},
}


def through(original, *dtypes):
    """The case with its float32 numbers converted to each of the types in turn."""

    def convert(array):
        if array.dtype == "float32":
            for dtype in dtypes:
                array = array.astype(dtype)
        return array

    proto = onnx.ModelProto()
    proto.CopyFrom(original.model)
    for tensor in proto.graph.initializer:
        tensor.CopyFrom(
            numpy_helper.from_array(convert(numpy_helper.to_array(tensor)), tensor.name)
        )
    for value in [*proto.graph.input, *proto.graph.output]:
        value.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(
            np.dtype(dtypes[-1])
        )
    return Case(proto, [{k: convert(v) for k, v in feed.items()} for feed in original.feeds])
