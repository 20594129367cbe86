"""What a recipe would build, as data for build systems and CI."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvmpack.emit.build_systems import system_libraries
from tvmpack.job import Job


def describe(jobs: Sequence[Job]) -> dict[str, Any]:
    return {
        "name": jobs[0].name,
        "entries": {entry.name: {"function": entry.function} for entry in jobs[0].entries},
        "targets": {job.target_name: _target(job) for job in jobs},
        "matrix": {"include": list(map(_matrix_row, jobs))},
    }


def _target(job: Job) -> dict[str, Any]:
    return {
        "triple": str(job.target.triple),
        "bundle": str(job.out),
        "files": [str(job.out / name) for name in job.files.all],
        "library": job.files.library,
        "library_kind": _library_kind(job),
        "import_library": job.files.import_library,
        "vendor_libraries": list(job.files.vendor_libraries),
        "system_libraries": system_libraries(job),
        "header": job.files.header,
        "params": job.files.params,
    }


def _matrix_row(job: Job) -> dict[str, Any]:
    """No paths, since another machine runs the job."""
    triple = job.target.triple
    return {
        "target": job.target_name,
        "triple": str(triple),
        "architecture": triple.architecture,
        "system": "android" if triple.abi == "android" else triple.system,
        "library_kind": _library_kind(job),
        "gpu": job.gpu is not None,
    }


def _library_kind(job: Job) -> str:
    return "static" if job.static else "shared"
