"""The tree's README."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from tvmpack.emit import c_text
from tvmpack.export.build_files import compiler_for
from tvmpack.export.names import described
from tvmpack.job import Job
from tvmpack.program import Entry, Program

_NEEDS = {
    "cpu": "GCC or Clang",
    "cuda": "GCC or Clang, and the CUDA toolkit (12.1 or later for sm_90)",
    "opencl": "GCC or Clang, and OpenCL's headers and loader (`ocl-icd-opencl-dev` on Debian)",
}
_KERNELS = {
    "cpu": "C on vector types, which `vectors.h` explains",
    "cuda": "CUDA; of a kernel's functions, `model.c` takes the first that suits the call",
    "opencl": "OpenCL C; of a kernel's files, `model.c` takes the first that suits the device",
}


def readme_lines(job: Job, program: Program) -> Iterator[str]:
    kind, cc = job.gpu.kind if job.gpu else "cpu", compiler_for(job).cc
    device = {"cpu": "", "cuda": "CUDA on ", "opencl": "OpenCL on "}[kind]
    yield f"# {program.name}\n"
    yield f"A model as source code, for {device}{job.target.triple}. `tvmpack export` wrote it."
    yield f"Building it needs only {_NEEDS[kind]}."
    if job.toolchain.env_script:
        yield f"First source the SDK's `{_plain(job.toolchain.env_script.name)}`, which sets `CC`."
    elif cc:
        yield f"The compiler is `{_plain(cc)}`, unless you set `CC`."
    yield "\n```sh\nmake -j4        # or: cmake -B build && cmake --build build"
    yield from (_command(job, entry) for entry in program.entries)
    yield "```\n"
    yield "Each file holds a tensor's elements alone, in row-major order, as NumPy's `tofile`"
    yield "writes them. `./run --help` lists the options."
    if any(entry.symbols for entry in program.entries):
        yield "Sizes are worked out from the files' lengths; where several answers fit, add"
        yield "`--dim NAME=N`."
    yield "\n```"
    for entry in program.entries:
        yield entry.name
        yield from (f"  {t.home:<8}{_plain(described(t))}" for t in entry.inputs + entry.outputs)
    yield "```\n\n| file | what it is |\n| --- | --- |"
    yield "| `*.graph.txt`, `*.graph.json` | each entry's graph; nothing reads them |"
    yield "| `model.c` | each entry's buffers, and its calls in their order, with their arguments |"
    yield f"| `kernels/` | a file for each kernel, named after its layers: {_KERNELS[kind]} |"
    yield f"| `{_plain(job.files.params)}` | the weights, at the offsets that `model.c` names |"
    yield "| `main.c` | the example program; yours includes `model.h` and takes its place |"
    yield "| `support/` | memory and launches; `device.h` is the interface |"
    if program.offloads:
        yield "| `offloads/`, `vendor/` | the calls of the vendors' code, and copies of that code |"
    yield "\nChange any file, and run `make` again. A later export does not overwrite your changes"
    yield "without `--force`. `support/LICENSE` covers the code that comes from tvmpack."


def _plain(text: str) -> str:
    return "".join(c if c.isprintable() and c not in "`|" else "_" for c in text)


def _command(job: Job, entry: Entry) -> str:
    names = (c_text.identifier(t.name) or t.home for t in entry.inputs + entry.outputs)
    files = (f"{name}.bin" for name in c_text.distinct(names))
    return _plain(shlex.join(["./run", job.files.params, entry.name, *files]))
