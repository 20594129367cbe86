"""Run a torch.export program in PyTorch itself, as the reference for `verify`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmpack.arrays import numpy_type
from tvmpack.dtypes import is_half
from tvmpack.errors import InputError
from tvmpack.job import EntrySpec, TorchSource
from tvmpack.model_files import torch_file
from tvmpack.model_files.torch_loading import load, require_packages, root_cause
from tvmpack.verify.estimate import estimate


def run_reference(spec: EntrySpec, feeds: Sequence[Mapping[str, NDArray[Any]]]) -> list[Any]:
    """For each of the inputs, its outputs or their estimates."""
    assert isinstance(spec.source, TorchSource)
    where = spec.where
    archive = torch_file.read(spec.source.path, where)
    require_packages(archive, where, "torch")
    program = load(archive, where)
    torch = import_module("torch")

    module = program.module()
    types = {_type_name(node.meta.get("val")) for node in program.graph.nodes}
    halves = {name for name in types if name in ("float16", "bfloat16")}

    def outputs(inputs: Mapping[str, NDArray[Any]]) -> list[Any]:
        results = arrays(module(*arguments(program, inputs)))
        if not halves:
            return results
        precise = arrays(_in_float32(module).run(*arguments(program, inputs)))
        return [estimate(p, r, r.dtype.name, halves) for p, r in zip(precise, results, strict=True)]

    try:
        with torch.no_grad():
            return [outputs(inputs) for inputs in feeds]
    except Exception as error:  # PyTorch raises from several unrelated hierarchies
        message = f'PyTorch cannot run the model of "{spec.name}"'
        raise InputError(message, where=where, detail=root_cause(error)) from None


def _type_name(value: Any) -> str:
    return str(getattr(value, "dtype", "")).removeprefix("torch.")


def arguments(program: Any, inputs: Mapping[str, NDArray[Any]]) -> list[Any]:
    torch = import_module("torch")

    def argument(spec: Any) -> Any:
        if hasattr(spec, "value"):
            return spec.value
        array = inputs[spec.name]
        if not isinstance(spec, torch.export.graph_signature.TensorArgument):
            return array.item()
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.astype("float32")).bfloat16()
        return torch.from_numpy(array.copy())

    specs = program.graph_signature.input_specs
    return [argument(spec.arg) for spec in specs if spec.kind.name == "USER_INPUT"]


def arrays(results: Sequence[Any]) -> list[NDArray[Any]]:
    def array(value: Any) -> NDArray[Any]:
        if _type_name(value) == "bfloat16":
            return np.asarray(value.detach().float()).astype(numpy_type("bfloat16"))
        return np.asarray(value.detach() if hasattr(value, "detach") else value)

    return [array(value) for value in results if value is not None]


def _in_float32(module: Any) -> Any:
    """An interpreter in which only explicit casts round to 16 bits."""
    torch = import_module("torch")

    def widened(value: Any) -> Any:
        return value.float() if _type_name(value) and is_half(_type_name(value)) else value

    class Widening(torch.fx.Interpreter):  # type: ignore[misc, name-defined]
        def run_node(self, n: Any) -> Any:
            if "_assert_tensor_metadata" in str(n.target):
                return None
            return torch.fx.node.map_aggregate(super().run_node(n), widened)

    return Widening(module)
