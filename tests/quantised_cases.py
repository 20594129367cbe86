"""Quantised layers with scales that are powers of two, so that floats compute them exactly."""

import numpy as np
from kernel_cases import Case, axes
from support import model

PADDED = "pads=[1,1,1,1]"


class Net:
    """Writes a model in QDQ form, whose input x is of bytes."""

    def __init__(self, shape, dtype="uint8", zero=0, sizes=({},)):
        self.shape, self.dtype, self.sizes = shape, dtype, sizes
        self.lines, self.constants, self.random = [], {}, np.random.default_rng(0)
        self.input = self.node("DequantizeLinear", "x", *self.coding(-4, zero))

    def constant(self, array):
        self.constants[name := f"c{len(self.constants)}"] = array
        return name

    def node(self, op, *inputs):
        self.lines.append(f"t{len(self.lines)} = {op}({', '.join(inputs)})")
        return f"t{len(self.lines) - 1}"

    def coding(self, power, zero):
        return self.constant(np.float32(2.0**power)), self.constant(np.array(zero, self.dtype))

    def requantised(self, tensor, power, zero):
        coding = self.coding(power, zero)
        return self.node("DequantizeLinear", self.node("QuantizeLinear", tensor, *coding), *coding)

    def integers(self, shape, spread, dtype="int8", zero=0):
        """With neighbours at both ends of the type, whose products overflow 16 bits in pairs."""
        limits = np.iinfo(dtype)
        values = np.rint(self.random.normal(zero, spread, shape)).clip(limits.min, limits.max)
        for place in (values[0], values[..., 0]):
            place.flat[:8] = np.repeat([limits.min, limits.max], 4)[: place.size]
        return values.astype(dtype)

    def weights(self, shape, spread, axis=0, dtype="int8", zero=0):
        """`axis` has the scales and zero points; None gives one of each."""
        count = () if axis is None else shape[axis]
        scales = np.float32(2.0 ** self.random.integers(-8, -6, count))
        arrays = self.integers(shape, spread, dtype, zero), scales, np.full(count, zero, dtype)
        return self.node(f"DequantizeLinear<axis={axis or 0}>", *map(self.constant, arrays))

    def bias(self, count):
        steps = self.random.integers(-3000, 3000, count, "int32")
        return self.node("DequantizeLinear", *map(self.constant, (steps, np.float32(2**-11))))

    def conv(self, tensor, filters, attributes="", spread=30, **coding):
        weights = self.weights(filters, spread, **coding)
        op = f"Conv<{attributes}>" if attributes else "Conv"
        return self.node(op, tensor, weights, self.bias(filters[0]))

    def case(self, result, dtype="float"):
        body = "\n".join([*self.lines, f"y = Identity({result})"])
        text = f"g ({self.dtype}[{axes(self.shape)}] x) => ({dtype} y) {{ {body} }}"
        proto, limits = model(text, 19, **self.constants), np.iinfo(self.dtype)
        proto.graph.output[0].type.tensor_type.ClearField("shape")
        shapes = [[values.get(size, size) for size in self.shape] for values in self.sizes]
        inputs = [self.random.integers(limits.min, limits.max + 1, s, self.dtype) for s in shapes]
        inputs += [np.full(shapes[0], end, self.dtype) for end in (limits.min, limits.max)]
        return Case(proto, [{"x": x} for x in inputs])


def residual_network():
    net = Net([1, 3, 15, 13], "int8", zero=3)
    stem = net.requantised(net.conv(net.input, [16, 3, 3, 3], PADDED), -3, -128)
    pool = f"MaxPool<kernel_shape=[3,3], strides=[2,2], {PADDED}>"
    pooled = net.requantised(net.node(pool, stem), -3, -128)
    depthwise = net.conv(pooled, [16, 1, 3, 3], f"{PADDED}, group=16")
    inner = net.requantised(net.node("Relu", depthwise), -2, -7)
    branch = net.requantised(net.conv(inner, [16, 16, 1, 1], spread=8), -1, 11)
    return net.case(net.requantised(net.node("Add", branch, pooled), -1, -20))


def convolution(shape, filters, attributes, sizes=({},), dtype="uint8", **weights):
    net = Net(shape, dtype, 101, sizes)
    return net.case(net.conv(net.input, filters, attributes, **weights))


def dense(shape, weight_shape, spread, sizes=({},), op="MatMul", axis=-1, **coding):
    net = Net(shape, zero=128, sizes=sizes)
    return net.case(net.node(op, net.input, net.weights(weight_shape, spread, axis, **coding)))


def linear_conv():
    net = Net([1, 12, 6, 5])
    weights = net.integers([20, 6, 3, 3], 30), np.float32(2.0 ** (np.arange(20) % 3 - 8))
    weights = map(net.constant, (*weights, np.zeros(20, "int8")))
    bias = net.constant(net.random.integers(-3000, 3000, 20, "int32"))
    inputs = "x", *net.coding(-4, 77), *weights, *net.coding(-2, 130), bias
    return net.case(net.node(f"QLinearConv<{PADDED}, group=2>", *inputs), "uint8")


def dynamic_conv():
    """Its zero point, and so its padding, is known only in the call."""
    net = Net([1, 8, 5, 6], zero=40)
    net.lines.append(f"q, scale, zero = DynamicQuantizeLinear({net.input})")
    weights = net.constant(net.integers([9, 8, 3, 3], 30))
    return net.case(net.node(f"ConvInteger<{PADDED}>", "q", weights, "zero"), "int32")


def zero_for_each_row():
    net = Net([5, 13])
    weights, zeros = net.integers([13, 20], 30), net.random.integers(0, 256, (5, 1), "uint8")
    return net.case(net.node("MatMulInteger", "x", *map(net.constant, (weights, zeros))), "int32")


def pooling():
    """Bytes in memory throughout, with tensors of two scales joined."""
    net = Net([1, 8, 6, 6], zero=90)
    mean = net.node(f"AveragePool<kernel_shape=[2,2], count_include_pad=1, {PADDED}>", net.input)
    most = net.node(f"MaxPool<kernel_shape=[2,2], {PADDED}>", net.node("Relu", net.input))
    parts = net.requantised(mean, -3, 1), net.requantised(most, -4, 90)
    return net.case(net.requantised(net.node("Concat<axis=1>", *parts), -2, 33))


def off_the_grid():
    """Products that must stay in floats: scales along the depth, and weights on the left."""
    net = Net([12, 12], zero=5)
    first = net.node(
        "MatMul", net.input, net.constant(np.float32(net.random.normal(size=(12, 12))))
    )
    second = net.node("MatMul", net.weights([12, 12], 30), net.input)
    return net.case(net.node("Add", first, second))


ROWS = [{"m": m} for m in (13, 1, 4)]
IMAGES = [{"h": 7, "w": 9}, {"h": 3, "w": 4}]
CASES = {
    "residual_network": residual_network(),
    "open_conv": convolution([1, 8, "h", "w"], [21, 8, 3, 3], f"{PADDED}, strides=[2,1]", IMAGES),
    "winograd4": convolution([2, 42, 15, 16], [44, 42, 3, 3], PADDED, dtype="int8"),
    "winograd2": convolution([1, 64, 6, 6], [64, 64, 3, 3], PADDED, spread=50),
    "small_weights": dense(["m", 96], [96, 40], 6, ROWS),
    "deep": dense([3, 4403], [4403, 9], 12, axis=None),
    "batched": dense([2, 5, 24], [2, 24, 17], 30, axis=None),
    "transposed": dense([10, 7], [19, 10], 30, op="Gemm<transA=1, transB=1>", axis=0),
    "asymmetric": dense([5, 32], [32, 16], 90, dtype="uint8", zero=20),
    "wide_depthwise": convolution([1, 5, 10, 10], [5, 1, 9, 9], "group=5", spread=200),
    "one_word": convolution([1, 3, 4, 5], [8, 3, 1, 1], ""),
    "linear_conv": linear_conv(),
    "dynamic_conv": dynamic_conv(),
    "zero_for_each_row": zero_for_each_row(),
    "pooling": pooling(),
    "off_the_grid": off_the_grid(),
}
