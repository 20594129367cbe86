"""CUDA bundles beside PyTorch. Run all the benchmarks, or those that are named."""

from __future__ import annotations

import argparse
import copy
import importlib.util
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gpu_models
import onnx
import torch
import yaml
from common import print_heading, print_row

import tvmpack

ROUNDS = 15
KERNELS = Path(__file__).parent.parent / "configs" / "bmm_cuda.yaml"
BMM_SIZES = [(12, 64), (1, 64), (5, 33), (7, 100), (12, 256), (3, 1001), (64, 16), (2, 4096)]
Call = Callable[[], Any]


def captured(call: Call, repeats: int = 1) -> Call:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        for _ in range(3):
            call()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            call()
    return graph.replay


def device_time(call: Call, count: int = 30) -> float:
    """The GPU is kept busy while the calls are enqueued, so that the host does not count."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(3_000_000)
    start.record()
    for _ in range(count):
        call()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) * 1e3 / count


def latency(call: Call, count: int = 100) -> float:
    """From the call in Python until its result is there."""
    start = time.perf_counter()
    for _ in range(count):
        call()
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / count


def call_time(call: Call, count: int = 500) -> float:
    """Of calls from Python that follow each other without waiting."""
    start = time.perf_counter()
    for _ in range(count):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / count


def medians(measure: Callable[[Call], float], sides: Sequence[Call]) -> list[float]:
    """In microseconds, over turns that alternate, after one that warms up."""
    turns = [[measure(side) for side in sides] for _ in range(ROUNDS + 1)]
    return [statistics.median(own) for own in zip(*turns[1:], strict=True)]


def cells(times: Sequence[float]) -> list[str]:
    return [f"{times[0]:.1f}", f"{times[1]:.1f}", f"{times[0] / times[1]:.2f}×"]


def error(actual: torch.Tensor, exact: torch.Tensor) -> float:
    return float((actual.double() - exact).abs().max() / exact.abs().max())


def write_recipe(models: dict[str, Path], name: str, libs: str = "", **settings: Any) -> Path:
    """Beside the models. Its one target has its name."""
    target = "cuda -arch=sm_{}{}".format(*torch.cuda.get_device_capability())
    settings["target"] = f"{target} -libs={libs}" if libs else target
    if not importlib.util.find_spec("ziglang"):
        settings["toolchain"] = "gcc"
    recipe = next(iter(models.values())).with_name(f"{name}.yaml")
    functions = {function: {"model": model.name} for function, model in models.items()}
    recipe.write_text(yaml.safe_dump({"functions": functions, "targets": {name: settings}}))
    return recipe


def build(model: Path, name: str, libs: str = "", **settings: Any) -> Path:
    return tvmpack.build(write_recipe({"model": model}, name, libs, **settings))[name].path


def save_onnx(graph: str, path: Path) -> Path:
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> {graph}'), path)
    return path


def batch_matmul(folder: Path, bundle: Path | None) -> None:
    library = tvmpack.load(bundle or tvmpack.build(KERNELS, out=folder / "bmm")["gpu"])
    print_heading(
        *("entry", "b", "k", "torch.bmm, µs", "tvmpack, µs", "speed"),
        *("from Python: torch.bmm, µs", "tvmpack, µs", "speed", "error, of PyTorch's"),
    )
    for suffix, dtype in (("", torch.float32), ("_half", torch.float16)):
        for entry, rows in (("bmm1", 2048), ("bmm2", 1024)):
            for b, k in BMM_SIZES:
                x, y = (torch.randn(b, n, k, dtype=dtype, device="cuda") for n in (rows, 512))
                outputs = [x.new_empty(b, rows, 512) for _ in range(2)]
                sides = [
                    partial(torch.bmm, x, y.mT, out=outputs[0]),
                    partial(library[entry + suffix], x, y, out=outputs[1]),
                ]
                device = [t / 10 for t in medians(device_time, [captured(s, 10) for s in sides])]
                wall = medians(partial(call_time, count=100), sides)
                theirs, ours = (error(out, x.double() @ y.double().mT) for out in outputs)
                print_row(
                    entry + suffix, b, k, *cells(device), *cells(wall), f"{ours / theirs:.2f}"
                )


def _tiny(folder: Path) -> Path:
    text = "g (float[n] x, float[n] y) => (float[n] z) {z = Add(x, y)}"
    return build(save_onnx(text, folder / "tiny.onnx"), "tiny")


def tiny_call(folder: Path) -> None:
    add = tvmpack.load(_tiny(folder))["model"]
    x, y, z = (torch.randn(64, device="cuda") for _ in range(3))
    print_heading("one addition of 64 elements", "torch.add, µs", "tvmpack, µs", "speed")
    sides = [lambda: torch.add(x, y, out=z), lambda: add(x, y, out=z)]
    print_row("into a given tensor", *cells(medians(call_time, sides)))
    sides = [lambda: torch.add(x, y), lambda: add(x, y)]
    print_row("into a new tensor", *cells(medians(call_time, sides)))


def graph_gain(folder: Path) -> None:
    network = gpu_models.click_through()
    bundle = build(network.export(folder / "unfused.onnx"), "unfused", opt_level=0)
    kernels = len(json.loads((bundle / "manifest.json").read_text())["entries"]["model"]["calls"])
    plain, replayed = (tvmpack.load(bundle, cuda_graph=on)["model"] for on in (False, True))
    inputs = [[x.cuda() for x in network.inputs] for _ in range(2)]
    same = torch.equal(plain(*inputs[0]), replayed(*inputs[0]))

    def moving(function: Any) -> None:
        inputs.reverse()
        function(*inputs[0])

    print_heading("inputs", "kernels", "latency, µs", "with cuda_graph, µs", "cut", "identical")
    for title, sides in (
        ("in place", [partial(f, *inputs[0]) for f in (plain, replayed)]),
        ("moved at each call", [partial(moving, f) for f in (plain, replayed)]),
    ):
        before, after = medians(latency, sides)
        print_row(
            title, kernels, f"{before:.0f}", f"{after:.0f}", f"{1 - after / before:.0%}", same
        )


def whole_models(folder: Path) -> None:
    print_heading(
        *("model", "precision", "-libs", "PyTorch, µs", "tvmpack, µs", "speed"),
        *("latency: PyTorch, µs", "tvmpack, µs", "speed", "error: PyTorch", "tvmpack"),
    )
    for title, make in (
        ("click-through", gpu_models.click_through),
        ("ResNet-50", gpu_models.resnet50),
        ("MiniLM", gpu_models.minilm),
    ):
        single = make().export(folder / f"{make.__name__}.onnx")
        half = make().export(folder / f"{make.__name__}_half.onnx", torch.float16)
        with ThreadPoolExecutor() as pool:
            bundles = {
                (precision, libs): pool.submit(
                    build,
                    half if precision == "float16" else single,
                    f"{make.__name__}_{precision}_{bool(libs)}",
                    libs,
                    cuda_graph=True,
                    precision="tf32" if precision == "tf32" else "exact",
                )
                for precision in ("float32", "tf32", "float16")
                for libs in ("", "cublas,cudnn")
            }
        network = make()
        for precision in ("float32", "tf32", "float16"):
            own = {libs: bundles[precision, libs].result() for libs in ("", "cublas,cudnn")}
            _compare_model(title, precision, in_pytorch(network, precision), own)


class Peer(NamedTuple):
    replay: Call
    inputs: list[torch.Tensor]
    result: torch.Tensor
    exact: torch.Tensor
    modules: list[Call]  # whose memory the graph reads


def in_pytorch(network: gpu_models.Network, precision: str) -> Peer:
    def prepared(dtype: torch.dtype) -> tuple[Any, list[torch.Tensor]]:
        inputs = [x.to("cuda", dtype if x.is_floating_point() else None) for x in network.inputs]
        return network.module.to("cuda", dtype), inputs

    module, inputs = prepared(torch.float64)
    exact = module(*inputs)
    module, inputs = prepared(torch.float16 if precision == "float16" else torch.float32)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    # PyTorch gets the faster of its two layouts.
    peers = []
    for layout in (torch.contiguous_format, torch.channels_last)[: 1 + (inputs[0].dim() == 4)]:
        given = [x.contiguous(memory_format=layout) if x.dim() == 4 else x for x in inputs]
        peers.append(partial(copy.deepcopy(module).to(memory_format=layout), *given))
    graphs = list(map(captured, peers))
    best = min(graphs, key=lambda graph: medians(device_time, [graph]))
    result = module(*inputs)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    return Peer(best, inputs, result, exact, peers)


def _compare_model(title: str, precision: str, peer: Peer, bundles: dict[str, Path]) -> None:
    for libs, bundle in bundles.items():
        function = tvmpack.load(bundle)["model"]
        result = function(*peer.inputs)
        sides = [peer.replay, partial(function, *peer.inputs, out=result)]
        times = [cell for how in (device_time, latency) for cell in cells(medians(how, sides))]
        errors = [f"{error(y, peer.exact):.0e}" for y in (peer.result, result)]
        print_row(title, precision, libs or "none", *times, *errors)


def memory(folder: Path) -> None:
    network = gpu_models.minilm()
    bundle = build(network.export(folder / "minilm.onnx"), "minilm", cuda_graph=True)
    inputs = [[x.cuda() for x in network.inputs] for _ in range(2)]
    out = torch.zeros(1, 128, 384, device="cuda")

    def used() -> int:
        torch.cuda.synchronize()
        return -int(torch.cuda.mem_get_info()[0])

    before, library = used(), tvmpack.load(bundle)
    function, sizes = library["model"], []
    for calls in (10, 100_000):
        for call in range(calls):
            function(*inputs[call % 2], out=out)
        sizes.append(used() - before)
    sizes = [(bundle / "minilm.params").stat().st_size, library.arena_bytes, *sizes]
    print_heading("MiniLM's weights, MB", "arena, MB", "used after 10 calls, MB", "100,000, MB")
    print_row(*(f"{size / 1e6:.1f}" for size in sizes))


def prepare_pytorch() -> None:
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="bmm|call|graph|models|memory")
    parser.add_argument("--bmm", type=Path, help=f"the bundle of {KERNELS.name}, if it is built")
    options = parser.parse_args()
    benchmarks = {
        "bmm": partial(batch_matmul, bundle=options.bmm),
        "call": tiny_call,
        "graph": graph_gain,
        "models": whole_models,
        "memory": memory,
    }
    if unknown := set(options.names) - set(benchmarks):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")
    prepare_pytorch()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.names or benchmarks:
            benchmarks[name](Path(folder))


if __name__ == "__main__":
    main()
