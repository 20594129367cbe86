"""A GPU's limits: the rates of a large matrix product and of a long sum of two vectors."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from tvmpack.arrays import converted
from tvmpack.bench.limits import Limits
from tvmpack.builder import build_job
from tvmpack.bundle import Bundle
from tvmpack.job import Job
from tvmpack.loader.library import Library
from tvmpack.loader.samples import Arrays
from tvmpack.recipe import load_jobs
from tvmpack.runners import open_library

_TYPES = {"float32": "float", "tf32": "float", "float16": "float16", "bfloat16": "bfloat16"}
_TYPES |= {"float64": "double", "integer": "int32"}
_SIDES = [64, 256, 1024, 2048, 4096]
_LENGTHS = [1 << shift for shift in range(14, 26, 2)]
# Sizes grow until a call takes this long, which spares a slow device the large ones.
_ENOUGH_SECONDS = 0.03


def of_gpu(
    bundle: Bundle, types: Collection[str], runner: Sequence[str], job: Job | None
) -> Limits:
    products = sorted(set(types) & set(_TYPES))
    random = np.random.default_rng(0)

    def inputs(entry: str, *shape: int) -> Arrays:
        dtype = library.signatures[entry].inputs[0].dtype
        return dict.fromkeys("ab", converted(random.standard_normal(shape, "float32"), dtype))

    def product_rate(name: str) -> float:
        timed = _times(library, f"of_{name}", _SIDES, lambda n: inputs(f"of_{name}", n, n))
        return max(2 * side**3 / seconds for side, seconds in timed.items())

    with tempfile.TemporaryDirectory(prefix="tvmpack-") as work:
        probe = _probe(bundle, products, Path(work))
        probe = replace(probe, toolchain=job.toolchain, folder=job.folder) if job else probe
        build_job(probe, lambda step: None)
        with open_library(probe.out, None, runner, probe) as library:
            sums = _times(library, "add", _LENGTHS, lambda n: inputs("add", n))
            rates = {name: product_rate(name) for name in products}
    return Limits(rates, {12 * length: 12 * length / seconds for length, seconds in sums.items()})


def _times(
    library: Library, entry: str, sizes: Sequence[int], inputs: Callable[[int], Arrays]
) -> dict[int, float]:
    """The kernels' alone, without the copies to and from the device."""
    found = {}
    for size in sizes:
        timed = library[entry].time(inputs(size), 0, kernels=True)
        found[size] = max(sum(map(min, timed.calls.values())), 1e-9)
        if min(timed.runs) > _ENOUGH_SECONDS:
            break
    return found


def _probe(bundle: Bundle, products: Sequence[str], work: Path) -> Job:
    def function(name: str, graph: str, precision: str = "exact") -> dict[str, str]:
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> probe {graph}')
        onnx.save(model, work / f"{name}.onnx")
        return {"model": f"{name}.onnx", "precision": precision}

    functions = {"add": function("add", "(float[n] a, float[n] b) => (float[n] c) {c = Add(a, b)}")}
    for name in products:
        matrix = f"{_TYPES[name]}[n, n]"
        graph = f"({matrix} a, {matrix} b) => ({matrix} c) {{c = Gemm<transB = 1>(a, b)}}"
        functions[f"of_{name}"] = function(name, graph, "tf32" if name == "tf32" else "exact")
    target: dict[str, object] = {
        "target": "opencl",
        "target_host": f"llvm -mtriple={bundle.triple}",
    }
    if not bundle.is_for_opencl:
        target |= {"target": "cuda", "archs": bundle.manifest["needs"]["gpu"]["archs"]}
    recipe = work / "limits.yaml"
    recipe.write_text(json.dumps({"functions": functions, "targets": {"probe": target}}))
    return load_jobs(recipe)[0]
