"""Give a build its tuning records, and note what became of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tvmpack import tuning_records
from tvmpack.compiler.choices import Choices, Layers, Settings, signature
from tvmpack.compiler.ir.kernel import KernelBody
from tvmpack.compiler.levels import Level
from tvmpack.compiler.lower import GpuBody
from tvmpack.job import Job
from tvmpack.program import Program, TuningUse


def machine_names(job: Job, levels: Sequence[Level]) -> list[str]:
    """What records call each level of CPU, or the GPU."""
    if job.gpu:
        models = "+".join(f"sm_{number}" for number in sorted(job.gpu.architectures))
        return ["/".join(filter(None, [job.gpu.kind, models]))]
    features = "".join(sorted(job.target.features))
    return [f"{level.triple.architecture}/{level.needs.cpu}{features}" for level in levels]


def kernel_signature(body: Any) -> str:
    """Empty for a kernel that none of our schedules arranges."""
    kernel = body.kernel if isinstance(body, GpuBody) else body
    return signature(body) if isinstance(kernel, KernelBody) else ""


class Tuned:
    def __init__(self, job: Job, levels: Sequence[Level]) -> None:
        self._records = tuning_records.read(job.tuning) if job.tuning else None
        self._machines = machine_names(job, levels)
        self._tables = [self._records.of(name) if self._records else {} for name in self._machines]
        self._signatures: list[str] = []
        self._choices: list[list[Choices]] = []

    @property
    def layers(self) -> dict[str, Settings]:
        """All levels share the weights, so the most demanding one with a record decides."""
        every = (record for table in reversed(self._tables) for record in table.values())
        return {r.signature: dict(r.settings) for r in every if r.kind == "layer"}

    def kernels(self, bodies: Sequence[Any]) -> list[list[Choices]]:
        """For each level, each kernel's choices."""
        self._signatures = [kernel_signature(body) if self._records else "" for body in bodies]
        self._choices = [
            [Choices(dict(table[s].settings) if s in table else {}) for s in self._signatures]
            for table in self._tables
        ]
        return self._choices

    def noted(self, program: Program, layers: Iterable[Layers]) -> Program:
        """Once the kernels have been scheduled."""
        if self._records is None:
            return program
        tuned, untuned, warnings = 0, [], list(self._records.problems())
        for machine, table, own in zip(self._machines, self._tables, self._choices, strict=True):
            for kernel, key, choices in zip(program.kernels, self._signatures, own, strict=False):
                warnings += _refusals(f"the kernel {kernel.name}", choices)
                if key in table:
                    tuned += 1
                elif choices.offers:
                    untuned.append(kernel.name + f" ({machine})" * (len(self._machines) > 1))
        for key, choices in (item for entry in layers for item in entry.choices.items()):
            warnings += _refusals(f"the layer {key}", choices)
        if self._records.is_missing:
            warnings.append('the file does not exist yet; "tvmpack tune" writes it')
        others = Counter(m for m, _ in self._records.by_key if m not in self._machines)
        use = TuningUse(
            machines=tuple(self._machines),
            tuned=tuned,
            untuned=tuple(untuned),
            other_machines=dict(sorted(others.items())),
            warnings=tuple(dict.fromkeys(warnings)),
        )
        return replace(program, tuning=use)


def _refusals(what: str, choices: Choices) -> Iterator[str]:
    for name, option in choices.wanted.items():
        if name not in choices.offers or choices.offers[name].taken != option:
            yield f"skipped {name}={option} for {what}: this version has no such option there"
