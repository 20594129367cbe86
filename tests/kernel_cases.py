"""Layers whose shapes reach each path of the schedules: tails, blocks, groups, open sizes."""

from dataclasses import dataclass

import numpy as np
import onnx
from support import model, normal


@dataclass
class Case:
    model: onnx.ModelProto
    feeds: list[dict]


def axes(shape):
    return ",".join(map(str, shape))


def case(body, inputs, sizes=({},), opset=17, **weights):
    """`body` computes y. Each of `sizes` gives values to the names in the inputs' shapes."""
    declared = ", ".join(f"float[{axes(shape)}] {name}" for name, shape in inputs.items())
    proto = model(f"g ({declared}) => (float y) {{ {body} }}", opset, **weights)
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    feeds = [
        {
            name: normal(*(values.get(size, size) for size in shape), seed=seed + 1)
            for seed, (name, shape) in enumerate(inputs.items())
        }
        for values in sizes
    ]
    return Case(proto, feeds)


def convolution(shape, filters, attributes="", sizes=({},), op="Conv", channels=None):
    weights = normal(*filters, scale=np.prod(filters[1:]) ** -0.5)
    body = f"c = {op}{attributes}(x, w, b)\n y = Relu(c)"
    return case(body, {"x": shape}, sizes, w=weights, b=normal(channels or filters[0]))


def separable(shape, filters, sizes=({},)):
    body = f"""
        d = Conv<group={shape[1]}, pads=[1,1,1,1]>(x, depthwise, b)  r = Relu(d)
        p = Conv(r, pointwise)  y = MaxPool<kernel_shape=[1,1], strides=[1,2]>(p)
    """
    weights = {"depthwise": normal(shape[1], 1, 3, 3), "pointwise": normal(filters, shape[1], 1, 1)}
    return case(body, {"x": shape}, sizes, b=normal(shape[1]), **weights)


def inception(shape, sizes=({},)):
    """Four parts, of which `s` has other readers too."""
    body = """
        s = Conv(x, w)  p = Conv(s, pointwise)  a = Relu(p)  b = Conv<pads=[1,1,1,1]>(s, wide)
        c = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(s)
        j = Concat<axis=1>(c, a, s, b)  y = Conv(j, last)
    """
    shapes = {"w": (32, 9, 1, 1), "pointwise": (19, 32, 1, 1), "wide": (40, 32, 3, 3)}
    weights = {
        name: normal(*s, scale=0.2) for name, s in {**shapes, "last": (8, 123, 1, 1)}.items()
    }
    return case(body, {"x": shape}, sizes, **weights)


def residuals(shape, sizes=({},)):
    """Two blocks whose last convolutions, 3 × 3 and 1 × 1, may overwrite the block's input."""
    body = """
        s = Conv(x, w)  a = Conv(s, first)  b = Conv<pads=[1,1,1,1]>(a, wide)  c = Add(b, s)
        d = Relu(c)  e = Conv(d, second)  f = Conv(e, third)  g = Add(f, d)  y = Conv(g, last)
    """
    shapes = {"w": (43, shape[1], 1, 1), "first": (32, 43, 1, 1), "wide": (43, 32, 3, 3)}
    shapes |= {"second": (9, 43, 1, 1), "third": (43, 9, 1, 1), "last": (8, 43, 1, 1)}
    weights = {name: normal(*s, scale=0.1) for name, s in shapes.items()}
    return case(body, {"x": shape}, sizes, **weights)


def dense(rows, depth, columns, sizes=({},)):
    body = "p = MatMul(x, w)\n y = Add(p, b)"
    return case(body, {"x": [rows, depth]}, sizes, w=normal(depth, columns), b=normal(columns))


def quantised(op, shape, weight_shape, sizes=({},)):
    """The extremes of both types, whose products would saturate 16 bits in pairs."""
    body = f"q = QuantizeLinear(x, step, zero)  p = {op}(q, w, zero, w_zero)  y = Cast<to=1>(p)"
    w = np.clip(normal(*weight_shape, scale=200) + 128, 0, 255).astype("uint8")
    scalars = {"step": np.float32(2**-7), "zero": np.uint8(101), "w_zero": np.uint8(9)}
    return case(body, {"x": shape}, sizes, w=w, **scalars)


def attention(batch, length, heads, size, sizes=({},)):
    body = """
        q4 = Reshape(q, split)  k4 = Reshape(k, split)  v4 = Reshape(v, split)
        qt = Transpose<perm=[0,2,1,3]>(q4)
        kt = Transpose<perm=[0,2,3,1]>(k4)
        vt = Transpose<perm=[0,2,1,3]>(v4)
        s = MatMul(qt, kt)  scaled = Div(s, root)  masked = Add(scaled, mask)
        p = Softmax<axis=-1>(masked)
        o = MatMul(p, vt)
        ot = Transpose<perm=[0,2,1,3]>(o)
        y = Reshape(ot, join)
    """
    inputs = {name: [batch, length, heads * size] for name in "qkv"}
    weights = {"split": [0, 0, heads, size], "join": [0, 0, -1], "root": np.float32(size**0.5)}
    return case(body, {**inputs, "mask": [batch, 1, 1, length]}, sizes, **weights)


SAME = "<pads=[1,1,1,1]>"
IMAGES = [{"n": 1, "h": 1, "w": 2}, {"n": 2, "h": 9, "w": 14}, {"n": 1, "h": 23, "w": 21}]
ROWS = [{"m": m} for m in (1, 2, 3, 4, 5, 6, 7, 13, 50)]
PRODUCTS = [
    dict(zip("bmkn", sizes, strict=True))
    for sizes in [(1, 1, 1, 1), (3, 7, 5, 19), (2, 33, 64, 48), (1, 9, 2500, 70), (1, 400, 3, 1100)]
]
GELU = "d = Div(h, root)  e = Erf(d)  f = Add(e, one)  g = Mul(h, f)  y = Mul(g, half)"
GELU_WEIGHTS = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
SPELT_OUT_LAYER_NORM = """
    m = ReduceMean<axes=[-1]>(x)  c = Sub(x, m)  s = Pow(c, two)  v = ReduceMean<axes=[-1]>(s)
    e = Add(v, tiny)  r = Sqrt(e)  d = Div(c, r)  g = Mul(d, scale)  y = Add(g, bias)
"""

CASES = {
    "stem": convolution([1, 3, 37, 35], [24, 3, 7, 7], "<strides=[2,2], pads=[3,3,3,3]>"),
    "pointwise": convolution([2, 19, 7, 7], [35, 19, 1, 1]),
    "winograd4": convolution([1, 40, 18, 15], [72, 40, 3, 3], SAME),
    "winograd2": convolution([2, 131, 7, 7], [100, 131, 3, 3], SAME),
    "winograd_symbolic": convolution(["n", 32, "h", "w"], [32, 32, 3, 3], SAME, IMAGES),
    "deep_strided": convolution([1, 300, 9, 9], [20, 300, 3, 3], "<strides=[2,2], pads=[1,1,1,1]>"),
    "dilated": convolution([1, 9, 12, 13], [17, 9, 3, 3], "<dilations=[2,3], pads=[2,0,1,3]>"),
    "grouped": convolution([1, 24, 9, 9], [36, 8, 3, 3], "<group=3, pads=[1,1,1,1]>"),
    "narrow_groups": convolution([1, 32, 9, 9], [32, 4, 3, 3], "<group=8, pads=[1,1,1,1]>"),
    "depthwise": convolution(
        ["n", 43, "h", "w"], [43, 1, 3, 3], "<group=43, pads=[1,1,1,1]>", IMAGES
    ),
    "depthwise5": convolution(
        [1, 16, 11, 11], [16, 1, 5, 5], "<group=16, strides=[2,2], pads=[2,2,2,2]>"
    ),
    "separable": separable([1, 64, 47, 45], 24),
    "separable_symbolic": separable(["n", 35, "h", "w"], 50, IMAGES),
    "inception": inception([2, 9, 7, 6]),
    "inception_symbolic": inception(["n", 9, "h", "w"], IMAGES),
    "residuals": residuals(["n", 5, "h", "w"], IMAGES),
    "joined_rows": case(
        "a = Relu(x)  b = MatMul(x, w)  c = Softmax(x)  y = Concat<axis=1>(a, x, b, c, a)",
        {"x": [3, "m", 20]},
        ROWS[::4],
        w=normal(20, 20),
    ),
    "joined_columns": case(
        "a = Relu(x)  b = MatMul(x, w)  c = Softmax(x)  y = Concat<axis=1>(b, a, x, c)",
        {"x": ["m", 48]},
        ROWS[::4],
        w=normal(48, 77),
    ),
    "conv1d": convolution([2, 10, 31], [18, 10, 5], '<auto_pad="SAME_UPPER", strides=[2]>'),
    "conv3d": convolution([1, 8, 5, 6, 7], [9, 8, 3, 3, 3], "<pads=[1,1,1,1,1,1]>"),
    "transposed": convolution(
        [1, 12, 5, 6],
        [12, 5, 4, 3],
        "<group=2, strides=[2,2], pads=[1,1,1,1]>",
        op="ConvTranspose",
        channels=10,
    ),
    "vector_matrix": dense(1, 300, 1000),
    "odd_dense": dense(17, 33, 29),
    "deep_dense": dense(11, 5001, 40),
    "symbolic_rows": dense("m", 24, 50, ROWS),
    "quantised_dense": quantised("MatMulInteger", ["m", 1100], [1100, 37], ROWS[::4]),
    "quantised_conv": quantised(f"ConvInteger{SAME[:-1]}, group=2>", [1, 20, 5, 6], [18, 10, 3, 3]),
    "batch_matmul": case(
        "y = MatMul(a, b)", {"a": ["b", "m", "k"], "b": ["b", "k", "n"]}, PRODUCTS
    ),
    "transposed_matmul": case(
        'y = Einsum<equation="bkm,bnk->bmn">(a, b)', {"a": [2, 21, 10], "b": [2, 37, 21]}
    ),
    "gelu": case(f"h = MatMul(x, w)  {GELU}", {"x": [9, 20]}, w=normal(20, 45), **GELU_WEIGHTS),
    "attention": attention(2, 29, 3, 20),
    "attention_symbolic": attention("n", "m", 2, 32, [{"n": 2, **rows} for rows in ROWS[::2]]),
    "layer_norm": case(
        SPELT_OUT_LAYER_NORM,
        {"x": ["m", 77]},
        ROWS[::4],
        two=np.float32(2),
        tiny=np.float32(1e-5),
        scale=normal(77),
        bias=normal(77, seed=1),
    ),
    "softmax": case("y = Softmax(x)", {"x": [3, "m"]}, [*ROWS[::2], {"m": 20001}]),
    "max_pool": case(
        "c = Conv(x, w)  y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(c)",
        {"x": [1, 3, 13, 12]},
        w=normal(21, 3, 1, 1),
    ),
    "global_pool": case("y = GlobalAveragePool(x)", {"x": [2, 5, 17, 19]}),
    "column_sums": case("y = ReduceMean<axes=[0]>(x)", {"x": [700, 37]}),
    "transpose": case("y = Transpose<perm=[0,2,1]>(x)", {"x": [2, 150, 70]}),
}
