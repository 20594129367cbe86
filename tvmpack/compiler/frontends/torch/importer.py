"""Turn a torch.export program into a `Graph`."""

from __future__ import annotations

import re
import tempfile
from dataclasses import replace
from pathlib import Path

from tvmpack import worker
from tvmpack.compiler.frontends.onnx.importer import REFUSAL, import_onnx
from tvmpack.compiler.frontends.torch.signature import ProgramDimensions
from tvmpack.compiler.frontends.torch.translation import Translation
from tvmpack.compiler.ir.graph import Graph
from tvmpack.errors import CompileError
from tvmpack.job import EntrySpec, OnnxSource, TorchSource
from tvmpack.model_files import torch_file
from tvmpack.model_files.torch_loading import refusal, require_packages

# Variants share one. The files go when the worker ends.
_translations: dict[Path, Translation] = {}


def import_torch(spec: EntrySpec) -> Graph:
    assert isinstance(spec.source, TorchSource)
    where = spec.where
    archive = torch_file.read(spec.source.path, where)
    dimensions = ProgramDimensions(spec, archive)
    translation = translated(archive, where)
    try:
        graph = import_onnx(replace(spec, source=OnnxSource(translation.path)), dimensions)
    except CompileError as error:
        if error.message.endswith(REFUSAL):
            raise refusal(archive, where, _in_pytorch_terms(error.detail, translation)) from None
        raise
    dimensions.require_all(graph, translation.assertions)
    return graph


def translated(archive: torch_file.Archive, where: str) -> Translation:
    require_packages(archive, where, "torch", "onnxscript")
    if archive.path not in _translations:
        # In a process of its own, so that PyTorch's memory is given back.
        path = Path(tempfile.mkdtemp(), "model.onnx")
        _translations[archive.path] = worker.call("translate_torch", archive.path, path, where)
    return _translations[archive.path]


def _in_pytorch_terms(refusals: str, translation: Translation) -> dict[str, list[str]]:
    """From lines of the form "an ONNX operator: its nodes"."""
    found: dict[str, list[str]] = {}
    for line in refusals.splitlines():
        what, _, names = line.rpartition(": ")
        for name in re.split(r", | and \d+ more", names):
            if name in translation.operators:
                operator = f"{translation.operators[name]}, as ONNX's {what}"
                found.setdefault(operator, []).append(name)
            elif name:
                found.setdefault(what, []).append(name)
    return found
