"""The models that guard_pages.py runs: the tests' cases, and layers of random odd shapes."""

from typing import NamedTuple

import flow_cases
import half_cases
import kernel_cases
import numpy as np
import quantised_cases
import support
import test_corner_cases
from random_graphs import RandomGraph

# On both sides of the widths of vectors and tiles.
ODD = [1, 2, 3, 5, 7, 9, 13, 15, 17, 23, 31, 33, 47, 49, 65]


class Case(NamedTuple):
    settings: dict  # a function's, in a recipe
    feeds: list
    tolerance: float | None = 1e-4  # None where ONNX Runtime is no judge
    by_numpy: bool = False  # ONNX's own reference takes its place


def resized(case, chance, count):
    """Feeds with other values of its open dimensions, 0 among them."""
    shapes = {x.name: x.type.tensor_type.shape.dim for x in case.settings["model"].graph.input}
    names = sorted({axis.dim_param for axes in shapes.values() for axis in axes} - {""})
    for _ in range(count if names and case.feeds else 0):
        sizes, feed = {name: chance.choice([0, *ODD]) for name in names}, {}
        for name, x in chance.choice(case.feeds).items():
            axes = zip(shapes[name], np.shape(x), strict=False)
            feed[name] = np.resize(x, [sizes.get(axis.dim_param, size) for axis, size in axes])
        if all(x.size < 1 << 19 for x in feed.values()):
            yield feed


def of(cases, tolerance=1e-4, **settings):
    return {
        name: Case({"model": case.model, **settings}, case.feeds, tolerance)
        for name, case in cases.items()
    }


def _convolution(chance, height, width):
    """Its input's shape, its filters' shape and its attributes."""
    kernel, stride = chance.choice([1, 3, 3, 3, 5]), chance.choice([1, 1, 1, 2])
    channels, filters = chance.choice([*ODD, 32, 64]), chance.choice([*ODD, 32, 64])
    groups = chance.choice([1, 1, 1, channels])
    pads = [kernel // 2] * 4
    attributes = f"pads={pads}, strides={[stride] * 2}, group={groups}"
    weights = [groups if groups > 1 else filters, channels // groups, kernel, kernel]
    return [chance.choice([1, 1, 2]), channels, height, width], weights, attributes


def _sizes(chance, *names):
    """Each is left open a third of the time. Also gives values for those that are."""
    values = {name: chance.choice(ODD[:12]) for name in names}
    return [name if chance.random() < 1 / 3 else size for name, size in values.items()], [values]


def _separable(chance, height, width, sizes):
    channels, filters = chance.choice([8, 16, 24, 33, 48]), chance.choice(ODD)
    window = f"group={channels}, pads=[1,1,1,1], strides={[chance.choice([1, 2])] * 2}"
    body = f"a = Conv(x, up)  b = Relu(a)  c = Conv<{window}>(b, each)  d = Relu(c)"
    return kernel_cases.case(
        f"{body}  e = Conv(d, down)  f = Conv(d, down)  g = Relu(f)  y = Concat<axis=1>(e, g)",
        {"x": [1, 5, height, width]},
        sizes,
        up=support.normal(channels, 5, 1, 1),
        each=support.normal(channels, 1, 3, 3),
        down=support.normal(filters, channels, 1, 1),
    )


def random_layers(chance, count=6):
    cases = {}
    for i in range(count):
        (height, width, rows), sizes = _sizes(chance, "h", "w", "m")
        shape, weights, attributes = _convolution(chance, height, width)
        cases[f"conv{i}"] = kernel_cases.convolution(shape, weights, f"<{attributes}>", sizes)
        depth, columns = (chance.choice([*ODD, 257, 1100]) for _ in range(2))
        cases[f"dense{i}"] = kernel_cases.dense(rows, depth, columns, sizes)
        heads, size = chance.choice([1, 3]), chance.choice([*ODD[2:], 16, 64])
        cases[f"attention{i}"] = kernel_cases.attention(1, rows, heads, size, sizes)
        cases[f"separable{i}"] = _separable(chance, height, width, sizes)
    return cases


def quantised(chance):
    cases = dict(quantised_cases.CASES)
    for i in range(6):
        (height, width, rows), sizes = _sizes(chance, "h", "w", "m")
        shape, weights, attributes = _convolution(chance, height, width)
        cases[f"conv{i}"] = quantised_cases.convolution(shape, weights, attributes, sizes)
        depth, columns = chance.choice(ODD), chance.choice(ODD)
        cases[f"dense{i}"] = quantised_cases.dense([rows, depth], [depth, columns], 30, sizes)
    # Without VNNI, ONNX Runtime's products of bytes saturate.
    return {name: case._replace(by_numpy=True) for name, case in of(cases).items()}


def halves(chance):
    cases = {**half_cases.ALL, **random_layers(chance, 2)}
    converted = {
        f"{name}_{kind}": half_cases.through(case, dtype)
        for name, case in cases.items()
        for kind, dtype in half_cases.HALVES.items()
        if kind == "float16" or name in half_cases.ALL
    }
    return of(converted, None)


def graphs(chance, count=30):
    made = {f"graph{i}": RandomGraph(chance.randrange(10**6)) for i in range(count)}
    return {name: Case({"model": g.model()}, [g.inputs(6)]) for name, g in made.items()}


def control_flow(chance):
    settings = flow_cases.functions()
    return {name: Case(settings[name], case.feeds, None) for name, case in flow_cases.CASES.items()}


def corners(chance):
    cases = {name: Case(*case, None) for name, case in test_corner_cases.CASES.items()}
    for op, axes, at in (("Gather", "n", [0, -1]), ("GatherElements", "n, 3", [[0, -1, 0]])):
        text = f"g (float[m, 3] x, int64[{axes}] at) => (float[n, 3] y) {{ y = {op}(x, at) }}"
        feed = {"x": support.normal(2, 3), "at": np.array(at)}
        cases[op] = Case({"model": support.model(text)}, [feed])
    return cases


GROUPS = {
    "kernels": lambda chance: of(kernel_cases.CASES),
    "layers": lambda chance: of(random_layers(chance)),
    "quantised": quantised,
    "bf16": lambda chance: of(random_layers(chance, 4), 0.05, precision="bf16"),
    "halves": halves,
    "graphs": graphs,
    "control_flow": control_flow,
    "corners": corners,
}
