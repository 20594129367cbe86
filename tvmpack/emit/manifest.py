"""The manifest: what a bundle holds and needs. It is data alone, and names no command."""

from __future__ import annotations

import hashlib
import json
from importlib import metadata
from pathlib import Path
from typing import Any

from tvmpack import dims
from tvmpack.bundle import FORMAT_VERSION
from tvmpack.job import Job
from tvmpack.program import Entry, Program, Tensor
from tvmpack.toolchain.audit import Needs


def manifest_text(job: Job, program: Program, folder: Path, compiler: str, needs: Needs) -> str:
    """`folder` holds the bundle's other files."""
    graphs = dict(job.files.graphs)
    written = [name for name in job.files.all if (folder / name).exists()]
    manifest = {
        "format_version": FORMAT_VERSION,
        "name": job.name,
        "library": job.files.library,
        "library_kind": "static" if job.static else "shared",
        "import_library": job.files.import_library,
        "header": job.files.header,
        "params": job.files.params,
        "target": {
            "name": job.target_name,
            "kind": "llvm",
            "triple": str(job.target.triple),
            "opt_level": job.opt_level,
        },
        "needs": {
            "libraries": list(needs.libraries),
            "float_abi": needs.float_abi,
            "max_page_size": needs.page_size,
            "glibc": needs.glibc,
            "macos": needs.macos,
            "cpus": [{"cpu": lv.cpu, "features": list(lv.features)} for lv in program.levels],
        },
        "entries": {e.name: _entry(program, e, graphs[e.name]) for e in program.entries},
        "kernels": len(program.kernels),
        "weights": len(program.weights),
        "tools": {
            "tvmpack": metadata.version("tvmpack"),
            "tvm": metadata.version("apache-tvm"),
            "compiler": compiler,
        },
        "files": {name: _identity(folder / name) for name in written},
    }
    return json.dumps(manifest, indent=1, ensure_ascii=False) + "\n"


def _entry(program: Program, entry: Entry, graph: str) -> dict[str, Any]:
    return {
        "function": entry.function,
        "graph": graph,
        "inputs": [_tensor(tensor) for tensor in entry.inputs],
        "outputs": [_tensor(tensor) for tensor in entry.outputs],
        "dims": {s.name: {"min": s.interval[0], "max": s.interval[1]} for s in entry.symbols},
        "calls": [program.kernels[call.kernel].name for call in entry.calls],
    }


def _tensor(tensor: Tensor) -> dict[str, Any]:
    return {"name": tensor.name, "dtype": tensor.dtype, "shape": dims.shape_to_json(tensor.shape)}


def _identity(path: Path) -> dict[str, Any]:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return {"bytes": path.stat().st_size, "sha256": digest.hexdigest()}
