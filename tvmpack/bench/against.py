"""`bench --against`: find each peer its model, race it with the bundle, and compare results."""

from __future__ import annotations

import importlib.util
import math
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from tvmpack import worker
from tvmpack.bench.runtimes import PEERS, Terms, matched, open_bundle
from tvmpack.bench.sides import Side, SideError, race
from tvmpack.dtypes import is_half
from tvmpack.errors import InputError, TvmpackError, suggest
from tvmpack.job import EntrySpec, Job, OnnxSource, PythonSource, TorchSource
from tvmpack.loader.library import Library
from tvmpack.loader.samples import Arrays
from tvmpack.model_files import onnx_file
from tvmpack.plan_file import read_plan
from tvmpack.verify import onnx_halves, onnx_quantised
from tvmpack.verify.difference import TOLERANCES, relative_error, rms_error
from tvmpack.verify.entries import passes
from tvmpack.verify.precision import Rounding, rounding_in
from tvmpack.verify.trials import Trial

ROUNDS = 5
# Either side may be as far from the truth as `exact` allows.
EXACT_TOLERANCE = 2 * TOLERANCES["float32"]
# In 8 or 16 bits, runtimes round at different places. This is where `verify` cannot judge.
ROUNDED_TOLERANCE = 0.1


@dataclass(frozen=True)
class Agreement:
    difference: float | None  # None where shapes, infinities or NaN differ
    measure: str  # "largest" or "rms"
    tolerance: float
    agrees: bool
    verified: bool | None = None  # what `verify` says of our result, where that decides

    @property
    def is_near(self) -> bool:
        return self.difference is not None and self.difference <= self.tolerance


@dataclass(frozen=True)
class Race:
    entry: str
    peer: str
    version: str
    precision: str
    threads: int
    median_ms: float
    tvmpack_ms: float
    speed: float
    agreement: Agreement


@dataclass(frozen=True)
class NotRun:
    entry: str | None  # None for every entry
    peer: str
    reason: str


@dataclass(frozen=True)
class Outcome:
    races: list[Race] = field(default_factory=list)
    not_run: list[NotRun] = field(default_factory=list)


def parse_peers(text: str) -> list[str]:
    names = list(dict.fromkeys(name.strip() for name in text.split(",")))
    for name in names:
        if name not in PEERS:
            raise InputError(f'there is no peer "{name}"', remedy=suggest(name, PEERS, "peers"))
    return names


def compare(
    library: Library,
    cases: Mapping[str, Arrays],
    peers: Sequence[str],
    job: Job | None,
    models: Sequence[Path],
    seconds: float,
) -> Outcome:
    """`models` take the place of the job's own. It is an error if no peer could run."""
    if library.runner or library.bundle.is_static:
        remedy = 'Run "tvmpack bench" on the target\'s machine, with a shared library.'
        raise InputError("--against needs a bundle that this process can load", remedy=remedy)
    outcome, installed = Outcome(), [name for name in peers if importlib.util.find_spec(name)]
    for name in (name for name in peers if name not in installed):
        outcome.not_run.append(NotRun(None, name, f'it is not installed: "pip install {name}"'))
    for entry, inputs in cases.items() if installed else ():
        with ExitStack() as stack:
            work = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tvmpack-")))
            own = _source(job, entry)
            files, terms = [*models, *own], _terms(library, entry, inputs)
            sides = []
            for name in installed:
                try:
                    theirs = replace(terms, model=_model_for(name, files, work))
                    side = stack.enter_context(Side(name, partial(PEERS[name].open, theirs)))
                    sides.append(side.open())
                except TvmpackError as error:
                    outcome.not_run.append(NotRun(entry, name, _reason(error)))
            if sides:
                ours = stack.enter_context(Side("tvmpack", partial(open_bundle, terms, entry)))
                race([ours.open(), *sides], ROUNDS, seconds / ROUNDS)
                rounded = _holds_halves(library, entry) or any(map(rounds, files))
                verified = _verified(library, entry, terms, ours, files, own)
                for side in sides:
                    found = agreement(ours, side, rounded)
                    if verified is not None and PEERS[side.name].reads_onnx:
                        found = replace(found, agrees=verified, verified=verified)
                    outcome.races.append(_timed(entry, terms, ours, side, found))
    if not outcome.races:
        reasons = dict.fromkeys(f"{missing.peer}: {missing.reason}" for missing in outcome.not_run)
        raise InputError("no peer can run the model", detail="\n".join(reasons))
    return outcome


def agreement(ours: Side, theirs: Side, rounded: bool) -> Agreement:
    """`rounded` is for a model that has 8 or 16 bits in it, whatever the runtimes do."""
    rounded = rounded or {ours.precision, theirs.precision} != {"exact"}

    def distance(own: Any, other: Any) -> float:
        other = other.astype(own.dtype) if rounded else other
        largest = relative_error(own, other)
        if rounded and 0 < largest < math.inf:
            return rms_error(own, other)
        return largest

    pairs = zip(ours.outputs, theirs.outputs, strict=False)
    same_count = len(ours.outputs) == len(theirs.outputs)
    worst = max((distance(*pair) for pair in pairs), default=0) if same_count else math.inf
    measure, limit = ("rms", ROUNDED_TOLERANCE) if rounded else ("largest", EXACT_TOLERANCE)
    return Agreement(worst if math.isfinite(worst) else None, measure, limit, worst <= limit)


def rounds(model: Path) -> bool:
    """Whether it is an ONNX model with quantised or 16-bit tensors."""
    if _is_program(model):
        return False
    outline = onnx_file.read(model, weights=False)
    return bool(onnx_halves.halves_in(outline)) or onnx_quantised.is_quantised(outline)


def _holds_halves(library: Library, entry: str) -> bool:
    return any(is_half(t.dtype) for t in read_plan(library.bundle).entries[entry].tensors)


def _verified(
    library: Library,
    entry: str,
    terms: Terms,
    ours: Side,
    files: Sequence[Path],
    own: Sequence[Path],
) -> bool | None:
    """What `verify` says of our result, if the peers' ONNX model has 8 or 16 bits in it.

    A peer is no judge of those: it rounds elsewhere, and its sums of bytes may saturate.
    """
    model = next((file for file in files if not _is_program(file)), None)
    if model is None or not rounds(model):
        return None
    spec = EntrySpec(entry, entry, OnnxSource(model))
    rounding = Rounding() if terms.precision == "exact" else rounding_in(library.bundle, entry)
    try:
        declared = onnx_file.real_inputs(onnx_file.read(model, weights=False))
        names = matched(terms, [value.name for value in declared])
        trial = Trial(
            {name: terms.inputs[as_built] for name, as_built in names.items()}, ours.outputs
        )
        if passes(spec, library.signatures[entry].outputs, rounding, trial):
            return True
    except InputError:  # no reference can run it
        return None
    # Another file may be another conversion of the model, which need only be near.
    return False if model.resolve() in map(Path.resolve, own) else None


def _timed(entry: str, terms: Terms, ours: Side, theirs: Side, found: Agreement) -> Race:
    times = theirs.median * 1e3, ours.median * 1e3
    runtime = theirs.name, theirs.version, theirs.precision, terms.threads
    return Race(entry, *runtime, *times, times[0] / times[1], found)


def _reason(error: TvmpackError) -> str:
    if isinstance(error, SideError):
        return " ".join((error.detail or error.message).split())
    return " ".join(filter(None, [f"{error.message}.", error.remedy]))


def _terms(library: Library, entry: str, inputs: Arrays) -> Terms:
    manifest, infos = library.bundle.manifest, library.signatures[entry].inputs
    built = manifest.get("built_from", {}).get("entries", {}).get(entry, {})
    axes = ((info.name, axis, size) for info in infos for axis, size in enumerate(info.shape))
    return Terms(
        library.bundle.path,
        {info.name: inputs[info.name] for info in infos},
        library.threads,
        built.get("precision", "exact"),
        manifest["target"].get("kind", "llvm"),
        frozenset((name, axis) for name, axis, size in axes if isinstance(size, str)),
    )


def _source(job: Job | None, entry: str) -> list[Path]:
    spec = next((spec for spec in job.entries if spec.name == entry), None) if job else None
    if spec is None or isinstance(spec.source, PythonSource):
        return []
    if isinstance(spec.source, TorchSource):
        return [spec.source.path]
    return [onnx_file.locate(spec.source, spec.where)]


def _is_program(model: Path) -> bool:
    return model.suffix.lower() == ".pt2"


def _model_for(name: str, files: Sequence[Path], work: Path) -> Path:
    reads_onnx = PEERS[name].reads_onnx
    if fitting := [file for file in files if _is_program(file) != reads_onnx]:
        return fitting[0]
    if not reads_onnx or not files:
        kind = "an ONNX file" if reads_onnx else "a .pt2 file of torch.export"
        raise InputError(f"it needs the model as {kind}", remedy="Name one with --model.")
    translated = work / "model.onnx"
    if not translated.exists():
        worker.call("translate_torch", files[0], translated, "")
    return translated
