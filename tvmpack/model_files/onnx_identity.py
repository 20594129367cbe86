"""How a bundle identifies its ONNX model, and the nodes in it."""

from __future__ import annotations

import hashlib
import itertools

import onnx


def model_digest(model: onnx.ModelProto) -> str:
    """Of what it computes. In parts, since a whole model may be too large to serialise."""
    graph, digest = model.graph, hashlib.sha256()
    for part in itertools.chain(model.opset_import, model.functions, graph.node):
        digest.update(part.SerializeToString(deterministic=True))
    for tensor in graph.initializer:
        digest.update(repr((tensor.name, tensor.data_type, list(tensor.dims))).encode())
        digest.update(tensor.raw_data or tensor.SerializeToString(deterministic=True))
    digest.update(repr([value.name for value in (*graph.input, *graph.output)]).encode())
    return digest.hexdigest()


def node_name(proto: onnx.NodeProto, position: int) -> str:
    return proto.name or f"{proto.op_type}_{position}"
