"""(w + x) * y on int32 matrices."""

from tvm import te, topi


def add_multiply(size=2):
    w, x, y = (te.placeholder((size, size), "int32", name=name) for name in "wxy")
    return [w, x, y, topi.multiply(topi.add(w, x), y)]
