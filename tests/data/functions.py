"""Functions in each of the forms that a recipe's "python" key accepts."""

import numpy as np
import tvm
from tvm import relax, te, tirx, topi
from tvm.relax import op

WEIGHTS = np.linspace(-1, 1, 20 * 12, dtype="float32").reshape(20, 12)


def outputs_first():
    x = te.placeholder((te.var("n", "int64"), 5), name="x")
    k = te.reduce_axis((0, 5), "k")
    largest = te.compute(x.shape[:1], lambda i: te.max(x[i, k], axis=k), name="largest")
    doubled = te.compute(x.shape, lambda i, j: x[i, j] * 2, name="doubled")
    return [largest, x, doubled]


def pairs():
    n = te.var("n")
    x = te.placeholder((n * 2 + 1,), "int32", name="x")
    return [x, te.compute((n,), lambda i: x[2 * i] // 3 - x[2 * i + 2] % 5, name="y")]


def topi_convolution():
    x = te.placeholder((1, 9, 10, 11), name="x")
    w = te.placeholder((13, 9, 3, 3), name="w")
    return [x, w, topi.nn.relu(topi.nn.conv2d_nchw(x, w, 1, 1, 1))]


def embedding():
    table = te.placeholder((10, 9), "float64", name="table")
    ids = te.placeholder((te.var("n", "int64"),), "int64", name="ids")
    return [table, ids, te.compute((ids.shape[0], 9), lambda i, j: table[ids[i], j], name="rows")]


def integer_product():
    a, b = te.placeholder((7, 9), "int32", name="a"), te.placeholder((9, 21), "int32", name="b")
    return [a, b, topi.matmul(a, b)]


def _scaled_exponential():
    x = te.placeholder((te.var("n", "int64"), 64), name="x")
    powers = te.compute(x.shape, lambda i, j: tirx.exp(x[i, j]), name="powers")
    return te.create_prim_func([x, te.compute(x.shape, lambda i, j: powers[i, j] * 3, name="y")])


plain_tir = _scaled_exponential()


def scheduled_tir():
    schedule = tvm.s_tir.Schedule(_scaled_exponential())
    for block in ("powers", "y"):
        rows, columns = schedule.get_loops(schedule.get_sblock(block))
        schedule.parallel(rows)
        schedule.vectorize(schedule.split(columns, [None, 16])[1])
    return schedule.mod


def running_sum():
    x = te.placeholder((4, 33), name="x")
    return [x, topi.cumsum(x, axis=1)]


def relax_network():
    x = relax.Var("x", relax.TensorType((te.var("rows", "int64"), 20), "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        hidden = builder.emit(op.nn.gelu(op.matmul(x, relax.const(WEIGHTS))))
        left = builder.emit(op.split(hidden, 2, axis=1))[0]
        builder.emit_func_output([op.nn.softmax(hidden), op.negative(op.cumsum(left, axis=1))])
    return builder.get()


def needs_the_runtime():
    x = te.placeholder((8,), name="x")
    return [x, topi.sort(x)]


def quarter_precision():
    x = te.placeholder((8,), "float8_e4m3fn", name="x")
    return [x, topi.identity(x)]


def accumulates():
    a, c = tirx.decl_buffer((4,), name="a"), tirx.decl_buffer((4,), name="c")
    i = tirx.Var("i", "int32")
    store = tirx.BufferStore(c, tirx.BufferLoad(c, [i]) + tirx.BufferLoad(a, [i]), [i])
    return tirx.PrimFunc([a, c], tirx.For(i, 0, 4, tirx.ForKind.SERIAL, store))


def _row_sums(**options):
    x, k = te.placeholder((4, 9), name="x"), te.reduce_axis((0, 9), "k")
    sums = te.compute(
        (4,), lambda i: te.sum(x[i, k], k, **{name: f(x, i, k) for name, f in options.items()})
    )
    return [x, topi.negative(sums)]


def sum_where():
    return _row_sums(where=lambda x, i, k: k <= i)


def sum_from():
    return _row_sums(init=lambda x, i, k: x[i, 0])


def two_names_for_a_depth():
    x = relax.Var("x", relax.TensorType((3, te.var("n", "int64")), "float32"))
    z = relax.Var("z", relax.TensorType((te.var("m", "int64"), 4), "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x, z]):
        builder.emit_func_output(op.matmul(x, z))
    return builder.get()


def integer_limits():
    x = te.placeholder((6,), "int8", name="x")
    far, factor = tirx.const(2**63 - 1, "int64"), tirx.const(2654435761, "int64")
    counts = te.compute((6,), lambda i: i.astype("int32"), name="counts")
    formulas = {
        "floors": lambda i: x[i] // tirx.const(5, "int8"),
        "near": lambda i: tirx.if_then_else(i.astype("int64") < far, 1, 0),
        "hashes": lambda i: (i.astype("int64") * factor).astype("int32") // 65536,
        "shares": lambda i: tirx.if_then_else(counts[i] > 0, 60 // counts[i], 0),
    }
    return [x, *(te.compute((6,), formula, name=name) for name, formula in formulas.items())]


def open_height():
    x = relax.Var("x", relax.TensorType((1, 2, te.var("height", "int64"), 6), "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        halved = builder.emit(op.nn.max_pool2d(x, (3, 3), (2, 2), (1, 1)))
        builder.emit_func_output(op.nn.softmax(halved, 2))
    return builder.get()
