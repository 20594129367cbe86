"""An entry's graph, in the format of TVM's classic graph executor."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tvmpack import dims
from tvmpack.emit import c_text
from tvmpack.program import Call, Entry, Program, Tensor

FORMAT_VERSION = 1


def node_key(call: Call) -> Call:
    """What decides the exported function of a node: its kernel and its tensors' types."""
    tensors = tuple(Tensor("", t.dtype, t.shape, "input", i) for i, t in enumerate(call.tensors))
    return replace(call, name="", nodes=(), tensors=tensors)


def classic_functions(program: Program) -> dict[Call, str]:
    """The exported function for each distinct node of the static entries."""
    if program.device:
        return {}
    calls = [call for entry in program.entries if not entry.symbols for call in entry.calls]
    keys = list(dict.fromkeys(map(node_key, calls)))
    names = (f"{program.name}_node_{program.kernels[key.kernel].name}" for key in keys)
    return dict(zip(keys, c_text.distinct(names), strict=True))


def graph_texts(program: Program) -> Iterator[tuple[str, str]]:
    """Each entry's name and graph."""
    functions = classic_functions(program)
    for entry in program.entries:
        yield entry.name, _graph_text(program, entry, {} if entry.symbols else functions)


def _graph_text(program: Program, entry: Entry, functions: dict[Call, str]) -> str:
    # One node for each weight, even if kernels see its bytes in different shapes.
    weights = {t.index: t for call in entry.calls for t in call.tensors if t.home == "weight"}
    arguments = [*entry.inputs, *weights.values()]
    nodes: list[dict[str, Any]] = [{"op": "null", "name": t.name, "inputs": []} for t in arguments]
    tensors = list(arguments)
    row_pointers = list(range(len(nodes) + 1))
    # The node and output that last wrote each place.
    writers = {(t.home, t.index): [i, 0, 0] for i, t in enumerate(arguments)}
    for call in entry.calls:
        kernel = program.kernels[call.kernel]
        reads, writes = call.tensors[: -kernel.outputs], call.tensors[-kernel.outputs :]
        attributes = {
            "func_name": functions.get(node_key(call), kernel.name),
            "num_inputs": str(len(reads)),
            "num_outputs": str(len(writes)),
            "flatten_data": "0",
        }
        inputs = [writers[t.home, t.index] for t in reads]
        writers.update({(t.home, t.index): [len(nodes), i, 0] for i, t in enumerate(writes)})
        nodes.append({"op": "tvm_op", "name": call.name, "attrs": attributes, "inputs": inputs})
        tensors += writes
        row_pointers.append(len(tensors))
    storage: dict[tuple[str, int], int] = {}
    storage_ids = [storage.setdefault((t.home, t.index), len(storage)) for t in tensors]
    shapes = [[size if isinstance(size, int) else -1 for size in t.shape] for t in tensors]
    graph = {
        "nodes": nodes,
        "arg_nodes": list(range(len(arguments))),
        "node_row_ptr": row_pointers,
        "heads": [writers[t.home, t.index] for t in entry.outputs],
        "attrs": {
            "dltype": ["list_str", [t.dtype for t in tensors]],
            "shape": ["list_shape", shapes],
            "storage_id": ["list_int", storage_ids],
        },
        # Last, because the classic parser stops reading here.
        "metadata": {
            "format_version": FORMAT_VERSION,
            "entry": entry.name,
            "static": not entry.symbols,
            "output_names": [t.name for t in entry.outputs],
            "shapes": [dims.shape_to_json(t.shape) for t in tensors],
            "source_nodes": [[] for _ in arguments] + [list(call.nodes) for call in entry.calls],
        },
    }
    return _layout(graph) + "\n"


def _layout(value: Any, depth: int = 0) -> str:
    """JSON with one node to a line."""
    indent = "\n" + " " * (depth + 1)
    if isinstance(value, dict) and depth < 2:
        items = [f"{indent}{json.dumps(key)}: {_layout(v, depth + 1)}" for key, v in value.items()]
        return "{" + ",".join(items) + indent[:-1] + "}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[" + ",".join(indent + _layout(v, depth + 1) for v in value) + indent[:-1] + "]"
    return json.dumps(value, ensure_ascii=False)
