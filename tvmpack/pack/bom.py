"""A package's bill of materials, in CycloneDX's JSON."""

from __future__ import annotations

import json
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any

from tvmpack import licence
from tvmpack.pack.contents import BOM, Contents, Member

SPEC_VERSION = "1.6"
_TOOL_NAMES = {"tvm": "apache-tvm"}

Component = dict[str, Any]


def bill_of_materials(contents: Contents, folder: str = "") -> Member:
    """`folder` is where the package keeps the bundle's files."""
    report, manifest = contents.report, contents.bundle.manifest
    files = {member.name: _file(contents, member, folder) for member in contents.members}
    runtime = _component("library", "runtime", "tvmpack runtime", report["tools"].get("tvmpack"))
    runtime["description"] = f"Compiled into {manifest['library']}."
    runtime["licenses"] = [{"license": {"id": licence.IDENTIFIER}}]
    needed = list(_needed_of_device(report["needs"]))
    models = list(_models(report, manifest.get("built_from")))
    inside = list(_vendor_files(manifest.get("built_from")))
    vendors = [files[path.name] for path in contents.bundle.vendor_libraries]

    subject = _component("application", "package", contents.name, contents.version)
    subject["properties"] = _properties(
        target=report["target"]["name"],
        triple=report["target"]["triple"],
        glibc=report["needs"]["glibc"],
        macos=report["needs"]["macos"],
        cpus=" ".join(level["cpu"] for level in report["needs"]["cpus"]),
    )
    tools = [
        _component("application", "tool", _TOOL_NAMES.get(tool, tool), version)
        for tool, version in report["tools"].items()
        if version
    ]
    metadata: dict[str, Any] = {"tools": {"components": tools}, "component": subject}
    if contents.epoch is not None:
        time = datetime.fromtimestamp(contents.epoch, timezone.utc)
        metadata["timestamp"] = time.strftime("%Y-%m-%dT%H:%M:%SZ")
    body = {
        "metadata": metadata,
        "components": [*files.values(), runtime, *models, *inside, *needed],
        "dependencies": [
            _depends(subject, list(files.values())),
            _depends(files[manifest["library"]], [runtime, *models, *inside, *vendors, *needed]),
            _depends(files[manifest["params"]], models),
        ],
    }
    head = {
        "bomFormat": "CycloneDX",
        "specVersion": SPEC_VERSION,
        "serialNumber": uuid.uuid5(uuid.NAMESPACE_OID, json.dumps(body)).urn,
        "version": 1,
    }
    return Member.of(BOM, (json.dumps(head | body, indent=1) + "\n").encode())


def _component(kind: str, role: str, name: str, version: str | None = None) -> Component:
    component = {"type": kind, "bom-ref": f"{role}:{name}", "name": name}
    return component | ({"version": version} if version else {})


def _hashes(sha256: str) -> list[dict[str, str]]:
    return [{"alg": "SHA-256", "content": sha256}]


def _properties(**values: str | None) -> list[dict[str, str]]:
    return [{"name": f"tvmpack:{key}", "value": value} for key, value in values.items() if value]


def _depends(component: Component, others: list[Component]) -> dict[str, Any]:
    return {"ref": component["bom-ref"], "dependsOn": [other["bom-ref"] for other in others]}


def _file(contents: Contents, member: Member, folder: str) -> Component:
    bundle = contents.bundle
    libraries = [bundle.manifest["library"], *(path.name for path in bundle.vendor_libraries)]
    kind = "library" if member.name in libraries else "file"
    kind = "data" if member.name == bundle.manifest["params"] else kind
    hashes = _hashes(member.identity.sha256)
    return _component(kind, "file", folder + member.name) | {"hashes": hashes}


def _models(report: dict[str, Any], built_from: Any) -> Iterator[Component]:
    """One for each of the recipe's functions."""
    functions: dict[str, list[str]] = {}
    for name, entry in report["entries"].items():
        functions.setdefault(entry["function"], []).append(name)
    for function, entries in functions.items():
        try:
            digests = sorted({str(built_from["entries"][name]["source"]) for name in entries})
        except (LookupError, TypeError):  # older bundles do not say
            digests = []
        properties = _properties(entries=" ".join(entries), source=" ".join(digests))
        yield _component("machine-learning-model", "function", function) | {
            "properties": properties
        }


def _vendor_files(built_from: Any) -> Iterator[Component]:
    with suppress(LookupError, TypeError):  # older bundles do not say
        for number, file in enumerate(built_from["vendor_files"]):
            if re.fullmatch("[0-9a-f]{64}", file["sha256"]):
                yield _component("file", f"offload{number}", str(file["name"])) | {
                    "description": "Compiled or linked into the library.",
                    "hashes": _hashes(file["sha256"]),
                    "properties": _properties(offload=str(file["offload"])),
                }


def _needed_of_device(needs: dict[str, Any]) -> Iterator[Component]:
    on_gpu = needs["gpu"]["libraries"] if needs["gpu"] else []
    for name in dict.fromkeys([*needs["libraries"], *on_gpu]):
        library = _component("library", "device", name)
        yield library | {"description": "Not in the package: the device provides it."}
