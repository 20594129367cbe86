"""Keep a small model from asking for more than any machine has."""

from __future__ import annotations

import math
from collections.abc import Sequence
from weakref import WeakSet

from tvmpack import dims, limits
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.dims import Dim
from tvmpack.dtypes import itemsize

# Such constants may decide shapes, so they are always computed.
_FEW_ELEMENTS = 4096


def excess(shape: Sequence[Dim], dtype: str = "uint8") -> str | None:
    """What is too large about a tensor, even at its smallest sizes."""
    if len(shape) > limits.AXES:
        return f"a tensor of more than {limits.AXES} axes"
    least = math.prod(max(dims.interval(size)[0], 1) for size in shape) * itemsize(dtype)
    if least > limits.TENSOR_BYTES:
        return f"a tensor of more than {limits.TENSOR_BYTES >> 40} TB"
    return None


class FoldingRoom:
    """The memory for constants that are computed as a model is read. The rest wait for the run."""

    def __init__(self) -> None:
        self._bytes = limits.SPARE_BYTES
        self._seen: WeakSet[Buffer] = WeakSet()

    def allows(self, out: Buffer, expr: Expr) -> bool:
        """Whether `out` may be computed now."""
        if not isinstance(out.size, int) or out.size <= _FEW_ELEMENTS:
            return True
        sources = {load.data for load in ir.find(expr, "load")}
        if any(source.data is None for source in sources):
            return True
        for weight in sources:
            if weight not in self._seen and weight.data.size > _FEW_ELEMENTS:
                self._bytes += limits.GROWTH * weight.data.nbytes
        self._seen.update([out, *sources])
        return out.size * itemsize(out.dtype) <= self._bytes

    def spend(self, out: Buffer) -> None:
        if out.data is not None and out.data.size > _FEW_ELEMENTS:
            self._bytes -= out.data.nbytes
