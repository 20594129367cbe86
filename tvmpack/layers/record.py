"""An entry's layers, as its bundle's manifest lists them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tvmpack.bundle import Bundle
from tvmpack.dtypes import DTYPES
from tvmpack.emit.layer_record import RECORD_VERSION
from tvmpack.errors import COPY_AGAIN, BundleError
from tvmpack.plan_file import call_nodes

BUILD_AGAIN = 'Run "tvmpack build".'


@dataclass(frozen=True)
class Layer:
    name: str  # of its result, in the model
    dtype: str
    stored_dtype: str  # float32 for some 16-bit tensors
    nodes: dict[str, str]  # each one's operator, where it has a name
    reads: tuple[int, ...]  # the earlier layers whose results it takes
    calls: tuple[int, ...]


@dataclass(frozen=True)
class Record:
    build: str
    model: str  # a digest
    layers: tuple[Layer, ...]
    call_nodes: list[list[str]]


def read_record(bundle: Bundle, entry: str) -> Record:
    described = bundle.manifest["entries"].get(entry)
    if not isinstance(described, dict):
        message = f'{bundle.path} has no entry "{entry}"'
        raise BundleError(message, remedy='The recipe has changed: run "tvmpack build".')
    if "layers" not in described:
        message = f"{bundle.path} was built by an older tvmpack, and cannot show its layers"
        raise BundleError(message, remedy=BUILD_AGAIN)
    try:
        found, calls = described["layers"], len(described["calls"])
        if found["version"] > RECORD_VERSION:
            raise BundleError(
                f"{bundle.path} lists its layers in version {found['version']} of the format; "
                f"this tvmpack reads up to {RECORD_VERSION}",
                remedy="Upgrade tvmpack, or build the bundle again with this one.",
            )
        layers = tuple(_layer(item, i, calls) for i, item in enumerate(found["tensors"]))
        return Record(str(found["build"]), str(found["model"]), layers, call_nodes(bundle, entry))
    except (LookupError, TypeError, ValueError):
        message = f'the manifest of {bundle.path} has damaged "layers"'
        raise BundleError(message, remedy=COPY_AGAIN) from None


def _layer(item: Any, index: int, call_count: int) -> Layer:
    types = [item["dtype"], item["stored_dtype"]]
    if not set(types) <= DTYPES.keys():
        raise ValueError
    nodes = {str(name): str(op) for name, op in dict(item["nodes"]).items()}
    reads, calls = _positions(item["reads"], index), _positions(item["calls"], call_count)
    return Layer(str(item["name"]), types[0], types[1], nodes, reads, calls)


def _positions(items: Any, count: int) -> tuple[int, ...]:
    return tuple(range(count).index(item) for item in items)
