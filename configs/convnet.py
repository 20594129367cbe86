"""A small image classifier in Relax, with seeded weights."""

import numpy as np
from tvm import relax, te
from tvm.relax import op


def classifier(classes=10):
    random = np.random.default_rng(0)

    def weights(*shape):
        scale = np.sqrt(2 / np.prod(shape[1:]))
        return relax.const((random.standard_normal(shape) * scale).astype("float32"))

    image = relax.Var("image", relax.TensorType((te.var("batch", "int64"), 3, 32, 32), "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [image]):
        x = op.nn.relu(op.nn.conv2d(image, weights(32, 3, 3, 3), padding=1))
        x = op.nn.relu(op.nn.conv2d(x, weights(64, 32, 3, 3), padding=1, strides=2))
        x = builder.emit(x)
        x = op.nn.relu(x + op.nn.conv2d(x, weights(64, 64, 3, 3), padding=1))
        x = op.linear(op.mean(x, axis=[2, 3]), weights(classes, 64))
        builder.emit_func_output(op.nn.softmax(x))
    return builder.get()
