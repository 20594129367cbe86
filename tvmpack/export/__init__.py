"""`tvmpack export`: one target as a source tree that builds without TVM or Python."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from tvmpack import licence, worker
from tvmpack.emit import RUNTIME_FOLDER, graph_json, params
from tvmpack.errors import InputError
from tvmpack.export import build_files, folder, host, kernels
from tvmpack.export.cpus import Cpu, distinct_cpus
from tvmpack.export.graph_text import graph_lines
from tvmpack.export.names import named_after_layers
from tvmpack.export.offloads import add_offloads
from tvmpack.export.readme import readme_lines
from tvmpack.export.tree import FILES_FOLDER, Sources, Tree
from tvmpack.job import Job
from tvmpack.program import Program, TuningUse


def export_job(
    job: Job, out: Path, force: bool = False, report: Callable[[str], None] = lambda step: None
) -> tuple[list[Path], TuningUse | None]:
    """Writes the tree into `out`, and returns its files and what it made of tuning records."""
    try:
        folder.check(out, force)
        program, bodies = worker.call("export_job", job, report=report)
        report("writing the tree")
        with tempfile.TemporaryDirectory(prefix="tvmpack-") as work:
            tree = _tree(job, named_after_layers(program), bodies, Path(work))
            folder.write(out, tree.files, force)
    except OSError as error:
        raise InputError(
            f'cannot export the target "{job.target_name}": {error.strerror or error}',
            where=str(error.filename or out),
            remedy="Check the folder's permissions and free space, or choose another with --out.",
        ) from error
    report("done")
    return [out / name for name in sorted(tree.files)], program.tuning


def _tree(job: Job, program: Program, bodies: Sequence[Sequence[str]], work: Path) -> Tree:
    tree = Tree(macros=host.limits(program))
    layout = params.write_params(program, work / "params")
    tree.add(job.files.params, work / "params")
    for entry in program.entries:
        tree.add(dict(job.files.graphs)[entry.name], graph_json.graph_text(program, entry, {}))
        tree.add(f"{entry.name}.graph.txt", graph_lines(program, entry, layout.offsets))

    cpus = [] if program.device else distinct_cpus(job.target.triple, program.levels, bodies)
    kind = program.device.language if program.device else "cpu"
    tree.add("main.c", FILES_FOLDER / "main.c")
    tree.add("model.h", host.header_lines(program))
    model = tree.add("model.c", host.source_lines(program, layout, cpus))
    tree.add_support("shapes.h", "shapes.c")
    names = ("device.h", "common.h", "common.c", f"{kind}/backend.h", f"{kind}/backend.c")
    tree.sources.append(Sources("host", [model, *tree.add_support(*names)]))
    tree.add("support/checksum.h", RUNTIME_FOLDER / "checksum.c")
    _add_backend(tree, program, cpus)
    if program.offloads:
        add_offloads(tree, job, program)

    macros = (f"#define {name} {value}" for name, value in tree.macros.items())
    tree.add("support/config.h", ["/* What this model asks of the other files here. */", *macros])
    tree.add("support/LICENSE", licence.file())
    tree.add("Makefile", build_files.makefile(job, tree))
    tree.add("CMakeLists.txt", build_files.cmake_lists(job, tree))
    tree.add("README.md", readme_lines(job, program))
    return tree


def _add_backend(tree: Tree, program: Program, cpus: Sequence[Cpu]) -> None:
    if not program.device:
        tree.add_support("cpu/threads.h")
        for name in ("pool", "float_mode"):
            tree.add(f"support/{name}.h", RUNTIME_FOLDER / f"{name}.c")
        kernels.add_for_cpu(tree, program, cpus)
    elif program.device.language == "opencl":
        tree.add_support("gpu_memory.h")
        kernels.add_for_opencl(tree, program, program.device)
    else:
        tree.add_support("gpu_memory.h", "cuda/driver.h")
        kernels.add_for_cuda(tree, program, program.device)
    for library in program.vendor_libraries:
        tree.add_support("cuda/vendors.h")
        for name in ("vendor", library):
            tree.add(f"support/{name}.h", RUNTIME_FOLDER / "cuda" / f"{name}.c")
        count = sum(bool(call.vendor) for entry in program.entries for call in entry.calls)
        tree.macros.update({"TP_VENDOR_CALLS": count, f"TP_{library.upper()}": 1})
