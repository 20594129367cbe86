"""Every converter. Importing a module registers its own."""

from tvmpack.compiler.frontends.onnx import (  # noqa: F401
    elementwise,
    indexing,
    linear,
    movement,
    reductions,
    resize,
    windows,
)
from tvmpack.compiler.frontends.onnx.node import CONVERTERS

__all__ = ["CONVERTERS"]
