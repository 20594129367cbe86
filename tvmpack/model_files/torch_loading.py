"""Load a .pt2 archive into PyTorch, without the parts that it would unpickle or import."""

from __future__ import annotations

import copy
import importlib.util
import json
import logging
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from tvmpack.errors import CompileError, InputError, ToolchainError, first_few
from tvmpack.model_files.torch_file import PROGRAM, TENSOR_LISTS, Archive

_COPIED = ("data/weights/weight_", "data/constants/tensor_", ".data/", "archive_", "byteorder")


def require_packages(archive: Archive, where: str, *packages: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise ToolchainError(
            f"{archive.path.name} is a PyTorch program, which needs {' and '.join(missing)}",
            where=where,
            remedy="Install tvmpack with its torch extra, as in: pip install '.[torch]'",
        )


def silence() -> None:
    """For a worker: PyTorch's warnings are about its own internals."""
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)


def load(archive: Archive, where: str) -> Any:
    """An `ExportedProgram` on the CPU, which takes and returns flat tuples."""
    torch = import_module("torch")

    if unknown := _unknown_operators(archive, torch):
        raise refusal(archive, where, unknown)
    with tempfile.TemporaryDirectory(prefix="tvmpack-") as folder:
        plain = Path(folder, "plain.pt2")
        try:
            _write_plain_copy(archive, plain)
            return torch.export.load(plain)
        except Exception as error:  # PyTorch raises from several unrelated hierarchies
            raise InputError(
                f"PyTorch {torch.__version__} cannot load {archive.path}",
                where=where,
                detail=root_cause(error),
                remedy=f"PyTorch {archive.program.get('torch_version')} wrote it. "
                "Use that version, or export it again.",
            ) from None


def refusal(archive: Archive, where: str, nodes: dict[str, list[str]]) -> CompileError:
    """`nodes` has the names of those that use each unsupported operator."""
    lines = [f"{what}: {first_few(names)}" for what, names in nodes.items()]
    return CompileError(
        f"{archive.path.name} uses what tvmpack does not support",
        where=where,
        detail="\n".join(lines),
        remedy="Rewrite the module without these, or export only the part before them.",
    )


def root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip()}"[:500]


def _objects(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
    if isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from _objects(child)


def _unknown_operators(archive: Archive, torch: Any) -> dict[str, list[str]]:
    """Those of other libraries, such as torchvision's, which are not imported for a file's sake."""
    found: dict[str, list[str]] = {}
    for node in _objects(archive.program["graph_module"]["graph"]):
        match str(node.get("target")).split("."):
            case ["torch", "ops", library, name, *overload] if library != "higher_order":
                if not hasattr(getattr(torch.ops, library), name):
                    operator = ".".join([library, name, *overload])
                    found.setdefault(operator, []).append(node.get("name") or name)
    return found


def _write_plain_copy(archive: Archive, path: Path) -> None:
    with zipfile.ZipFile(archive.path) as source, zipfile.ZipFile(path, "w") as plain:
        texts = {name: json.loads(source.read(archive.root + name)) for name in TENSOR_LISTS}
        for name, content in {**texts, PROGRAM: _flattened(archive.program)}.items():
            for item in _objects(content):
                if item.keys() == {"type", "index"}:
                    item.update(type="cpu", index=None)
            plain.writestr(archive.root + name, json.dumps(content))
        plain.writestr(archive.root + "data/sample_inputs/model.pt", b"")
        for name in source.namelist():
            if name.removeprefix(archive.root).startswith(_COPIED) and not name.endswith(".json"):
                with source.open(name) as old, plain.open(name, "w", force_zip64=True) as new:
                    shutil.copyfileobj(old, new)


def _flattened(original: dict[str, Any]) -> dict[str, Any]:
    """Without the classes that wrapped its arguments and results, which need their own modules."""

    def container(kind: str, children: list[Any]) -> dict[str, Any]:
        context = "[]" if kind == "dict" else "null"
        return {"type": f"builtins.{kind}", "context": context, "children_spec": children}

    program = copy.deepcopy(original)
    leaf: dict[str, Any] = {"type": None, "context": None, "children_spec": []}
    module = program["graph_module"]
    specs, root = module["signature"], module["module_call_graph"][0]
    inputs = [leaf for spec in specs["input_specs"] if {"user_input", "constant_input"} & {*spec}]
    outputs = [leaf for spec in specs["output_specs"] if "user_output" in spec]
    arguments = container("tuple", [container("tuple", inputs), container("dict", [])])
    root["signature"].update(
        in_spec=json.dumps([1, arguments]),
        out_spec=json.dumps([1, container("tuple", outputs)]),
        forward_arg_names=[f"argument{i}" for i in range(len(inputs))],
    )
    module["module_call_graph"], program["guards_code"] = [root], []
    # The range of a size such as 2 * s0 follows from its symbol's, and crashes the exporter.
    ranges = program["range_constraints"].items()
    program["range_constraints"] = {name: span for name, span in ranges if name.isidentifier()}
    return program
