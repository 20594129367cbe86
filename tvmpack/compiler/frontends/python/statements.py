"""Questions about, and changes to, a user's TIR function as a whole."""

from __future__ import annotations

import json
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx


class ReadsItsOutput(Exception):
    """Holds the name of a parameter that is both read and written."""


def nodes_of(root: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found


def written_params(function: Any) -> list[Any]:
    """The parameters that the function writes, in their order."""
    # Lowered first, so that a reduction's start comes before its update and views are resolved.
    passes = s_tir.transform
    module = passes.LowerInitBlock()(tvm.IRModule({"main": function}))
    written: set[str] = set()
    read: set[str] = set()
    for store in nodes_of(module["main"].body, tirx.BufferStore):
        read.update(load.source.name for load in nodes_of(store.value, tvm.ir.TensorLoad))
        name = store.buffer.name
        if name in read - written and any(p.name == name for p in function.params):
            raise ReadsItsOutput(name)
        written.add(name)
    for block in nodes_of(function.body, s_tir.SBlock):
        written.update(region.source.name for region in block.writes)
    return [param for param in function.params if param.name in written]


def with_element_alignment(function: Any) -> Any:
    """TVM assumes that tensors are aligned to 64 bytes; a caller's need not be."""
    graph = json.loads(tvm.ir.save_json(function))
    nodes = graph["nodes"]
    for param in nodes[nodes[graph["root_index"]]["data"]["params"]]["data"]:
        nodes[nodes[param]["data"]["ty"]]["data"]["data_alignment"] = 1
    return tvm.ir.load_json(json.dumps(graph))
