"""A perceptron in Relax, with seeded weights."""

import numpy as np
from tvm import relax, te
from tvm.relax import op


def perceptron(widths=(64, 256, 128, 10)):
    random = np.random.default_rng(0)

    def weights(*shape):
        return relax.const((random.standard_normal(shape) / np.sqrt(shape[0])).astype("float32"))

    features = relax.Var("x", relax.TensorType((te.var("batch", "int64"), widths[0]), "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [features]):
        x = features
        for layer in range(1, len(widths)):
            x = op.nn.relu(x) if layer > 1 else x
            x = builder.emit(op.matmul(x, weights(*widths[layer - 1 : layer + 1])), f"dense{layer}")
            x = builder.emit(x + weights(widths[layer]), f"bias{layer}")
        builder.emit_func_output(builder.emit(op.nn.softmax(x), "scores"))
    return builder.get()
