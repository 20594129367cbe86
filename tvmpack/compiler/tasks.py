"""What the worker can be asked to do. Each task's last argument reports its progress."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from tvmpack.compiler import dump, entry_cache, parent
from tvmpack.compiler.choices import Choices, Layers, Settings, for_layers
from tvmpack.compiler.frontends import import_entry
from tvmpack.compiler.ir.expr import start_series
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.steps import Foreign
from tvmpack.compiler.levels import Level, cpu_levels
from tvmpack.compiler.lower import ProgramBuilder
from tvmpack.compiler.offload import Placer
from tvmpack.compiler.offload.code import RegionCall
from tvmpack.compiler.tuned import Tuned
from tvmpack.emit import handover
from tvmpack.errors import CompileError, InputError, suggest
from tvmpack.job import EntrySpec, GpuTarget, Job
from tvmpack.program import Placement, Program, Region

Report = Callable[[str], None]
# Schedules a program's bodies for each level, with the choices for each level or for the GPU.
BackEnd = Callable[
    [Program, Sequence[Any], Sequence[Level], Sequence[Sequence[Choices]]],
    tuple[Program, list[Any]],
]

# Each task imports its own back end: TVM takes a second or two, and ONNX for a GPU needs none.


def compile_job(job: Job, work: Path, report: Report) -> tuple[Program, list[Path]]:
    """The program, and its kernels' object files in `work`."""
    program, objects = _translate(job, back_end(job, work, report), report)
    return handover.write(program, work) if parent.ask("takes params", None) else program, objects


def export_job(job: Job, report: Report) -> tuple[Program, list[list[str]]]:
    """The program, and for each level of CPU its kernels' bodies in C."""
    return _translate(job, back_end(job, None, report), report)


def dump_job(job: Job, work: Path, folder: Path, report: Report) -> None:
    """Compile it only for its stages, which go into `folder`."""
    dump.start(folder)
    if device := compile_job(job, work, report)[0].device:
        dump.device_code(device)


def _translate(job: Job, schedule: BackEnd, report: Report) -> tuple[Program, list[Any]]:
    levels = [] if job.gpu else cpu_levels(job.target)
    builder, tuned = ProgramBuilder(job, [level.needs for level in levels]), Tuned(job, levels)
    wanted = tuned.layers

    def alone(spec: EntrySpec) -> entry_cache.Model:
        own = ProgramBuilder(job, [])
        [layers] = lower(replace(job, entries=(spec,)), levels, own, wanted, report)
        return own.lowered(), layers

    models, layers = entry_cache.models(job, alone), []
    for is_model, specs in groupby(job.entries, lambda spec: spec.name in models):
        if not is_model:
            layers += lower(replace(job, entries=tuple(specs)), levels, builder, wanted, report)
        for lowered, own in (models[spec.name] for spec in specs if is_model):
            builder.add_lowered(lowered)
            layers.append(own)
    program, code = schedule(
        builder.program(), builder.bodies, levels, tuned.kernels(builder.bodies)
    )
    return tuned.noted(builder.with_regions(program), layers), code


def lower(
    job: Job,
    levels: Sequence[Level],
    builder: ProgramBuilder,
    wanted: Mapping[str, Settings],
    report: Report,
) -> list[Layers]:
    """Add the job's entries to `builder`. Gives the choices that the passes had in each."""
    from tvmpack.compiler.passes import optimise
    from tvmpack.compiler.passes.gpu import optimise_for_gpu

    found = []
    for spec, graph, placement in _graphs(job, report):
        report(f"optimising {spec.name}")
        with for_layers(wanted) as layers:
            for part in (graph, *graph.bodies):
                if job.gpu:
                    optimise_for_gpu(part, job.opt_level, job.gpu)
                else:
                    optimise(
                        part, job.opt_level, [level.machine for level in levels], spec.precision
                    )
        builder.add_entry(spec, graph, placement)
        found.append(layers)
    return found


def back_end(job: Job, work: Path | None, report: Report) -> BackEnd:
    """Without a folder for object files, it gives source code."""
    if job.gpu:
        return _gpu_back_end(job.gpu, work is None, report)
    if work is None:
        from tvmpack.compiler.c_printer import print_kernels

        return partial(print_kernels, report=report)
    from tvmpack.compiler.cpu_kernels import compile_kernels

    return partial(compile_kernels, work=work, report=report)


def _gpu_back_end(gpu: GpuTarget, source_only: bool, report: Report) -> BackEnd:
    from tvmpack.compiler.cuda import compile_kernels
    from tvmpack.compiler.cuda.cached import CachedCompiler
    from tvmpack.compiler.cuda.compilers import Compiler, find_compiler
    from tvmpack.compiler.cuda.source_only import SourceOnly
    from tvmpack.compiler.opencl import schedule_kernels

    # Before the models are read, so that a missing one is found at once.
    compiler: Compiler | None = None
    if gpu.kind == "cuda":
        compiler = SourceOnly() if source_only else CachedCompiler(find_compiler(gpu))

    def schedule(
        program: Program, bodies: Sequence[Any], _: object, choices: Sequence[Sequence[Choices]]
    ) -> tuple[Program, list[Any]]:
        if compiler:
            return compile_kernels(program, bodies, choices[0], gpu, compiler, report), []
        return schedule_kernels(program, bodies, choices[0], report), []

    return schedule


def check_job(job: Job, report: Report) -> list[Region]:
    """Returns what is offloaded, so that its C can be checked too."""
    if job.gpu and job.gpu.kind == "cuda":
        from tvmpack.compiler.cuda.compilers import find_compiler

        find_compiler(job.gpu)
    elif not job.gpu:
        cpu_levels(job.target)
    return [
        step.function.region
        for _, graph, _ in _graphs(job, report)
        for part in (graph, *graph.bodies)
        for step in part.steps
        if isinstance(step, Foreign) and isinstance(step.function, RegionCall)
    ]


def _graphs(job: Job, report: Report) -> Iterator[tuple[EntrySpec, Graph, Placement | None]]:
    placer = Placer(job) if job.offloads else None
    for spec in job.entries:
        report(f"importing {spec.name}")
        start_series(spec.name)
        graph = import_entry(replace(spec, on_gpu=bool(job.gpu)))
        graph.remove_dead_steps()
        dump.imported(spec.name, graph)
        placement = _place(placer, spec, graph) if placer else None
        if placer:
            dump.stage("offload", graph)
        foreign = [
            f"{origin.name} ({step.not_for_gpu})" if step.not_for_gpu else origin.name
            for step in graph.steps
            if type(step) is Foreign and not isinstance(step.function, RegionCall)
            for origin in step.origins
        ]
        if job.gpu and foreign:
            raise CompileError(
                f'"{spec.name}" has TIR that cannot be scheduled for a GPU: {", ".join(foreign)}',
                where=spec.where,
                remedy="Write it with plain loops, loads and stores, and bind no threads.",
            )
        yield spec, graph, placement
    if placer:
        placer.require_each_offload_used()


def _place(placer: Placer, spec: EntrySpec, graph: Graph) -> Placement:
    """In its branches and loops too."""
    whole = placer.place(spec, graph)
    for part in (placer.place(spec, body) for body in graph.bodies):
        first = whole.placed[-1].region + 1 if whole.placed else 0
        placed = tuple(replace(each, region=first + each.region) for each in part.placed)
        whole = Placement(
            whole.placed + placed, whole.declined + part.declined, whole.kept + part.kept
        )
    return whole


def run_unoptimised(spec: EntrySpec, cases: Any, report: Report) -> Any:
    """A Python function's outputs for each case, from TVM's own default pipeline."""
    from tvmpack.compiler.frontends.python.reference import run_reference

    report(f"running the reference for {spec.name}")
    return run_reference(spec, cases)


def translate_torch(source: Path, path: Path, where: str, report: Report) -> Any:
    from tvmpack.compiler.frontends.torch.translation import translate
    from tvmpack.model_files.torch_loading import silence

    silence()
    report(f"translating {source.name}")
    return translate(source, path, where)


def run_torch(spec: EntrySpec, feeds: Any, report: Report) -> Any:
    from tvmpack.model_files.torch_loading import silence
    from tvmpack.verify.torch_reference import run_reference

    silence()
    report(f"running the reference for {spec.name}")
    return run_reference(spec, feeds)


def use_layers(spec: EntrySpec, record: Any, action: str, arguments: Any, report: Report) -> Any:
    """`layers.replay.perform`, for a model that only this process may load."""
    from tvmpack.compiler.frontends import layered_model
    from tvmpack.layers.replay import perform

    report(f"running the reference for the layers of {spec.name}")
    return perform(layered_model(spec), spec, record, action, arguments)


def target_of_tag(tag: str, where: str, report: Report) -> dict[str, Any]:
    from tvm.target import Target, list_tags

    tags = list_tags()
    if tag not in tags:
        remedy = suggest(tag, map(str, tags), "tags")
        raise InputError(f'TVM has no target tag "{tag}"', where=where, remedy=remedy)
    # A tag's host has the derived "feature." keys too.
    options: dict[str, Any] = json.loads(
        str(Target(tag)),
        object_hook=lambda found: {k: v for k, v in found.items() if not k.startswith("feature.")},
    )
    return options
