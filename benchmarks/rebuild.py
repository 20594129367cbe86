"""What the cache, -j and a cluster give a build of ResNet-50. Each time is of the whole command."""

from __future__ import annotations

import compileall
import os
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import models
import onnx
import yaml
from common import print_heading, print_row

import tvmpack
from tvmpack.cache import LAYOUT
from tvmpack.cache.files import file_digest

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from servers import dask_cluster, s3_server, seaweed_server

ROUNDS = 3
_FOUR_TARGETS = {
    "v3": {"target": "llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64-v3"},
    "v4": {"target": "llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64-v4"},
    "a72": {"target": "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a72"},
    "v1": {"target": "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-v1"},
}
_SMALL = """from tvm import te
def small(n):
    x = te.placeholder((n,), "float32", "x")
    return [x, te.compute((n,), lambda i: x[i] * 2)]
"""


def _checkout(folder: Path, **keys: object) -> Path:
    # An installed package has its bytecode, which a checkout may not be allowed to write.
    compileall.compile_dir(Path(tvmpack.__file__).parent, quiet=1)
    folder.mkdir()
    shutil.copyfile(models.resnet50(), folder / "model.onnx")
    (folder / "small.py").write_text(_SMALL)
    recipe = {"name": "net", "functions": {"classify": {"model": "model.onnx"}}, **keys}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder


def _seconds(
    folder: Path, cache: Path, step: str, *options: object, env: dict[str, str] | None = None
) -> float:
    """`step` is what the build must report, so that a row measures what it says."""
    command = [sys.executable, "-m", "tvmpack", "build", "recipe.yaml", *map(str, options)]
    environment = {**os.environ, "TVMPACK_CACHE": str(cache), **(env or {})}
    start = time.perf_counter()
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if result.returncode or step not in result.stderr or "warning" in result.stderr:
        raise RuntimeError(f'expected "{step}" in:\n{result.stderr}')
    return seconds


def _retrain(path: Path) -> None:
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.raw_data = (onnx.numpy_helper.to_array(tensor) * 0.99).tobytes()
    onnx.save(model, path)


def rebuilds(folder: Path) -> None:
    work, rounds = _checkout(folder / "rebuilds"), range(ROUNDS)
    colds = [_seconds(work, cache := folder / f"cold-cache{n}", "compiling") for n in rounds]
    rows = {"an empty cache": colds}
    rows["nothing changed"] = [_seconds(work, cache, "up to date") for _ in rounds]

    remotes = {
        "a folder": (folder / "shared", nullcontext((None, None))),
        "moto's S3": ("s3://builds", s3_server("builds")),
    }
    if shutil.which("weed"):
        remotes["SeaweedFS's S3"] = "s3://builds", seaweed_server("builds", folder / "weed")
    for name, (url, server) in remotes.items():
        times = rows[f"a fresh checkout and cache, with a remote one in {name}"] = []
        with server as (_, s3):
            _seconds(work, cache, "up to date", "--remote-cache", url, env=s3)
            for _ in rounds:
                fresh, step = _checkout(folder / "fresh"), "from the remote cache"
                times.append(_seconds(fresh, fresh / "cache", step, "--remote-cache", url, env=s3))
                shutil.rmtree(fresh)

    rows["new weights"], rows["one small function added"] = [], []
    for _ in rounds:
        _retrain(work / "model.onnx")
        rows["new weights"].append(_seconds(work, cache, "importing classify"))
    recipe = yaml.safe_load((work / "recipe.yaml").read_text())
    for n in rounds:
        recipe["functions"]["small"] = {"python": "small.py:small", "args": {"n": 100 + n}}
        (work / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        rows["one small function added"].append(_seconds(work, cache, "compiling 1 kernels"))
    print_heading("ResNet-50 with", "seconds", "share of the cold build")
    for name, times in rows.items():
        seconds = statistics.median(times)
        print_row(name, f"{seconds:.2f}", f"{seconds / statistics.median(colds):.1%}")


def cores(folder: Path) -> None:
    work, cache = _checkout(folder / "cores", targets=_FOUR_TARGETS), folder / "cores-cache"
    # Both sides find the stubs of libc there, and nothing else.
    small = "functions={small: {python: 'small.py:small', args: {n: 1}}}"
    _seconds(work, cache, "done", "--set", small, "--only", "v3", "--only", "a72")
    times = []
    for count in (1, 2):
        shutil.rmtree(cache / LAYOUT)
        times.append(_seconds(work, cache, "compiling", "-j", count))
    print_heading("four targets: -j 1, s", "-j 2, s", "speed")
    print_row(*(f"{seconds:.1f}" for seconds in times), f"{times[0] / times[1]:.2f}×")


def same_bytes(folder: Path) -> None:
    """Each build has an empty cache."""
    first, second, third = (_checkout(folder / name) for name in ("here", "else where", "dask"))
    other = {"TZ": "Asia/Tokyo", "LC_ALL": "POSIX", "PYTHONHASHSEED": "7"}
    times = [_seconds(first, first / "cache", "compiling")]
    times.append(_seconds(second, second / "cache", "compiling", "-j", 1, env=other))
    with dask_cluster(folder / "cluster", [{}, {}]) as (address, _):
        times.append(_seconds(third, third / "cache", "building on", "--cluster", address))
    digests = [
        {path.name: file_digest(path) for path in (place / "dist/native").iterdir()}
        for place in (first, second, third)
    ]
    print_heading("build", "seconds", "files", "with the first one's SHA-256")
    names = ("here", "another folder, time zone, locale, hash seed and -j", "on Dask")
    for name, seconds, own in zip(names, times, digests, strict=True):
        print_row(name, f"{seconds:.1f}", len(own), len(own.items() & digests[0].items()))
