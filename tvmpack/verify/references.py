"""Run an entry's source in something that shares no code with the compiler."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tvmpack import telemetry, worker
from tvmpack.errors import InputError
from tvmpack.job import EntrySpec, PythonSource, TorchSource
from tvmpack.verify.estimate import Estimate
from tvmpack.verify.trials import Results, Trial


def run_reference(
    spec: EntrySpec, trials: Sequence[Trial]
) -> tuple[str, Sequence[Results | Sequence[Estimate]]]:
    """The reference's name, and its outputs for each trial."""
    feeds = [trial.inputs for trial in trials]
    if isinstance(spec.source, PythonSource):
        plain = [(list(trial.inputs.values()), trial.outputs) for trial in trials]
        return "TVM, unscheduled", worker.call("run_unoptimised", spec, plain)
    if isinstance(spec.source, TorchSource):
        return "PyTorch", worker.call("run_torch", spec, feeds)
    from tvmpack.model_files import onnx_file
    from tvmpack.verify import onnx_halves, onnx_quantised

    where = spec.where
    path = onnx_file.locate(spec.source, where)
    outline = onnx_file.read(path, where, weights=False)
    has_halves, is_quantised = onnx_halves.halves_in(outline), onnx_quantised.is_quantised(outline)
    del outline
    if not has_halves and not is_quantised:
        return run_onnx(spec, path, feeds)
    model = _quantised_model(path, where) if is_quantised else onnx_file.read(path, where)
    if has_halves:
        return onnx_halves.estimates(model, feeds, partial(run_onnx, spec))
    return run_onnx(spec, model, feeds)


def _onnx_path(spec: EntrySpec) -> Path | None:
    if isinstance(spec.source, PythonSource | TorchSource):
        return None
    from tvmpack.model_files import onnx_file

    return onnx_file.locate(spec.source, spec.where)


def _outline(spec: EntrySpec) -> Any:
    """An ONNX model without its weights; None for other sources."""
    if (path := _onnx_path(spec)) is None:
        return None
    from tvmpack.model_files import onnx_file

    return onnx_file.read(path, spec.where, weights=False)


def is_quantised(spec: EntrySpec) -> bool:
    if (outline := _outline(spec)) is None:
        return False
    from tvmpack.verify import onnx_quantised

    return onnx_quantised.is_quantised(outline)


def takes_noise(spec: EntrySpec) -> bool:
    """Whether it is an ONNX model without 16-bit floats."""
    if (outline := _outline(spec)) is None:
        return False
    from tvmpack.verify import onnx_halves

    return not onnx_halves.halves_in(outline)


def run_with_noise(
    spec: EntrySpec, trials: Sequence[Trial], rounds_operands: bool
) -> list[list[Results]] | None:
    """Several right results for each trial, if the model is quantised or its products round."""
    quantised, path = is_quantised(spec), _onnx_path(spec)
    if not (path and (quantised or rounds_operands) and takes_noise(spec)):
        return None
    from tvmpack.verify import onnx_operands, onnx_quantised

    model = _quantised_model(path, spec.where)
    feeds: list[list[Any]] = [[trial.inputs] * onnx_operands.RUNS for trial in trials]
    if quantised:
        onnx_quantised.add_noise(model)
        feeds = [onnx_quantised.with_noise(trial.inputs) for trial in trials]
    if rounds_operands:
        onnx_operands.round_operands(model)
        feeds = list(map(onnx_operands.with_scales, feeds))
    results = iter(run_onnx(spec, model, [inputs for each in feeds for inputs in each])[1])
    return [[next(results) for _ in each] for each in feeds]


def run_unrounded(spec: EntrySpec, trials: Sequence[Trial]) -> Sequence[Results]:
    """A quantised model with its activations in float32. Nothing if that cannot be had."""
    from tvmpack.verify.onnx_unrounded import unround

    path = _onnx_path(spec)
    if path and unround(model := _quantised_model(path, spec.where)):
        with suppress(InputError):
            return run_onnx(spec, model, [trial.inputs for trial in trials])[1]
    return []


def _quantised_model(path: Path, where: str) -> Any:
    from tvmpack.model_files import onnx_file
    from tvmpack.model_files.onnx_functions import inline_functions
    from tvmpack.verify import onnx_quantised

    model = inline_functions(onnx_file.read(path, where))
    onnx_quantised.avoid_saturation(model)
    return model


def run_onnx(spec: EntrySpec, model: Any, feeds: Sequence[Any]) -> tuple[str, list[Results]]:
    """`model` is a path or a `ModelProto`."""
    from tvmpack.model_files import onnx_file

    onnxruntime = telemetry.onnxruntime()
    where, on_disk = spec.where, isinstance(model, Path)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        source = model if on_disk else model.SerializeToString()
        session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        return "ONNX Runtime", [session.run(None, inputs) for inputs in feeds]
    except Exception as error:  # its exceptions share no other base
        refusal = str(error).strip()[:500]
    from onnx.reference import ReferenceEvaluator

    model = onnx_file.read(model, where) if on_disk else model
    try:
        evaluator = ReferenceEvaluator(model)
        runs = [evaluator.run(None, inputs) for inputs in feeds]
    except Exception:
        message = f'no reference can run the model of "{spec.name}"'
        raise InputError(message, where=where, detail=f"ONNX Runtime says: {refusal}") from None
    return "ONNX's reference", [[np.asarray(array) for array in run] for run in runs]
