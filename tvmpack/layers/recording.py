"""The tensors of one run, and the file that takes them to another machine.

The file has a line of text for each item, and after some an array as in an .npy file. The program
of runtime/program/by_hand.c writes it too. A run that crashed leaves it without its last line.

    tvmpack recording 1
    target NAME
    entry NAME
    input                  and an array; one for each input, in order
    layer INDEX BUILD      and an array; as `tvmpack_layer` has them
    output                 and an array
    end                    or "failed", followed by the error's text up to the end of the file
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tvmpack import whole_file
from tvmpack.errors import InputError
from tvmpack.layers.record import read_record
from tvmpack.loader import samples
from tvmpack.loader.function import Watched
from tvmpack.loader.library import Library

VERSION = 1
_MAGIC = "tvmpack recording"
_LONGEST_LINE = 4096
_CUT_SHORT = "the recording ends here: the run crashed, or the file is cut short"


@dataclass(frozen=True)
class Recording:
    target: str
    entry: str
    inputs: list[NDArray[Any]]
    run: Watched


def record_run(library: Library, name: str, inputs: Mapping[str, NDArray[Any]]) -> Recording:
    signature = library[name].resolve(inputs)
    read_record(library.bundle, signature.name)
    ordered = [inputs[info.name] for info in signature.inputs]
    target = str(library.bundle.manifest["target"].get("name"))
    return Recording(target, signature.name, ordered, library[signature.name].watch(ordered))


def write_recording(path: Path, recording: Recording) -> None:
    run = recording.run
    arrays = [
        *(("input", array) for array in recording.inputs),
        *((f"layer {index} {run.build}", array) for index, array in run.layers.items()),
        *(("output", array) for array in run.outputs),
    ]
    with whole_file.writing(path) as file:
        head = f"{_MAGIC} {VERSION}\ntarget {recording.target}\nentry {recording.entry}\n"
        file.write(head.encode())
        for line, array in arrays:
            file.write(f"{line}\n".encode())
            np.save(file, array, allow_pickle=False)
        file.write(f"failed\n{run.error}".encode() if run.error else b"end\n")


def read_recording(path: Path) -> Recording:
    try:
        with path.open("rb") as file:
            return _read(file, path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def _line(file: IO[bytes]) -> str:
    return file.readline(_LONGEST_LINE).decode(errors="replace").removesuffix("\n")


def _read(file: IO[bytes], path: Path) -> Recording:
    magic, _, version = _line(file).rpartition(" ")
    if magic != _MAGIC or not version.isdecimal():
        remedy = 'Write one with "tvmpack run --record", and copy it as a binary file.'
        raise InputError(f"{path} is not a recording", remedy=remedy)
    if int(version) > VERSION:
        message = f"{path} has format version {version}; this tvmpack reads up to {VERSION}"
        raise InputError(message, remedy="Upgrade tvmpack.")
    target, entry = _line(file).removeprefix("target "), _line(file).removeprefix("entry ")
    recording = Recording(target, entry, [], run := Watched())
    try:
        while (words := _line(file).split()) != ["end"]:
            match words:
                case ["input"]:
                    recording.inputs.append(_array(file))
                case ["layer", index, build]:
                    run.layers[int(index)], run.build = _array(file), build
                case ["output"]:
                    run.outputs.append(_array(file))
                case ["failed"]:
                    run.error = file.read(_LONGEST_LINE).decode(errors="replace") or "it failed"
                    break
                case _:
                    raise ValueError
    except Exception:  # NumPy's parser of headers raises many types
        if file.read(1):
            raise InputError(f"{path} is damaged", remedy="Copy or record it again.") from None
        run.error = _CUT_SHORT
    return recording


def _array(file: IO[bytes]) -> NDArray[Any]:
    return samples.in_native_type(np.lib.format.read_array(file, allow_pickle=False))
