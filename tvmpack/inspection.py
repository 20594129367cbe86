"""What a bundle holds and needs, from its manifest alone, so that it may be for any machine."""

from __future__ import annotations

import os
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tvmpack.bundle import MANIFEST, Bundle
from tvmpack.errors import COPY_AGAIN, BundleError

OURS = "tvmpack"


class _Part(BaseModel):
    """Only the keys that are reported. Those with defaults are missing from older manifests."""

    model_config = ConfigDict(strict=True)


class _Target(_Part):
    name: str
    kind: str
    triple: str
    opt_level: int


class _Cpu(_Part):
    cpu: str
    features: list[str]


class _Gpu(_Part):
    driver_cuda: str
    archs: list[str]
    ptx: str
    libraries: list[str]


class _Opencl(_Part):
    version: str
    extensions: list[str]


class _Needs(_Part):
    libraries: list[str]
    glibc: str | None = None
    macos: str | None = None
    cpus: list[_Cpu]
    gpu: _Gpu | None = None
    opencl: _Opencl | None = None


class _Tensor(_Part):
    name: str
    dtype: str
    shape: list[int | str]


class _Range(_Part):
    min: int
    max: int


class _Bound(_Part):
    max: int | str


class _GraphUse(_Part):
    replayed: bool
    reason: str | None


class _Placed(_Part):
    offload: str
    rule: str
    region: int
    nodes: list[str]


class _Declined(_Part):
    offload: str
    rule: str
    node: str
    reason: str


class _Placement(_Part):
    placed: list[_Placed]
    declined: list[_Declined]
    kept: list[str]


class _Entry(_Part):
    function: str
    inputs: list[_Tensor]
    outputs: list[_Tensor]
    dims: dict[str, _Range]
    measured_dims: dict[str, _Bound] = {}
    calls: list[str]
    vendor_calls: dict[str, int] = {}
    placement: _Placement | None = None
    cuda_graph: _GraphUse | None = None


class _File(_Part):
    bytes: int = Field(ge=0, lt=1 << 63)


class _Manifest(_Part):
    name: str
    library_kind: str = "shared"
    target: _Target
    needs: _Needs
    entries: dict[str, _Entry]
    files: dict[str, _File]
    tools: dict[str, str | None]


def inspect(location: str | os.PathLike[str]) -> dict[str, Any]:
    """The report, as docs/commands.md describes it."""
    bundle = Bundle.open(location)
    try:
        manifest = _Manifest.model_validate(bundle.manifest)
    except ValidationError as error:
        first = error.errors()[0]
        raise BundleError(
            f"{bundle.path / MANIFEST} is damaged",
            detail=f"{'.'.join(map(str, first['loc']))}: {first['msg']}",
            remedy=COPY_AGAIN,
        ) from None
    return {
        "bundle": str(bundle.path),
        **manifest.model_dump(),
        "entries": {name: _describe(entry) for name, entry in manifest.entries.items()},
    }


def _describe(entry: _Entry) -> dict[str, Any]:
    ours = len(entry.calls) - sum(entry.vendor_calls.values())
    described = entry.model_dump(exclude={"calls", "vendor_calls"})
    return {**described, "calls": {OURS: ours, **entry.vendor_calls}}
