"""Have the reference compute each layer twice: from the run's own tensors, and from its own."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tvmpack import worker
from tvmpack.arrays import converted
from tvmpack.errors import BundleError, InputError
from tvmpack.job import EntrySpec, HubSource, OnnxSource
from tvmpack.layers.parts import Array, Model, Part, Rounds, Tensors
from tvmpack.layers.record import BUILD_AGAIN, Record
from tvmpack.verify.estimate import Estimate


@dataclass(frozen=True)
class Run:
    inputs: Sequence[Array]
    layers: Mapping[int, Array]  # in the model's types


@dataclass(frozen=True)
class Expected:
    """What one layer should give in one run. Without `own`, `reason` says why that is unknown."""

    own: Array | Estimate | None = None  # from the tensors that it really got
    whole: Array | None = None  # from the model's inputs
    reason: str = ""
    joins_next: bool = False  # the layers that read it are judged from before it
    spread: float | None = None  # the limit, where the reference has measured one


def expected(
    spec: EntrySpec, record: Record, runs: Sequence[Run], rounding: Collection[int]
) -> list[dict[int, Expected]]:
    """The products of the layers in `rounding` take their operands as bfloat16."""
    found: list[dict[int, Expected]] = _with_model(spec, record, "replay", runs, rounding)
    return found


def save_layer(
    spec: EntrySpec, record: Record, run: Run, index: int, ends: Collection[int], folder: Path
) -> tuple[dict[str, Any], dict[str, Array]]:
    """A recipe's settings for a model that leads from the layers `ends` to one, and its inputs."""
    settings, inputs = _with_model(spec, record, "save", run, index, ends, folder)
    return settings, inputs


def _with_model(spec: EntrySpec, record: Record, action: str, *arguments: Any) -> Any:
    if not isinstance(spec.source, OnnxSource | HubSource):
        return worker.call("use_layers", spec, record, action, arguments)
    from tvmpack.layers.onnx_parts import OnnxModel

    return perform(OnnxModel(spec), spec, record, action, arguments)


def perform(model: Model, spec: EntrySpec, record: Record, action: str, arguments: Any) -> Any:
    """In whichever process has the model."""
    if model.digest != record.model:
        message = f'the model of "{spec.name}" has changed since its bundle was built'
        raise BundleError(message, where=spec.where, remedy=BUILD_AGAIN)
    return (
        _replay(model, record, *arguments)
        if action == "replay"
        else _save(model, record, *arguments)
    )


def _replay(
    model: Model, record: Record, runs: Sequence[Run], rounding: Collection[int]
) -> list[dict[int, Expected]]:
    ours = [dict(zip(model.inputs, run.inputs, strict=True)) for run in runs]
    theirs = [dict(tensors) for tensors in ours]
    found: list[dict[int, Expected]] = [{} for _ in runs]
    for index, layer in enumerate(record.layers):
        reached = [number for number, run in enumerate(runs) if index in run.layers]
        if not reached:
            continue
        known = set.intersection(*(set(ours[number]) for number in reached))
        if layer.name in known:  # a copy into an output
            results = [Expected(ours[n][layer.name], theirs[n][layer.name]) for n in reached]
        else:
            cases = [(ours[n], theirs[n], runs[n].layers[index]) for n in reached]
            results = _computed(part := model.part(layer.name, known), cases)
            if index in rounding:
                results = _with_spreads(part, [ours[n] for n in reached], results)
        for number, result in zip(reached, results, strict=True):
            found[number][index], actual = result, runs[number].layers[index]
            ours[number].setdefault(layer.name, actual)
            whole = actual if result.whole is None else result.whole
            theirs[number].setdefault(layer.name, converted(whole, layer.dtype))
    return found


def _computed(part: Part, cases: Sequence[tuple[Tensors, Tensors, Array]]) -> list[Expected]:
    ours, theirs = ([{n: case[side][n] for n in part.inputs} for case in cases] for side in (0, 1))
    like = [case[2] for case in cases]
    try:
        results = part.run([*ours, *theirs], like * 2)
        pairs = zip(results[: len(cases)], results[len(cases) :], strict=True)
        return [Expected(own, _central(whole)) for own, whole in pairs]
    except InputError as error:
        if len(cases) > 1:
            return [_computed(part, [case])[0] for case in cases]
        problem = (error.detail or error.message).partition("\n")[0][:200]
    try:
        reason = f"the reference refuses the tensors that it got. {problem}"
        return [Expected(None, _central(whole), reason) for whole in part.run(theirs, like)]
    except InputError:
        return [Expected(reason=f"the reference cannot run it. {problem}")]


def _with_spreads(
    part: Part, tensors: Sequence[Tensors], results: list[Expected]
) -> list[Expected]:
    exact = [result.own for result in results if isinstance(result.own, np.ndarray)]
    if not isinstance(part, Rounds) or len(exact) < len(results):
        return results
    try:
        spreads = part.spreads([{n: each[n] for n in part.inputs} for each in tensors], exact)
    except InputError:
        return results
    return [replace(result, spread=x) for result, x in zip(results, spreads, strict=True)]


def _central(result: Array | Estimate) -> Array:
    return result.precise if isinstance(result, Estimate) else result


def _save(
    model: Model, record: Record, run: Run, index: int, ends: Collection[int], folder: Path
) -> tuple[dict[str, Any], dict[str, Array]]:
    name = record.layers[index].name
    known = {record.layers[end].name: run.layers[end] for end in sorted(ends, reverse=True)}
    known.pop(name, None)
    known.update(zip(model.inputs, run.inputs, strict=True))
    part = model.part(name, known)
    feed = {name: known[name] for name in part.inputs}
    settings = part.save(folder, feed, run.layers[index])
    return settings, dict(zip(part.saved_inputs, feed.values(), strict=True))
