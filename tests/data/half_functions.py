"""TE, TIR and Relax on 16-bit floats."""

import ml_dtypes  # noqa: F401  (it teaches NumPy the name bfloat16)
import numpy as np
import tvm
from tvm import relax, te, topi
from tvm.relax import op

WEIGHTS = np.sin(np.arange(20 * 12)).reshape(20, 12) / 3


def product(dtype, widen):
    b, k = te.var("b", "int64"), te.var("k", "int64")
    left = te.placeholder((b, 19, k), dtype, name="A")
    right = te.placeholder((b, 37, k), dtype, name="B")
    r, summed = te.reduce_axis((0, k), "r"), "float32" if widen else dtype

    def element(n, i, j):
        return te.sum(left[n, i, r].astype(summed) * right[n, j, r].astype(summed), axis=r)

    sums = te.compute((b, 19, 37), element, name="sums")
    return [left, right, topi.cast(sums, dtype) if widen else sums]


def rounding_error(dtype):
    x = te.placeholder((50,), "float32", name="x")
    return [x, te.compute((50,), lambda i: x[i].astype(dtype).astype("float32") - x[i], name="y")]


def network(dtype):
    x = relax.Var("x", relax.TensorType((te.var("rows", "int64"), 20), dtype))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        weights = relax.const(tvm.runtime.tensor(WEIGHTS.astype(dtype)))
        builder.emit_func_output(op.nn.softmax(op.nn.gelu(op.matmul(x, weights))))
    return builder.get()


def scheduled(dtype):
    x = te.placeholder((5, 64), dtype, name="x")
    y = te.compute(x.shape, lambda i, j: x[i, j] * x[i, j], name="y")
    schedule = tvm.s_tir.Schedule(te.create_prim_func([x, y]))
    schedule.parallel(schedule.get_loops(schedule.get_sblock("y"))[0])
    return schedule.mod
