"""An entry's layers, as the manifest lists them and as its C code shows them to a watcher."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from tvmpack import dims
from tvmpack.dims import Dim
from tvmpack.emit import c_text
from tvmpack.program import Entry, Layer, Tensor

RECORD_VERSION = 1


def record(entry: Entry) -> dict[str, Any]:
    content = {"model": entry.model_digest, "tensors": list(map(_described, entry.layers))}
    build = hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]
    return {"version": RECORD_VERSION, "build": build, **content}


def _described(layer: Layer) -> dict[str, Any]:
    return {
        "name": layer.name,
        "dtype": layer.dtype,
        "shape": dims.shape_to_json(layer.shape),
        "stored_dtype": (layer.stored or layer).dtype,
        "stored_order": layer.order,
        "nodes": dict(layer.nodes),
        "reads": layer.reads,
        "calls": layer.calls,
    }


def build_definitions(name: str, entry: Entry) -> Iterator[str]:
    """The C that names the build. It changes with the weights, so it is not in `show_function`."""
    if entry.layers:
        yield f'const char {_build_name(name, entry)}[] = "{record(entry)["build"]}";'


def _build_name(name: str, entry: Entry) -> str:
    return f"{name}_known_build_{entry.name}"


def show_function(name: str, entry: Entry) -> Iterator[str]:
    """It gives `tp_show` each layer's shape. It is apart, so that it costs a plain run nothing."""

    def sizes(values: tuple[Dim, ...]) -> str:
        return c_text.sizes(values, entry.sizes)

    if not entry.layers:
        return
    yield f"extern const char {_build_name(name, entry)}[];"
    yield "__attribute__((cold, noinline))"
    yield f"static int {_function_name(entry)}(tp_run *run, tp_shown shown) {{"
    yield "    TP_OPTIONAL const int64_t *d = run->d;"
    yield f"    shown.build = {_build_name(name, entry)};"
    yield "    switch (shown.index) {"
    for index, layer in enumerate(entry.layers):
        kind = f"(DLDataType){c_text.dl_type((layer.stored or layer).dtype)}, {len(layer.shape)}"
        yield f"    case {index}:"
        yield f"        return tp_show(run, &shown, {c_text.string(layer.name)}, {kind},"
        yield f"            {sizes(layer.shape)}, {sizes(_strides(layer))});"
    yield "    }\n    return 0;\n}\n"


def first_statements(entry: Entry) -> Iterator[str]:
    """Of the entry's function."""
    if not all(layer.stored for layer in entry.layers):
        yield f"    run->show = {_function_name(entry)};"


def watches(entry: Entry, pointer: Callable[[Tensor], str]) -> dict[int, list[str]]:
    """For each call, the statements that show the layers which it completes."""
    found: dict[int, list[str]] = {}
    for index, layer in enumerate(entry.layers):
        if layer.stored:
            statement = f"TP_WATCH({_function_name(entry)}, {index}, {pointer(layer.stored)});"
            found.setdefault(layer.after, []).append(statement)
    return found


def _function_name(entry: Entry) -> str:
    return f"tp_entry_show_{entry.name}"


def _strides(layer: Layer) -> tuple[Dim, ...]:
    """Empty for a row-major tensor."""
    order = layer.order or ()
    inner = [order[order.index(axis) + 1 :] for axis in range(len(order))]
    return tuple(dims.product(layer.shape[axis] for axis in axes) for axes in inner)
