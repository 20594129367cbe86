"""Front ends: each turns one kind of source into a `Graph`."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.room import excess
from tvmpack.errors import CompileError
from tvmpack.job import EntrySpec, OnnxSource, PythonSource, TorchSource

if TYPE_CHECKING:
    from tvmpack.layers.parts import Model


def import_entry(spec: EntrySpec) -> Graph:
    graph = _imported(spec)
    for buffer in (*graph.inputs, *(x for step in graph.steps for x in step.writes)):
        if problem := excess(buffer.shape, buffer.dtype):
            raise CompileError(
                f'"{buffer.name}" in "{spec.name}" is {problem}',
                where=spec.where,
                remedy="Check the sizes that the model and the recipe give.",
            )
    graph.model.sources = {buffer: step.reads for step in graph.steps for buffer in step.writes}
    return graph


def _imported(spec: EntrySpec) -> Graph:
    # Imported here, because each front end pulls in a large library.
    if isinstance(spec.source, PythonSource):
        from tvmpack.compiler.frontends.python.importer import import_python

        return import_python(spec)
    if isinstance(spec.source, TorchSource):
        from tvmpack.compiler.frontends.torch.importer import import_torch

        return import_torch(spec)
    from tvmpack.compiler.frontends.onnx.importer import import_onnx

    return import_onnx(spec)


def layered_model(spec: EntrySpec) -> Model:
    """A Python function or a PyTorch program, in a form that can be cut into layers."""
    if not isinstance(spec.source, TorchSource):
        from tvmpack.compiler.frontends.python.parts import python_model

        return python_model(spec)
    from tvmpack.compiler.frontends.torch.importer import translated
    from tvmpack.layers.onnx_parts import OnnxModel
    from tvmpack.model_files import torch_file

    translation = translated(torch_file.read(spec.source.path, spec.where), spec.where)
    return OnnxModel(replace(spec, source=OnnxSource(translation.path)))
