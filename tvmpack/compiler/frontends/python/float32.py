"""A user's module with float32 in the place of its 16-bit floats, to serve as a reference."""

from __future__ import annotations

import json
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tvmpack.dtypes import is_half

# A call that stands where a value is to be rounded, while the types around it change.
_MARK = "tvmpack_round_to_"


def halves_in(module: Any) -> set[str]:
    return {node["dtype"].partition("x")[0] for node in _half_types(_as_json(module))}


def in_float32(module: Any, stepwise: bool) -> Any:
    """Its casts still round. With `stepwise` so do its tensors, but not a sum's running total."""
    graph = _as_json(_map_tir(module, tirx.BufferStore, lambda store: _marked(store, stepwise)))
    for node in _half_types(graph):
        _, by, lanes = node["dtype"].partition("x")
        node["dtype"] = f"float32{by}{lanes}"
    for node in graph["nodes"]:
        if node["type"] == "ffi.Tensor":
            node["data"] = _widened_constant(graph, node)
    return _map_tir(tvm.ir.load_json(json.dumps(graph)), tvm.ir.Call, _unmarked)


def _as_json(value: Any) -> Any:
    return json.loads(tvm.ir.save_json(value))


def _half_types(graph: Any) -> list[dict[str, str]]:
    types = [node["data"] for node in graph["nodes"] if node["type"] == "ir.PrimType"]
    return [node for node in types if is_half(node["dtype"].partition("x")[0])]


def _widened_constant(graph: Any, node: Any) -> Any:
    values = tvm.ir.load_json(json.dumps({**graph, "root_index": 0, "nodes": [node]})).numpy()
    if not is_half(values.dtype.name):
        return node["data"]
    wide = _as_json(tvm.runtime.tensor(values.astype("float32")))
    return wide["nodes"][wide["root_index"]]["data"]


def _map_tir(module: Any, kind: type, change: Any) -> Any:
    result = module.clone()
    for name, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc):
            result[name] = tvm_ffi.structural_map(function, (kind, change))
    return result


def _marked(store: Any, stepwise: bool) -> Any:
    def mark(value: Any) -> Any:
        dtype = str(value.ty)
        rounds = isinstance(value, tirx.Cast) or (
            stepwise and not value.source.same_as(store.buffer)
        )
        return (
            tirx.call_pure_extern(dtype, _MARK + dtype, value)
            if rounds and is_half(dtype)
            else value
        )

    value = tvm_ffi.structural_map(store.value, ((tirx.Cast, tvm.ir.TensorLoad), mark))
    return tirx.BufferStore(store.buffer, value, store.indices)


def _unmarked(call: Any) -> Any:
    name = getattr(call.args[0], "value", None) if len(call.args) == 2 else None
    if not isinstance(name, str) or not name.startswith(_MARK):
        return call
    value = call.args[1]
    if name == f"{_MARK}float16":
        return tirx.Cast("float32", tirx.Cast("float16", value))
    # TVM would drop a cast to bfloat16 and back.
    bits, one, shift, bias = tirx.reinterpret("uint32", value), *map(_unsigned, (1, 16, 0x7FFF))
    nearest = (bits + bias + ((bits >> shift) & one)) >> shift << shift
    return tirx.reinterpret("float32", nearest)


def _unsigned(value: int) -> Any:
    return tirx.IntImm("uint32", value)
