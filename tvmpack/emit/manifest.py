"""The manifest: what a bundle holds and needs. It is data alone, and names no command."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from tvmpack import bounds, dims, shape_rules
from tvmpack.bundle import FORMAT_VERSION
from tvmpack.emit import layer_record, precision
from tvmpack.emit.needs import Needs
from tvmpack.integrity import Identity, identify
from tvmpack.job import Job
from tvmpack.program import DeviceCode, Entry, Program, Tensor


def manifest_text(
    job: Job,
    program: Program,
    folder: Path,
    compiler: str,
    needs: Needs,
    params: Identity,
    built_from: dict[str, Any],
) -> str:
    """`folder` holds the bundle's other files."""
    graphs = dict(job.files.graphs)
    asked = {spec.name: spec.precision for spec in job.entries}
    cuda = _cuda_code(program)
    written = [name for name in job.files.all if (folder / name).exists()]
    manifest = {
        "format_version": FORMAT_VERSION,
        "name": job.name,
        "library": job.files.library,
        "library_kind": "static" if job.static else "shared",
        # Drivers and vendors' code may have threads and handlers that outlive a handle.
        "may_unload": not (job.static or program.device or program.offloads),
        "import_library": job.files.import_library,
        "vendor_libraries": [name for name in job.files.vendor_libraries if name in written],
        "header": job.files.header,
        "params": job.files.params,
        "plan": job.files.plan,
        "target": {
            "name": job.target_name,
            "kind": job.gpu.kind if job.gpu else "llvm",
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
            "gpu": cuda and _gpu_needs(program, cuda),
            "opencl": _opencl_needs(program) if program.device and not cuda else None,
        },
        "entries": {
            e.name: _entry(program, e, graphs[e.name], asked[e.name]) for e in program.entries
        },
        "built_from": built_from,
        "kernels": len(program.kernels),
        "weights": len(program.weights),
        "tuning": program.tuning and asdict(program.tuning),
        "tools": {
            "tvmpack": _version("tvmpack"),
            "tvm": _version("apache-tvm"),
            "compiler": compiler,
            "gpu_compiler": cuda and _gpu_compiler(cuda),
        },
        "files": {
            name: (params if name == job.files.params else identify(folder / name))._asdict()
            for name in written
        },
    }
    return json.dumps(manifest, indent=1, ensure_ascii=False) + "\n"


def _entry(program: Program, entry: Entry, graph: str, asked: str) -> dict[str, Any]:
    cuda = _cuda_code(program)
    return {
        "function": entry.function,
        "graph": graph,
        "inputs": [_tensor(tensor) for tensor in entry.inputs],
        "outputs": [_tensor(tensor) for tensor in entry.outputs],
        "dims": {s.name: {"min": s.interval[0], "max": s.interval[1]} for s in entry.symbols},
        "measured_dims": {
            size.name: {"max": dims.shape_to_json([bounds.largest(size.dim)])[0]}
            for size in entry.measured
        },
        "calls": [program.kernels[call.kernel].name for call in entry.calls],
        "vendor_calls": Counter(filter(None, map(program.vendor_of, entry.calls))),
        "placement": entry.placement and asdict(entry.placement),
        "precision": precision.describe(program, entry, asked),
        "layers": layer_record.record(entry),
        "checks_indices": not any(program.kernels[call.kernel].foreign for call in entry.calls),
        "shape_rules": shape_rules.describe(entry),
        "cuda_graph": cuda and _graph_use(program, cuda, entry),
    }


def _version(package: str) -> str | None:
    """None for one that is not installed, as tvmpack is when it runs from a checkout."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _cuda_code(program: Program) -> DeviceCode | None:
    return program.device if program.device and program.device.language == "cuda" else None


def _opencl_needs(program: Program) -> dict[str, Any]:
    has_doubles = any("float64" in kernel.dtypes for kernel in program.kernels if not kernel.region)
    return {"version": "1.2", "extensions": ["cl_khr_fp64"] * has_doubles}


def _gpu_compiler(device: DeviceCode) -> str:
    return "{} {}.{}".format(device.compiler, *device.cuda_version)


def _gpu_needs(program: Program, device: DeviceCode) -> dict[str, Any]:
    return {
        "driver_cuda": "{}.{}".format(*max((device.cuda_version[0], 0), (11, 4))),
        "archs": sorted(f"sm_{image.architecture}" for image in device.images if not image.is_ptx),
        "ptx": next(f"compute_{image.architecture}" for image in device.images if image.is_ptx),
        "libraries": program.vendor_libraries,
    }


def _graph_use(program: Program, device: DeviceCode, entry: Entry) -> dict[str, Any]:
    """As the runtime decides it."""
    reason = None
    if uncaptured := program.uncaptured(entry):
        region = min(uncaptured, key=lambda region: region.on_device)
        why = 'has no "capture: true"' if region.on_device else "runs on the host"
        reason = f'the offload "{region.offload}" {why}, so its code must run at every call'
    elif entry.reads_back:
        reason = "it reads a size or a condition back from the GPU"
    elif len(entry.calls) < 2 and not any(map(program.vendor_of, entry.calls)):
        reason = "a single kernel starts sooner by itself"
    elif not device.cuda_graph:
        reason = 'the recipe has no "cuda_graph: true"; an option at open can still turn it on'
    return {"replayed": reason is None, "reason": reason}


def _tensor(tensor: Tensor) -> dict[str, Any]:
    return {"name": tensor.name, "dtype": tensor.dtype, "shape": dims.shape_to_json(tensor.shape)}
