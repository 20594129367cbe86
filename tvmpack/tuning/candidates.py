"""In the compiler's process: build trials as the entries of one bundle, which share its weights."""

from __future__ import annotations

import multiprocessing
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tvmpack import dims
from tvmpack.compiler import parent, tasks
from tvmpack.compiler.choices import Choices, Layers
from tvmpack.compiler.levels import Level, cpu_levels
from tvmpack.compiler.lower import ProgramBuilder
from tvmpack.compiler.tuned import kernel_signature, machine_names
from tvmpack.compiler.tvm_import import import_tvm
from tvmpack.errors import InputError, suggest
from tvmpack.job import Job, PythonSource
from tvmpack.program import Entry, Program, Weight
from tvmpack.toolchain.host import missing_features
from tvmpack.tuning.batch import CURRENT, Batch, Rejection, Site, Table, Trial, Variant
from tvmpack.tuning.linking import TrialLinker
from tvmpack.tuning.orders import Made, Order, Wish

# A kernel of the builder's, and the settings that are wanted of it.
_Key = tuple[int, tuple[tuple[str, str], ...]]
_SECONDS_FOR_A_KERNEL = 120


def serve(job: Job, cpu: str | None, is_here: bool, report: Callable[[str], None]) -> None:
    """Tells the parent which machine it builds for, and then fills its orders."""
    if not job.gpu or any(isinstance(entry.source, PythonSource) for entry in job.entries):
        import_tvm()
    workshop = _Workshop(job, cpu, is_here, report)
    made: object = workshop.machine
    while order := parent.ask("order", made):
        made = workshop.fill(order)


@dataclass(frozen=True)
class _Lowered:
    entries: tuple[Entry, ...]
    layers: list[Layers]


class _Workshop:
    def __init__(
        self, job: Job, cpu: str | None, is_here: bool, report: Callable[[str], None]
    ) -> None:
        self._job, self._report = job, report
        self._levels = [] if job.gpu else cpu_levels(job.target)
        self._measured = [_measured_level(self._levels, cpu, is_here)] if self._levels else []
        (self.machine,) = machine_names(job, self._measured)
        self._builder = ProgramBuilder(job, [level.needs for level in self._measured])
        self._linker = TrialLinker(job)
        self._schedule = tasks.back_end(job, Path(tempfile.mkdtemp()), lambda step: None)
        self._lowered: dict[str, _Lowered] = {}
        self._signatures: list[str] = []
        self._compiled: set[_Key] = set()

    def fill(self, order: Order) -> Made:
        wishes, rejections = list(order.wishes), list[Rejection]()
        for wish in wishes:
            self._lower(wish.layers)
        start = time.monotonic()
        fresh = [key for key in self._keys(wishes) if key not in self._compiled]
        if fresh:
            self._report(f"compiling {len(fresh)} kernels")
        try:
            program, objects, choices = self._compile(wishes)
        except Exception:  # a schedule may raise anything for a candidate
            faults = self._faults(fresh)
            if not faults or not faults.keys().isdisjoint(self._keys(wishes[: CURRENT + 1])):
                raise
            wishes, rejections = self._without(wishes, faults)
            program, objects, choices = self._compile(wishes)
        compiled = time.monotonic()
        program, trials = self._as_trials(program, wishes, choices)
        if order.folder:
            self._report("linking")
            self._linker.link(program, objects, order.folder)
        batch = Batch(self.machine, trials, rejections)
        return Made(batch, len(fresh), compiled - start, time.monotonic() - compiled)

    def _lower(self, layers: Table) -> _Lowered:
        """One builder takes them all, so that equal kernels and weights are kept once."""
        key = repr(sorted((name, sorted(own.items())) for name, own in layers.items() if own))
        if key not in self._lowered:
            self._report("lowering with other algorithms" if self._lowered else "lowering")
            suffix = f"__{len(self._lowered)}" * bool(self._lowered)
            specs = tuple(replace(spec, name=spec.name + suffix) for spec in self._job.entries)
            job = replace(self._job, entries=specs)
            found = tasks.lower(job, self._levels, self._builder, layers, lambda step: None)
            self._lowered[key] = _Lowered(self._builder.program().entries[-len(specs) :], found)
            self._signatures += map(kernel_signature, self._builder.bodies[len(self._signatures) :])
        return self._lowered[key]

    def _labels(self) -> list[str]:
        """The kernels' names without their numbers, which differ between builds."""
        return [kernel.name.rpartition("_")[0] for kernel in self._builder.program().kernels]

    def _key(self, wish: Wish, kernel: int) -> _Key:
        return kernel, tuple(sorted(wish.kernels.get(self._signatures[kernel], {}).items()))

    def _keys(self, wishes: Sequence[Wish]) -> list[_Key]:
        calls = ((w, c) for w in wishes for e in self._lower(w.layers).entries for c in e.calls)
        return list(dict.fromkeys(self._key(wish, call.kernel) for wish, call in calls))

    def _compile(self, wishes: Sequence[Wish]) -> tuple[Program, list[Path], dict[_Key, Choices]]:
        numbers = {key: number for number, key in enumerate(self._keys(wishes))}
        entries = [
            replace(
                entry,
                calls=tuple(
                    replace(call, kernel=numbers[self._key(wish, call.kernel)])
                    for call in entry.calls
                ),
            )
            for wish in wishes
            for entry in self._lower(wish.layers).entries
        ]
        program, objects, choices = self._scheduled(list(numbers), entries)
        return self._builder.with_regions(program), objects, choices

    def _scheduled(
        self, keys: Sequence[_Key], entries: Sequence[Entry]
    ) -> tuple[Program, list[Path], dict[_Key, Choices]]:
        whole = self._builder.program()
        kernels = [whole.kernels[number] for number, _ in keys]
        # A foreign kernel's name is a part of its key in the cache.
        named = (
            k if k.foreign else replace(k, name=f"{k.name}_{i}") for i, k in enumerate(kernels)
        )
        program = replace(whole, entries=tuple(entries), kernels=tuple(named))
        bodies = [self._builder.bodies[number] for number, _ in keys]
        choices = [Choices(dict(settings)) for _, settings in keys]
        with _time_limit(_SECONDS_FOR_A_KERNEL + 5 * len(keys)):
            program, objects = self._schedule(program, bodies, self._measured, [choices])
        self._compiled.update(keys)
        return program, objects, dict(zip(keys, choices, strict=True))

    def _faults(self, keys: Sequence[_Key]) -> dict[_Key, str]:
        """Those that do not compile, by halves. The cache keeps the others."""
        try:
            self._scheduled(keys, [])
        except Exception as error:
            if len(keys) > 1:
                half = len(keys) // 2
                return self._faults(keys[:half]) | self._faults(keys[half:])
            reason = str(error).partition("\n")[0] or type(error).__name__
            return dict.fromkeys(keys, f"it did not compile: {reason}")
        return {}

    def _without(
        self, wishes: Sequence[Wish], faults: Mapping[_Key, str]
    ) -> tuple[list[Wish], list[Rejection]]:
        kept, rejections, current = [], list[Rejection](), wishes[CURRENT]
        names = self._labels()
        for wish in wishes:
            own = [key for key in self._keys([wish]) if key in faults]
            if own and wish.layers != current.layers:
                varied = [s for s, taken in wish.layers.items() if taken != current.layers.get(s)]
                rejections += (
                    Rejection(s, s, dict(wish.layers[s]), faults[own[0]]) for s in varied
                )
                continue
            kernels = dict(wish.kernels)
            for key in own:
                signature = self._signatures[key[0]]
                rejections.append(Rejection(signature, names[key[0]], dict(key[1]), faults[key]))
                kernels[signature] = current.kernels.get(signature, {})
            kept.append(Wish(wish.layers, kernels))
        return kept, rejections

    def _as_trials(
        self, program: Program, wishes: Sequence[Wish], choices: Mapping[_Key, Choices]
    ) -> tuple[Program, list[Trial]]:
        """The program with each distinct entry once, and what each trial has in it."""
        entries, trials, scheduled = dict[Any, Entry](), list[Trial](), iter(program.entries)
        for number, wish in enumerate(wishes):
            trial = Trial({}, {}, [])
            for spec, layers in zip(
                self._job.entries, self._lower(wish.layers).layers, strict=True
            ):
                entry, name = next(scheduled), f"trial{len(entries)}"
                key = spec.name, tuple((call.kernel, call.tensors) for call in entry.calls)
                name = entries.setdefault(key, replace(entry, name=name, function=name)).name
                calls = [list(layer.calls) for layer in entry.layers]
                trial.entries[spec.name] = Variant(name, calls, spec.precision == "exact")
                self._add_sites(trial.sites, spec.name, entry, layers, list(choices.items()))
            before = trials[CURRENT].sites if number > CURRENT else {}
            trial.varied = [
                signature
                for signature, site in trial.sites.items()
                if site.settings != (before[signature].settings if signature in before else {})
            ]
            trials.append(trial)
        weights = self._weights(program, wishes)
        return replace(program, entries=tuple(entries.values()), weights=weights), trials

    def _add_sites(
        self,
        sites: dict[str, Site],
        name: str,
        entry: Entry,
        layers: Layers,
        kernels: Sequence[tuple[_Key, Choices]],
    ) -> None:
        names = self._labels()
        for position, call in enumerate(entry.calls):
            if call.kernel >= len(kernels):  # an offload's region, or a routine
                continue
            ((number, _), own), nodes = kernels[call.kernel], set(call.nodes)
            found = [("kernel", self._signatures[number], own)] + [
                ("layer", signature, choices)
                for signature, choices in layers.choices.items()
                if any(stage and stage <= nodes for stage in layers.nodes[signature])
            ]
            for kind, signature, choices in found:
                if signature and choices.offers:
                    site = sites.setdefault(signature, _site(kind, names[number], choices))
                    site.calls.setdefault(name, []).append(position)
                    site.work += dims.estimate(call.work)

    def _weights(self, program: Program, wishes: Sequence[Wish]) -> tuple[Weight, ...]:
        """Those of algorithms that have lost keep their numbers, but not their data."""

        def read(lowered: Sequence[_Lowered]) -> set[int]:
            tensors = (
                t for own in lowered for e in own.entries for c in e.calls for t in c.tensors
            )
            return {tensor.index for tensor in tensors if tensor.home == "weight"}

        unused = read(list(self._lowered.values())) - read([self._lower(w.layers) for w in wishes])
        return tuple(
            replace(weight, data=np.zeros(0, "uint8")) if number in unused else weight
            for number, weight in enumerate(program.weights)
        )


def _site(kind: str, note: str, choices: Choices) -> Site:
    offers = choices.offers.items()
    settings = {name: offer.taken for name, offer in offers if offer.taken != offer.options[0]}
    return Site(kind, note, settings, {n: o.options for n, o in offers})


def _measured_level(levels: Sequence[Level], cpu: str | None, is_here: bool) -> Level:
    """The one that is named, else that which this machine would run, else the most demanding."""
    by_name = {level.needs.cpu: level for level in levels}
    if cpu and cpu not in by_name:
        message = f'the target is not built for the CPU "{cpu}"'
        raise InputError(message, remedy=suggest(cpu, by_name, "target's CPUs"))
    runnable = [level for level in levels if is_here and not missing_features(level.needs.features)]
    return by_name[cpu] if cpu else (runnable or levels)[0]


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Ends the processes that compile, which then counts as a crash."""

    def end_them() -> None:
        for process in multiprocessing.active_children():
            process.kill()

    timer = threading.Timer(seconds, end_them)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
