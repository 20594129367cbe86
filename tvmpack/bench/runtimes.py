"""Open a model in tvmpack or in a peer, on equal terms, inside the process of a `Side`."""

from __future__ import annotations

import math
import time
import timeit
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import numpy as np

import tvmpack
from tvmpack import telemetry
from tvmpack.bench.sides import Opened
from tvmpack.errors import InputError
from tvmpack.loader.samples import Arrays

Run = Callable[[], Sequence[Any]]
# Until the threads of one session have stopped spinning.
_REST_SECONDS = 0.1


@dataclass(frozen=True)
class Terms:
    model: Path
    inputs: Arrays
    threads: int
    precision: str = "exact"  # as in a recipe
    device: str = "llvm"  # the kind of the bundle's target
    open_axes: frozenset[tuple[str, int]] = frozenset()  # which the bundle was not built for


def open_bundle(terms: Terms, entry: str) -> Opened:
    function = tvmpack.load(terms.model, terms.threads)[entry]

    def run() -> Sequence[Any]:
        result = function(terms.inputs)
        return result if isinstance(result, tuple) else [result]

    return Opened(run, "", terms.precision)


def open_onnxruntime(terms: Terms) -> Opened:
    from tvmpack.model_files import onnx_file

    runtime = telemetry.onnxruntime()
    provider: Any = {"llvm": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}.get(
        terms.device
    )
    if provider not in runtime.get_available_providers():
        raise InputError(f"this build of it has no provider for {terms.device}")
    precision = "tf32" if terms.device == "cuda" and terms.precision != "exact" else "exact"
    if terms.device == "cuda":
        provider = provider, {"use_tf32": int(precision == "tf32")}
    declared = onnx_file.real_inputs(onnx_file.read(terms.model, weights=False))
    names = matched(terms, [value.name for value in declared])
    feed, known = {theirs: terms.inputs[own] for theirs, own in names.items()}, dict[str, int]()
    for value, own in zip(declared, names.values(), strict=True):
        sizes = zip(onnx_file.declared_shape(value) or (), _built_shape(terms, own), strict=False)
        known |= {name: size for name, size in sizes if isinstance(name, str) and size >= 0}

    def opened(fixed: Mapping[str, int]) -> Run:
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = terms.threads, 4
        for name, size in fixed.items():
            options.add_free_dimension_override_by_name(name, size)
        session = runtime.InferenceSession(terms.model, options, providers=[provider])
        return partial(session.run, None, feed)

    # Knowing the sizes helps it with some models, and costs it a tenth with BERT's.
    run = _fastest([opened({}), opened(known)]) if known else opened({})
    return Opened(run, runtime.__version__, precision)


def _fastest(runs: Sequence[Run]) -> Run:
    """The first, unless another is clearly faster."""
    best = [math.inf] * len(runs)
    for _ in range(2):
        for number, run in enumerate(runs):
            time.sleep(_REST_SECONDS)
            best[number] = min(best[number], *timeit.repeat(run, number=1, repeat=2))
    best[0] *= 0.98
    return runs[best.index(min(best))]


_OPENVINO_TYPES = {"bf16": "bf16", "fp16": "f16"}


def open_openvino(terms: Terms) -> Opened:
    openvino = telemetry.openvino()
    core, device = openvino.Core(), {"llvm": "CPU", "opencl": "GPU"}.get(terms.device)
    if not any(name.partition(".")[0] == device for name in core.available_devices):
        raise InputError(f"it finds no device for {terms.device}")
    # Left alone, it computes in 16 bits where the hardware can, and quantises activations.
    wanted = _OPENVINO_TYPES.get(terms.precision, "f32")
    settings: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": wanted}
    if device == "CPU":
        settings |= {"INFERENCE_NUM_THREADS": terms.threads, "ENABLE_HYPER_THREADING": True}
        settings |= {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    model = core.read_model(terms.model)
    names = list(matched(terms, [port.any_name for port in model.inputs]).values())
    shapes = (openvino.PartialShape(_built_shape(terms, name)) for name in names)
    model.reshape(dict(enumerate(shapes)))
    compiled = core.compile_model(model, device, settings)
    used = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    if used not in (wanted, "f32"):
        raise InputError(f"it would compute in {used}, not in {wanted}")
    request, feed = compiled.create_infer_request(), [terms.inputs[name] for name in names]
    return Opened(
        lambda: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple(),
        openvino.__version__.partition("-")[0],
        "exact" if used == "f32" else terms.precision,
    )


def open_torch(terms: Terms) -> Opened:
    from tvmpack.model_files import torch_file, torch_loading
    from tvmpack.verify import torch_reference

    torch, archive = import_module("torch"), torch_file.read(terms.model)
    device = {"llvm": "cpu", "cuda": "cuda" * torch.cuda.is_available()}.get(terms.device)
    if not device:
        raise InputError(f"this build of it finds no device for {terms.device}")
    torch.set_num_threads(terms.threads)
    torch.set_grad_enabled(False)
    tf32 = device == "cuda" and terms.precision != "exact"
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    program = torch_loading.load(archive, "")
    names = matched(terms, list(archive.inputs))
    given = torch_reference.arguments(
        program, {name: terms.inputs[own] for name, own in names.items()}
    )
    if device == "cuda":
        program = import_module("torch.export.passes").move_to_device_pass(program, device)
    module, narrows = program.module(), device == "cpu" and terms.precision == "bf16"

    def moved(values: Sequence[Any], place: str) -> list[Any]:
        return [value.to(place) if torch.is_tensor(value) else value for value in values]

    def run() -> Sequence[Any]:
        with torch.autocast("cpu", enabled=narrows):
            results = torch_reference.arrays(moved(module(*moved(given, device)), "cpu"))
        return [np.asarray(r, "float32") if narrows and r.itemsize == 2 else r for r in results]

    precision = "bf16" if narrows else "tf32" if tf32 else "exact"
    return Opened(run, metadata.version("torch"), precision)


def matched(terms: Terms, names: Sequence[str]) -> dict[str, str]:
    """For each of a model's inputs, the bundle's: that of the same name, else of the same place."""
    if set(names) <= set(terms.inputs):
        return {name: name for name in names}
    if len(names) != len(terms.inputs):
        message = f"{terms.model.name} takes {', '.join(names)}, but the bundle takes"
        raise InputError(f"{message} {', '.join(terms.inputs)}")
    return dict(zip(names, terms.inputs, strict=True))


def _built_shape(terms: Terms, name: str) -> list[int]:
    """A peer is told all the sizes that our compiler knew."""
    sizes = enumerate(terms.inputs[name].shape)
    return [-1 if (name, axis) in terms.open_axes else size for axis, size in sizes]


@dataclass(frozen=True)
class Peer:
    title: str
    open: Callable[[Terms], Opened]
    reads_onnx: bool = True  # or else torch.export's programs


# By the names of their packages.
PEERS = {
    "onnxruntime": Peer("ONNX Runtime", open_onnxruntime),
    "openvino": Peer("OpenVINO", open_openvino),
    "torch": Peer("PyTorch", open_torch, reads_onnx=False),
}
