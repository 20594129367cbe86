"""Models of a single node, with the inputs to try them on."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper


class Open(NamedTuple):
    """An input with named axes: "batch 4 n". `make` gives an array of a shape."""

    axes: str
    make: object = None


class OneNode(NamedTuple):
    operator: str
    model: onnx.ModelProto
    feeds: list
    dims: dict


def _normal(random, shape):
    return random.standard_normal(shape).astype("float32")


def integers(low, high, dtype="int64"):
    return lambda random, shape: random.integers(low, high, shape).astype(dtype)


def given(*values, dtype="int32"):
    """The first of `values` that has the shape which is asked for."""
    arrays = [np.array(value, dtype) for value in values]
    return lambda _, shape: next(x for x in arrays if list(x.shape) == shape)


def one_node(operator, inputs, outputs="y", sizes=({},), opset=22, dims=None, **attributes):
    """An input is None, a constant, or the axes of a float32 input as for `Open`."""
    inputs = [Open(x) if isinstance(x, str) else x for x in inputs]
    names = ["" if x is None else f"x{k}" for k, x in enumerate(inputs)]
    domain, _, op = operator.rpartition(".")
    results = outputs.split(",")
    node = helper.make_node(op, names, results, domain=domain, **attributes)
    graph = helper.make_graph([node], "g", [], [onnx.ValueInfoProto(name=y) for y in results if y])
    random, feeds = np.random.default_rng(0), [{} for _ in sizes]
    for name, x in zip(names, inputs, strict=True):
        if isinstance(x, Open):
            axes = [int(axis) if axis.isdigit() else axis for axis in x.axes.split()]
            for feed, values in zip(feeds, sizes, strict=True):
                feed[name] = (x.make or _normal)(random, [values.get(a, a) for a in axes])
            element = helper.np_dtype_to_tensor_dtype(feeds[0][name].dtype)
            graph.input.append(helper.make_tensor_value_info(name, element, axes))
        elif x is not None:
            graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(x), name))
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return OneNode(operator, model, feeds, dims or {})
