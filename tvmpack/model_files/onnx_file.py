"""Find and read ONNX files, and say what is wrong with one that cannot be read."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from tvmpack import limits
from tvmpack.errors import InputError
from tvmpack.job import EntrySpec, HubSource, OnnxSource
from tvmpack.model_files import onnx_outline

_LFS_POINTER = b"version https://git-lfs"
# Files that people mistake for ONNX: an offset, the bytes found there, and the explanation.
_LOOKALIKES = [
    (0, _LFS_POINTER, 'a Git LFS pointer. Run "git lfs pull" to get the model'),
    (0, b"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint. Export the model to ONNX"),
    (0, b"\x80\x02", "a pickle, such as a PyTorch checkpoint. Export the model to ONNX"),
    (4, b"TFL3", "a TFLite model. Convert it to ONNX"),
    (8, b'{"', "a safetensors checkpoint, which holds no graph. Export the model to ONNX"),
    (0, b"<", "a web page or XML. Download the raw file"),
]


def read_entry(spec: EntrySpec) -> onnx.ModelProto:
    assert isinstance(spec.source, OnnxSource | HubSource)
    return read(locate(spec.source, spec.where), spec.where)


def locate(source: OnnxSource | HubSource, where: str = "") -> Path:
    """The model's file on this machine, downloaded with its external data if need be."""
    if isinstance(source, OnnxSource):
        return source.path
    path = download(source, source.file, where)
    for location in _external_files(read(path, where, weights=False), path, where):
        download(source, (Path(source.file).parent / location).as_posix(), where)
    return path


def download(source: HubSource, file: str, where: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source.repo, file, revision=source.revision))
    except Exception as error:  # the client raises from several unrelated hierarchies
        raise InputError(
            f'cannot download "{file}" from the Hugging Face repository {source.repo}',
            where=where,
            detail=str(error).strip().partition("\n")[0],
            remedy="Check the name and the revision, the network, and HF_TOKEN if it is private.",
        ) from None


def read(path: Path, where: str = "", *, weights: bool = True) -> onnx.ModelProto:
    try:
        if path.stat().st_size > limits.ONNX_BYTES:
            remedy = "Save the model with its weights as external data."
            message = f"{path} is larger than the 2 GB that an ONNX file can have"
            raise InputError(message, where=where, remedy=remedy)
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the model {path}: {error.strerror}", where=where) from None
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError as error:
        if "MaxDepth" in str(error):
            message = f"{path} nests its branches and loops more deeply than Protobuf can read"
            raise InputError(message, where=where, remedy="Keep to 30 levels.") from None
        model = onnx.ModelProto()
    if not model.graph.output:
        known = [text for at, magic, text in _LOOKALIKES if content.startswith(magic, at)]
        fallback = "empty" if not content else "cut short, damaged, or in another format"
        remedy = f"The file is {known[0] if known else fallback}."
        raise InputError(f"{path} is not an ONNX model", where=where, remedy=remedy)
    if not model.opset_import:
        remedy = "The file may be cut short. Copy or export it again."
        raise InputError(f"{path} names no opset", where=where, remedy=remedy)
    try:
        onnx_outline.check(model)
    except onnx_outline.Unfit as unfit:
        raise InputError(f"{path} {unfit.args[0]}", where=where, remedy=unfit.args[1]) from None
    if weights:
        _external_files(model, path, where)
        _load_external(_external_tensors(model), path, where)
    return model


def _tensors_in(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("g"):
            yield from attribute.g.initializer
            yield from _tensors_in(attribute.g.node)


def _external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    tensors = [*model.graph.initializer, *_tensors_in(model.graph.node)]
    tensors += [tensor for function in model.functions for tensor in _tensors_in(function.node)]
    return [tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL]


def _external_files(model: onnx.ModelProto, path: Path, where: str) -> list[str]:
    entries = [entry for tensor in _external_tensors(model) for entry in tensor.external_data]
    locations = sorted({entry.value for entry in entries if entry.key == "location"}, key=str)
    for location in locations:
        if not isinstance(location, str) or "\0" in location:
            message = f"{path} keeps its weights in {location!r}, which names no file"
            raise InputError(message, where=where, remedy="Export it again.")
        if Path(location).is_absolute() or ".." in Path(location).parts:
            message = f'{path} keeps its weights in "{location}", outside its folder'
            raise InputError(message, where=where, remedy="Save the weights beside the model.")
    return locations


def _own_folders(path: Path) -> list[Path]:
    """If the model is a link, as in the hub's cache, its weights may be beside its target."""
    return [path.parent.resolve(), path.resolve().parent]


def _load_external(tensors: list[onnx.TensorProto], path: Path, where: str) -> None:
    # The onnx package refuses symbolic links, and the hub's cache consists of them.
    files: dict[str, tuple[Path, int]] = {}
    parts = []
    for tensor in tensors:
        info = {entry.key: entry.value for entry in tensor.external_data}
        location = info.get("location", "")
        with _reading(tensor, path.parent / location, where):
            if location not in files:
                files[location] = _external_file(path, location)
            size = files[location][1]
            offset = int(info.get("offset", 0))
            length = int(info.get("length", size - offset))
            if min(offset, length) < 0 or offset + length > size:
                raise ValueError("the file is cut short")
        parts.append((path.parent / location, offset, length))
    stored = sum(dict(files.values()).values())
    if sum(length for _, _, length in parts) > limits.GROWTH * stored + limits.SPARE_BYTES:
        message = f"{path} reads its external data more than {limits.GROWTH} times over"
        raise InputError(message, where=where, remedy="Let its nodes share those weights by name.")
    for tensor, (file, offset, length) in zip(tensors, parts, strict=True):
        with _reading(tensor, file, where), file.open("rb") as stream:
            stream.seek(offset)
            tensor.raw_data = stream.read(length)
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]


def _external_file(model: Path, location: str) -> tuple[Path, int]:
    """Its real path and its size."""
    file = Path(os.path.realpath(model.parent / location))
    if not any(map(file.is_relative_to, _own_folders(model))):
        raise ValueError("it is a link that leads outside the model's folder")
    size = file.stat().st_size
    if not file.is_file():
        raise ValueError("it is not a regular file")
    with file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError("it is a Git LFS pointer", 'Run "git lfs pull" to get the weights.')
    return file, size


@contextmanager
def _reading(tensor: onnx.TensorProto, file: Path, where: str) -> Iterator[None]:
    """A ValueError's arguments are the reason, and perhaps a remedy."""
    try:
        yield
    except (OSError, ValueError) as error:
        reason, *remedy = [error.strerror] if isinstance(error, OSError) else error.args
        raise InputError(
            f'cannot read the weights "{tensor.name}" from {file}: {reason}',
            where=where,
            remedy=str(remedy[0]) if remedy else "Copy the model's external data along with it.",
        ) from None


def real_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The inputs, without the weights that older exporters list among them."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def declared_shape(value: onnx.ValueInfoProto) -> list[int | str | None] | None:
    """Each axis as a size, a name or None; None if even the rank is unknown."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    shape: list[int | str | None] = []
    for axis in value.type.tensor_type.shape.dim:
        if axis.HasField("dim_value") and axis.dim_value >= 0:
            shape.append(axis.dim_value)
        else:
            is_unnamed = axis.dim_param in ("", "?", "*", "-1", "None")
            shape.append(None if is_unnamed else axis.dim_param)
    return shape
