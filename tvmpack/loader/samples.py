"""Inputs for an entry: read from an .npz file, or made up."""

from __future__ import annotations

import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmpack import shape_rules, whole_file
from tvmpack.arrays import converted, numpy_type
from tvmpack.dtypes import is_float
from tvmpack.errors import ArgumentError, InputError, suggest
from tvmpack.loader.library import Library
from tvmpack.loader.signatures import TensorInfo

Arrays = dict[str, NDArray[Any]]
# What Hugging Face's exporters call the length of a decoder's mask.
_SUMS = dict.fromkeys(
    ["total_sequence_length", "past_sequence_length + 1"], "past_sequence_length + sequence_length"
)
# How far a size is moved to meet a requirement.
_REACH = 256


def read_arrays(path: Path) -> Arrays:
    remedy = "Save the arrays by name, as in numpy.savez(path, x=array)."
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if not isinstance(loaded, Mapping):
                raise InputError(f"{path} holds one array without a name", remedy=remedy)
            arrays = dict(loaded)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"{path} is not an .npz file of numbers", remedy=remedy) from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise InputError(f"{path} is a zip archive of other things than arrays", remedy=remedy)
    return {name: in_native_type(array) for name, array in arrays.items()}


def in_native_type(array: NDArray[Any]) -> NDArray[Any]:
    # The .npy format cannot name bfloat16, and calls it two raw bytes.
    if array.dtype == "V2":
        return array.view(numpy_type("bfloat16"))
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def write_arrays(path: Path, arrays: Arrays) -> None:
    """As numpy.savez, but for any names, and replacing the file whole or not at all."""
    with whole_file.writing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def check_dimensions(library: Library, entries: Sequence[str], sizes: Mapping[str, int]) -> None:
    known = [name for e in entries for name in library.bundle.manifest["entries"][e]["dims"]]
    for name in sizes:
        if name not in known:
            remedy = suggest(name, dict.fromkeys(known), "open dimensions")
            raise InputError(f'there is no open dimension "{name}"', remedy=remedy)


def dimension_values(
    library: Library, entry: str, wanted: int, *, spread: bool = False
) -> dict[str, int]:
    """A value for each open dimension, as near to `wanted` as its range allows."""
    ranges = library.bundle.manifest["entries"][entry]["dims"]
    return fitted(library, entry, usual_sizes(ranges, wanted, spread))


def usual_sizes(ranges: Mapping[str, Any], wanted: int, spread: bool = False) -> dict[str, int]:
    """`ranges` are an entry's "dims" in the manifest."""
    values = {}
    for position, (name, span) in enumerate(ranges.items()):
        # Spread, unequal values show mixed-up axes; a small batch keeps large models quick.
        near = 1 + spread if "batch" in name.lower() else wanted + spread * position
        values[name] = min(max(near, span["min"]), span["max"])
    return values


def fitted(library: Library, entry: str, wanted: Mapping[str, int]) -> dict[str, int]:
    """The sizes, with as few changed as it takes to meet what the entry requires of them."""
    described, values = library.bundle.manifest["entries"][entry], dict(wanted)
    for name in values:
        parts = [part.strip() for part in _SUMS.get(name, name).split("+")]
        if len(parts) > 1 and all(part in values for part in parts):
            values[name] = sum(values[part] for part in parts)

    def unmet(sizes: Mapping[str, int], rules: Sequence[Any]) -> list[Any]:
        shapes = _shapes(library, entry, sizes)
        return [rule for rule in rules if shape_rules.evaluate(rule, shapes) < 0]

    requirements = described.get("shape_rules", {}).get("requirements", [])
    while broken := unmet(values, requirements):
        changes = (
            {**values, name: size}
            for step in range(1, _REACH)
            for name, span in reversed(described["dims"].items())
            for size in (values[name] + step, values[name] - step)
            if max(span["min"], 1) <= size <= span["max"]
        )
        helpful = (sizes for sizes in changes if len(unmet(sizes, broken)) < len(broken))
        better = next((s for s in helpful if len(unmet(s, requirements)) < len(broken)), None)
        if better is None:
            break
        values = better
    return values


def made_up_inputs(library: Library, entry: str, sizes: Mapping[str, int], seed: int = 0) -> Arrays:
    random, infos = np.random.default_rng(seed), library.signatures[entry].inputs
    shapes, ranges = _shapes(library, entry, sizes), index_ranges(library, entry, sizes)
    masks = [shape for info, shape in zip(infos, shapes, strict=True) if is_mask(info.name)]
    seen = max((shape[-1] for shape in masks if shape), default=0)
    arrays: Arrays = {}
    for info, shape in zip(infos, shapes, strict=True):
        try:
            arrays[info.name] = _made_up(info, shape, random, ranges.get(info.name), seen)
        except (MemoryError, ValueError):
            message = f'{entry}: cannot make up input "{info.name}" with the shape {shape}'
            raise ArgumentError(message) from None
    return arrays


def index_ranges(library: Library, entry: str, sizes: Mapping[str, int]) -> dict[str, int]:
    """For each input that is used as an index, the length of the shortest axis that it indexes."""
    rules = library.bundle.manifest["entries"][entry].get("shape_rules", {}).get("indices", {})
    shapes = _shapes(library, entry, sizes)
    return {name: shape_rules.evaluate(rule, shapes) for name, rule in rules.items()}


def is_mask(name: str) -> bool:
    return "mask" in name.lower()


def _shapes(library: Library, entry: str, sizes: Mapping[str, int]) -> list[list[int]]:
    return [
        [size if isinstance(size, int) else _linear(size, sizes) for size in info.shape]
        for info in library.signatures[entry].inputs
    ]


def _made_up(
    info: TensorInfo, shape: list[int], random: np.random.Generator, indexes: int | None, seen: int
) -> NDArray[Any]:
    """`indexes` is the length of what it indexes, and `seen` that of the longest mask."""
    if is_mask(info.name):
        # Like a batch of padded texts: in every other one, all but the end counts.
        mask = np.ones(shape, numpy_type(info.dtype))
        if shape:
            padded = mask[::2] if len(shape) > 1 else mask
            padded[..., max(shape[-1] * 3 // 4, 1) :] = 0
        return mask
    if is_float(info.dtype):
        return converted(random.standard_normal(shape), info.dtype)
    # 0 and 1 are valid for most integers whose use is unknown.
    count = 2 if indexes is None or info.dtype == "bool" else max(indexes, 1)
    count = count if info.dtype == "bool" else min(count, int(np.iinfo(info.dtype).max) + 1)
    if "position" in info.name.lower() and shape and info.dtype != "bool":
        # The new tokens follow those that are cached.
        positions = np.arange(shape[-1]) + max(seen - shape[-1], 0)
        if indexes is not None or info.name.lower().endswith("position_ids"):
            positions = positions if indexes is None else positions % count
            return np.broadcast_to(positions, shape).astype(info.dtype)
    values = np.asarray(random.integers(0, count, shape), info.dtype)
    if count > 2 and values.size > 2:
        values.flat[[1, -1]] = 0, count - 1
    return values


def _linear(text: str, sizes: Mapping[str, int]) -> int:
    """The value of an axis such as "n" or "2 * n + 1"."""
    if text in sizes:
        return sizes[text]
    result = 0
    for sign, term in re.findall(r"(^-?| [-+] )(.+?)(?= [-+] |$)", text):
        factors = [int(f) if f.isdigit() else sizes.get(f) for f in term.split(" * ")]
        if None in factors:
            raise InputError(
                f'cannot make up an input with the size "{text}"', remedy="Give --inputs."
            )
        result += int(np.prod(np.array(factors))) * (-1 if "-" in sign else 1)
    return result
