"""Kernels written as tensor expressions."""

from tvm import te


def batch_matmul(d1, d2, dtype="float32"):
    """A[b, d1, k] times the transpose of B[b, d2, k], for any b and k."""
    b, k = te.var("b", "int64"), te.var("k", "int64")
    left = te.placeholder((b, d1, k), dtype, name="A")
    right = te.placeholder((b, d2, k), dtype, name="B")
    r = te.reduce_axis((0, k), "r")
    product = te.compute(
        (b, d1, d2), lambda n, i, j: te.sum(left[n, i, r] * right[n, j, r], axis=r), name="C"
    )
    return [left, right, product]
