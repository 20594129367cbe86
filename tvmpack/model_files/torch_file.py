"""Read the description in a .pt2 archive. That needs no PyTorch, and unpickles nothing."""

from __future__ import annotations

import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvmpack import dims, limits
from tvmpack.dims import MAX_DIM, Shape, Symbol
from tvmpack.errors import CompileError, InputError
from tvmpack.model_files import torch_sizes

PROGRAM = "models/model.json"
TENSOR_LISTS = (
    "data/weights/model_weights_config.json",
    "data/constants/model_constants_config.json",
)
_SAVE_AGAIN = "Write it with torch.export.save, from PyTorch 2.9 or later."
# zipfile raises RuntimeError for an encrypted member, and json one of its kind for deep nesting.
_SIGNS_OF_DAMAGE = (
    zipfile.BadZipFile, zlib.error, EOFError, LookupError, ValueError, TypeError, AttributeError,
    RuntimeError,
)  # fmt: skip


@dataclass(frozen=True)
class Archive:
    path: Path
    root: str  # the folder inside it that holds everything, with its slash
    program: dict[str, Any]
    # Each open size is named after the first axis that has it, and has the program's range.
    inputs: dict[str, Shape]
    symbols: dict[str, Symbol]  # by PyTorch's name, such as "s77"
    outputs: list[str]  # a name for each of the program's results, tensor or not

    @property
    def declared(self) -> dict[str, list[int | str | None]]:
        """The inputs as an ONNX model would declare them: None for a size such as 2 * n."""

        def axis(size: dims.Dim) -> int | str | None:
            if isinstance(size, int):
                return size
            atom = dims.single_atom(size)
            return atom.name if isinstance(atom, Symbol) else None

        return {name: list(map(axis, shape)) for name, shape in self.inputs.items()}


def read(path: Path, where: str = "") -> Archive:
    with _explained(path, where), zipfile.ZipFile(path) as file:
        names = file.namelist()
        if file.infolist()[0].header_offset:
            raise zipfile.BadZipFile  # its end is lost, and this is an archive inside it
        room = limits.GROWTH * path.stat().st_size + limits.SPARE_BYTES
        if sum(member.file_size for member in file.infolist()) > room:
            message = f"{path} unpacks to more than {limits.GROWTH} times its size"
            raise InputError(message, where=where, remedy=_SAVE_AGAIN)
        root = names[0].partition("/")[0] + "/"
        if not {root + name for name in (PROGRAM, *TENSOR_LISTS)}.issubset(names):
            raise InputError(f"{path} {_what_else(names)}", where=where, remedy=_SAVE_AGAIN)
        tensors = [json.loads(file.read(root + name))["config"] for name in TENSOR_LISTS]
        if pickled := [name for each in tensors for name in each if _is_pickled(each[name])]:
            raise InputError(
                f"{path} holds pickled objects, which could run code as they load",
                where=where,
                detail=", ".join(pickled[:8]),
                remedy="Export it with plain tensors in place of these.",
            )
        program = json.loads(file.read(root + PROGRAM))
        try:
            inputs, symbols = _inputs(program)
        except torch_sizes.Unreadable as reason:
            message = f"an input of {path} has the size {reason}, which tvmpack cannot express"
            raise CompileError(message, where=where, remedy="Export it with a plain Dim.") from None
        return Archive(path, root, program, inputs, symbols, _output_names(program))


@contextmanager
def _explained(path: Path, where: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"cannot read the model {path}: {error.strerror or error}"
        raise InputError(message, where=where) from None
    except _SIGNS_OF_DAMAGE:
        with path.open("rb") as file:
            is_pointer = file.read(64).startswith(b"version https://git-lfs")
        remedy = f"The file is cut short, damaged, or in another format. {_SAVE_AGAIN}"
        if is_pointer:
            remedy = 'The file is a Git LFS pointer. Run "git lfs pull" to get the model.'
        message = f"{path} is not a torch.export program"
        raise InputError(message, where=where, remedy=remedy) from None


def _what_else(names: list[str]) -> str:
    if any("/aotinductor/" in name for name in names):
        return "is a package compiled by AOTInductor, not a torch.export program"
    if any(name.endswith("/data.pkl") for name in names):
        return "is a checkpoint or a TorchScript module, not a torch.export program"
    if any(name.endswith((PROGRAM, "serialized_exported_program.json")) for name in names):
        return "is in an older format, whose weights are pickled"
    return "holds no torch.export program"


def _is_pickled(payload: dict[str, Any]) -> bool:
    return payload["use_pickle"] or not re.fullmatch(r"(weight|tensor)_\d+", payload["path_name"])


def _inputs(program: dict[str, Any]) -> tuple[dict[str, Shape], dict[str, Symbol]]:
    module, sizes = program["graph_module"], {}
    for spec in module["signature"]["input_specs"]:
        match spec.get("user_input", {}).get("arg"):
            case {"as_tensor": {"name": name}}:
                sizes[name] = module["graph"]["tensor_values"][name]["sizes"]
            case {"as_sym_int": {"as_name": name}}:
                sizes[name] = []
    axes = [
        (size["as_expr"]["expr_str"], f"{name}_dim{axis}")
        for name in sizes
        for axis, size in enumerate(sizes[name])
        if "as_expr" in size
    ]
    symbols: dict[str, Symbol] = {}
    # An axis that is a symbol itself names it before one that only follows from it.
    for text, axis_name in sorted(axes, key=lambda axis: not axis[0].startswith("Symbol(")):
        for name in re.findall(r"Symbol\('(\w+)'", text):
            span = program["range_constraints"].get(name, {})
            low, high = span.get("min_val") or 0, min(span.get("max_val") or MAX_DIM, MAX_DIM)
            label = axis_name if text.startswith("Symbol(") else f"{axis_name} ({name})"
            # PyTorch traces as if sizes were 2 or more, and then admits 1 all the same.
            symbols.setdefault(name, Symbol(label, 1 if low == 2 else max(low, 0), high))
    values = {name: symbol.dim for name, symbol in symbols.items()}

    def size_of(size: dict[str, Any]) -> dims.Dim:
        if "as_int" in size:
            return int(size["as_int"])
        return torch_sizes.size(size["as_expr"]["expr_str"], values)

    return {name: tuple(map(size_of, shape)) for name, shape in sizes.items()}, symbols


def _output_names(program: dict[str, Any]) -> list[str]:
    """After the keys and positions that lead to each in what `forward` returns."""

    def paths(tree: dict[str, Any]) -> list[list[str]]:
        if tree["type"] is None:
            return [[]]
        children, keys = tree["children_spec"], tree["context"]
        keys = json.loads(keys) if isinstance(keys, str) and keys.startswith("[") else keys
        named = module.get("treespec_namedtuple_fields", {}).get(str(keys))
        keys = named["field_names"] if named else keys
        if isinstance(keys, list) and keys and isinstance(keys[0], list):
            keys = keys[0]  # a dataclass lists its fields, and then those that are None
        if not isinstance(keys, list) or len(keys) != len(children):
            keys = range(len(children))
        return [[str(k), *path] for k, c in zip(keys, children, strict=True) for path in paths(c)]

    module = program["graph_module"]
    tree = json.loads(module["module_call_graph"][0]["signature"]["out_spec"])[1]
    return [
        "_".join(path if path and not path[0].isdigit() else ["output", *path])
        for path in paths(tree)
    ]
