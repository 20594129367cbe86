"""Write a first recipe for a model."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tvmpack.errors import InputError
from tvmpack.job import HubSource, OnnxSource, TorchSource, model_source
from tvmpack.model_files import onnx_file, torch_file
from tvmpack.recipe.document import typed
from tvmpack.recipe.entries import parse_hub
from tvmpack.recipe.names import default_name
from tvmpack.triple import Triple

# Named CPUs, not "native", so that the output does not depend on the machine that builds it.
_PORTABLE_CPUS = {"x86_64": "x86-64-v2, x86-64-v3, x86-64-v4"}


def write_recipe(model: str, path: Path, force: bool) -> str:
    """Returns the recipe's text."""
    source: OnnxSource | TorchSource | HubSource = model_source(Path(model))
    if model.startswith("hf:"):
        try:
            source = parse_hub(model)
        except ValueError as reason:
            raise InputError(str(reason)) from None
    inputs, ranges = _declared(source)
    if isinstance(source, HubSource):
        name, location = default_name(source.repo.partition("/")[2]), model
    else:
        name, location = default_name(source.path.stem), os.path.relpath(model, path.parent)

    lines = [
        f"name: {_quoted(name)}",
        "",
        "functions:",
        "  predict:",
        f"    model: {_quoted(location)}",
    ]
    if unknown := [input_name for input_name, shape in inputs.items() if shape is None]:
        lines += ["    # The model gives no shape for these inputs. Write theirs:", "    inputs:"]
        lines += [
            f"      {_quoted(input_name)}: [{default_name(input_name)}_size]"
            for input_name in unknown
        ]
    open_dims = dict.fromkeys(
        size or f"{input_name}_dim{axis}"
        for input_name, shape in inputs.items()
        for axis, size in enumerate(shape or [])
        if not isinstance(size, int) and (size or not isinstance(source, TorchSource))
    )
    if open_dims:
        lines += ["    # These sizes are open. A number fixes one, and a range bounds it:"]
        spans = [f"    #   {_quoted(dim)}: {ranges.get(dim, '1..64')}" for dim in open_dims]
        lines += ["    # dims:", *spans]
    host = Triple.host()
    lines += ["", "targets:", f"  {host.architecture}:"]
    lines += [f"    target: llvm -mtriple={host.gnu_name}"]
    lines += [f"    cpus: [{_PORTABLE_CPUS.get(host.architecture, 'generic')}]"]
    text = "\n".join(lines) + "\n"
    try:
        with path.open("w" if force else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        remedy = "Choose another file with --output, or replace it with --force."
        raise InputError(f"{path} already exists", remedy=remedy) from None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return text


def _declared(
    source: OnnxSource | TorchSource | HubSource,
) -> tuple[Mapping[str, Sequence[int | str | None] | None], dict[str, str]]:
    """The inputs' shapes, and a range within the model's own for the dimensions that have one."""
    if not isinstance(source, TorchSource):
        proto = onnx_file.read(onnx_file.locate(source), weights=False)
        return {v.name: onnx_file.declared_shape(v) for v in onnx_file.real_inputs(proto)}, {}
    archive, ranges = torch_file.read(source.path), {}
    for symbol in archive.symbols.values():
        low, high = symbol.interval
        ranges[symbol.name] = f"{max(low, 1)}..{high if symbol.is_bounded else max(64, 2 * low)}"
    return archive.declared, ranges


def _quoted(text: str) -> str:
    if re.fullmatch(r"[A-Za-z_][\w./-]*", text, re.ASCII) and typed(text, ()) == text:
        return text
    return json.dumps(text, ensure_ascii=not text.isprintable())
