"""Find the exact reference for an entry that rounds, and measure the bundle against it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tvmpack.arrays import converted
from tvmpack.dtypes import is_float
from tvmpack.errors import InputError
from tvmpack.job import EntrySpec, Job, OnnxSource
from tvmpack.loader.signatures import TensorInfo
from tvmpack.verify import references
from tvmpack.verify.accuracy import Accuracy, figures
from tvmpack.verify.estimate import Estimate
from tvmpack.verify.precision import rounding_of
from tvmpack.verify.trials import Trial

_CAUSES = {"bfloat16": "bf16", "float16": "fp16"}


def accuracy_of(
    job: Job,
    spec: EntrySpec,
    infos: Sequence[TensorInfo],
    trials: Sequence[Trial],
    reference: str,
    expected: Sequence[Sequence[Any]],
    original: Path | None,
) -> Iterator[Accuracy]:
    """Nothing for an exact entry. `expected` is what its own source gives for the trials."""
    halves = {half for row in expected for x in row if isinstance(x, Estimate) for half in x.halves}
    operands, is_quantised = rounding_of(job, spec.name).operands, references.is_quantised(spec)
    causes = [_CAUSES.get(operands, operands)] * bool(operands)
    causes += [f"{half} model" for half in sorted(halves)] + ["quantised"] * is_quantised
    usual = [i for i, trial in enumerate(trials) if not trial.is_daring]
    trials, expected = [trials[i] for i in usual], [expected[i] for i in usual]
    if original and (found := _run_original(spec, original, len(infos), trials)):
        reference, expected = original.name, found
    elif not causes:
        return
    elif is_quantised and not halves and (found := references.run_unrounded(spec, trials)):
        reference, expected = "its weights, with activations unrounded", found
    elif is_quantised:
        reference = f"{reference}, which is quantised too"
    if not trials or any(len(row) != len(infos) for row in expected):
        return
    for position, info in enumerate(infos):
        if is_float(info.dtype):
            results = [row[position] for row in expected]
            exact = [x.unrounded if isinstance(x, Estimate) else x for x in results]
            measured = figures([trial.outputs[position] for trial in trials], exact)
            yield Accuracy(job.target_name, spec.name, info.name, causes, reference, *measured)


def _run_original(
    spec: EntrySpec, path: Path, outputs: int, trials: Sequence[Trial]
) -> Sequence[Sequence[Any]]:
    """Nothing if it is another function's model."""
    from onnx import helper

    from tvmpack.model_files import onnx_file

    outline = onnx_file.read(path, weights=False)
    codes = {v.name: v.type.tensor_type.elem_type for v in onnx_file.real_inputs(outline)}
    if (
        not trials
        or codes.keys() != trials[0].inputs.keys()
        or len(outline.graph.output) != outputs
    ):
        return []
    types = {name: helper.tensor_dtype_to_np_dtype(code).name for name, code in codes.items()}
    fed = [
        replace(t, inputs={n: converted(a, types[n]) for n, a in t.inputs.items()}) for t in trials
    ]
    try:
        return references.run_reference(replace(spec, source=OnnxSource(path), places={}), fed)[1]
    except InputError as error:
        message = f'{path} cannot be run on the inputs of "{spec.name}"'
        remedy = "Give --original the model that this one was converted from."
        raise InputError(message, detail=error.detail, remedy=remedy) from None
