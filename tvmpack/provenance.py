"""What a bundle was built from, so that `verify` can tell when its recipe has moved on."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from tvmpack.cache.files import file_digest
from tvmpack.job import EntrySpec, HubSource, Job, OnnxSource, PythonSource
from tvmpack.program import Program
from tvmpack.toolchain.binaries import is_archive


def describe(job: Job, program: Program) -> dict[str, Any]:
    """For the manifest. It holds no path, so that every checkout gives the same."""
    models = {entry.name: entry.model_digest for entry in program.entries}
    inside = list(_vendor_files(job, program))
    return {
        **({"vendor_files": inside} if inside else {}),
        "target": _target(job),
        "entries": {
            spec.name: {
                "source": models[spec.name]
                if isinstance(spec.source, OnnxSource | HubSource)
                else _digest(spec),
                **_settings(spec),
            }
            for spec in job.entries
        },
    }


def _vendor_files(job: Job, program: Program) -> Iterator[dict[str, str]]:
    """The offloads' sources and archives, which become part of the library."""
    for offload in (own for own in job.offloads if own.name in program.offloads):
        archives = [own.path for own in offload.libraries if own.path and is_archive(own.path)]
        for path in [*(source.path for source in offload.sources), *archives]:
            yield {"offload": offload.name, "name": path.name, "sha256": file_digest(path)}


def changes(job: Job, manifest: Mapping[str, Any]) -> Iterator[str]:
    """Each way in which the job is not what the bundle was built from. Old bundles do not say."""
    if not (recorded := manifest.get("built_from")):
        return
    for key, value in _target(job).items():
        if recorded["target"].get(key, value) != value:
            yield f"the target's {key}"
    digests: dict[str, str] = {}
    for spec in job.entries:
        before = recorded["entries"].get(spec.name, {})
        if before and repr(spec.source) not in digests:
            digests[repr(spec.source)] = _digest(spec)
        now = {"source": digests.get(repr(spec.source)), **_settings(spec)}
        yield from (f'the {key} of "{spec.name}"' for key in before if before[key] != now.get(key))


def _target(job: Job) -> dict[str, Any]:
    rules = [(r.chain, r.call.text) for offload in job.offloads for r in offload.rules]
    settings = {
        "triple": str(job.target.triple),
        "CPUs": [*job.target.cpus, *job.target.features],
        "GPU": job.gpu and [job.gpu.kind, *job.gpu.architectures, *job.gpu.libraries],
        "opt_level": job.opt_level,
        "offloads": _hashed(rules) if job.offloads else None,
    }
    return _as_stored(settings)


def _settings(spec: EntrySpec) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "inputs": dict(spec.inputs),
        "dims": dict(spec.dims),
        "precision": spec.precision,
    }
    if isinstance(spec.source, PythonSource):
        # Arguments may come from the environment, and are no business of the bundle's readers.
        settings |= {"callable": spec.source.callable, "args": _hashed(dict(spec.source.args))}
    return _as_stored(settings)


def _as_stored(settings: dict[str, Any]) -> dict[str, Any]:
    stored: dict[str, Any] = json.loads(json.dumps(settings))
    return stored


def _hashed(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _digest(spec: EntrySpec) -> str:
    if not isinstance(spec.source, OnnxSource | HubSource):
        return file_digest(spec.source.path)
    from tvmpack.model_files import onnx_file
    from tvmpack.model_files.onnx_identity import model_digest

    return model_digest(onnx_file.read_entry(spec))
