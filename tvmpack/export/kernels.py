"""The folder kernels/: a file for each kernel, and the table through which model.c finds them."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

from tvmpack.emit import RUNTIME_FOLDER, c_text
from tvmpack.export.cpus import Cpu
from tvmpack.export.names import block_comment, described, first_calls, first_chains
from tvmpack.export.tree import FILES_FOLDER, Sources, Tree
from tvmpack.program import Call, DeviceCode, Program

# Each is included by the kernels that have its word. They include vectors.h.
_HEADERS = {"float16": "halves.h", "DOT_": "dots.h"}
_PARAMETERS = (
    "(const tp_memory *tensors, const int64_t *sizes, uint8_t *scratch,\n"
    "    int32_t *status, int64_t part, int64_t parts)"
)
_COPIED = """
// On NVIDIA's GPUs a copy in a chain*.cl file may run in its place. After changing this one, set
// USE_CHAINS to 0 in table.h."""
_USE_CHAINS = ("/* With 0, each call has a launch of its own. */", "#define USE_CHAINS 1", "")


def _own_calls(program: Program) -> list[Call]:
    calls = first_calls(program).values()
    return [call for call in calls if not call.vendor and not program.kernels[call.kernel].region]


def _heading(program: Program, call: Call, parameters: Sequence[str]) -> str:
    others = sum(c.kernel == call.kernel for entry in program.entries for c in entry.calls) - 1
    about = f"Computes {', '.join(call.nodes) or 'a copy'}."
    if others:
        about += f" {others} more {'calls use' if others > 1 else 'call uses'} it; see model.c."
    rows = [f"  {name:<6}{described(t)}" for name, t in zip(parameters, call.tensors, strict=True)]
    rows += [f"  size{i} {size}" for i, size in enumerate(call.sizes)]
    return block_comment([*textwrap.wrap(about, 94, break_long_words=False), "", *rows])


def _header(lines: Sequence[str]) -> list[str]:
    return ["#pragma once", "", '#include "support/device.h"', "", *lines]


def add_for_cpu(tree: Tree, program: Program, cpus: Sequence[Cpu]) -> None:
    calls, declarations = _own_calls(program), []
    tree.add("kernels/vectors.h", FILES_FOLDER / "cpu/vectors.h")
    for cpu in cpus:
        folder, suffix = (f"kernels/{cpu.name}", f"_{cpu.name}") if cpus[1:] else ("kernels", "")
        paths = []
        for call in calls:
            kernel = program.kernels[call.kernel]
            if kernel.routine:
                body = f"    tp_{kernel.routine}(tensors, sizes, scratch, status, part, parts);"
                headers = [_add_routines(tree)]
            else:
                body = cpu.bodies[call.kernel]
                headers = [name for word, name in _HEADERS.items() if word in body] or ["vectors.h"]
                for header in headers:
                    tree.add(f"kernels/{header}", FILES_FOLDER / "cpu" / header)
            inputs = [f"in{i}" for i in range(len(call.tensors) - kernel.outputs)]
            names = [*inputs, *(f"out{i}" for i in range(kernel.outputs))]
            lines = [_heading(program, call, names), *map('#include "kernels/{}"'.format, headers)]
            lines.append("")
            lines += [f"void {kernel.name}{suffix}{_PARAMETERS} {{", body, "}"]
            paths.append(tree.add(f"{folder}/{kernel.name}.c", lines))
            declarations.append(f"tp_kernel {kernel.name}{suffix};")
        tree.sources.append(Sources(f"kernels{suffix}", paths, cpu.flags))
    if cpus[1:]:
        options = ", ".join(f"name##_{cpu.name}" for cpu in cpus)
        declarations += ["", "/* The form of a kernel that suits this CPU. */"]
        declarations += [f"#define BEST(name) ((tp_kernel *[]){{{options}}})[tp_level(device)]"]
    tree.add("kernels/table.h", _header(declarations))


def _add_routines(tree: Tree) -> str:
    """The runtime's handwritten kernels, as one header. Returns its name."""
    folder = RUNTIME_FOLDER / "routines"
    texts = [path.read_text() for path in (folder / "routines.h", *sorted(folder.glob("*.c")))]
    tree.add("kernels/routines.h", ['#include <string.h>\n\n#include "vectors.h"\n', *texts])
    return "routines.h"


def _gpu_heading(program: Program, call: Call) -> str:
    return _heading(program, call, [f"t{i}" for i in range(len(call.tensors))])


def _add_table(
    tree: Tree, embedded: Sequence[str], rows: dict[str, str], settings: Sequence[str] = ()
) -> None:
    """`rows` has the fields after each function's name."""
    names = [f"    {name}," for name in rows] or ["    no_kernels"]
    tree.add(
        "kernels/table.h",
        _header([*settings, "/* Places in `tp_functions`. */", "enum {", *names, "};"]),
    )
    lines = ['#include "kernels/table.h"', '#include "support/embed.h"', "", *embedded, ""]
    lines.append("const tp_function tp_functions[] = {")
    lines += [f'    [{name}] = {{"{name}",\n        .{row}}},' for name, row in rows.items()] or [
        "    {0},"
    ]
    lines += ["};", "const int tp_function_count = TP_COUNT(tp_functions);"]
    tree.sources.append(Sources("table", [tree.add("kernels/table.c", lines)]))
    tree.add_support("embed.h")


def add_for_cuda(tree: Tree, program: Program, device: DeviceCode) -> None:
    tree.add("kernels/prelude.cuh", device.prelude)
    headers, rows, stems = dict(device.headers), {}, []

    def add_file(stem: str, names: Sequence[str], lines: Sequence[str], hopper: bool) -> None:
        path = tree.add(f"kernels/{stem}.cu", lines)
        (tree.hopper_kernels if hopper else tree.cuda_kernels).append(path)
        rows.update(dict.fromkeys(names, f"image = image_{stem}"))
        stems.append(stem)

    def includes(names: Sequence[str]) -> Iterator[str]:
        for name in names:
            tree.add(f"kernels/{name}.cuh", headers[name])
        return (f'#include "{name}.cuh"' for name in ("prelude", *names))

    for call in _own_calls(program):
        for hopper in (True, False):
            own = [device.functions[x.function] for x in call.launches if bool(x.views) == hopper]
            if own:
                lines = [_gpu_heading(program, call), *includes(own[0].headers), ""]
                lines.append("\n".join(function.source for function in own).rstrip())
                stem = program.kernels[call.kernel].name + "_sm90" * hopper
                add_file(stem, [function.name for function in own], lines, hopper)
    if tree.hopper_kernels:
        tree.macros["TP_VIEWS"] = 1
        add_file("strided", ["tp_pad_rows"], list(includes(["strided"])), hopper=False)
    _add_table(tree, [f'TP_EMBED(image_{s}, "kernels/{s}.fatbin");' for s in stems], rows)


def add_for_opencl(tree: Tree, program: Program, device: DeviceCode) -> None:
    prelude = tree.add("kernels/prelude.h", device.prelude)
    embedded = [f'TP_EMBED(prelude, "{prelude}");', "const char *const tp_prelude = prelude;", ""]
    chains = first_chains(program)
    chained = {call.kernel for calls in chains.values() for call in calls}
    headings = {
        number: block_comment(
            ["A chain of these kernels:", *(f"  {program.kernels[c.kernel].name}" for c in calls)]
        )
        for number, calls in chains.items()
    }
    for call in _own_calls(program):
        heading = _gpu_heading(program, call) + _COPIED * (call.kernel in chained)
        headings.update(dict.fromkeys((launch.function for launch in call.launches), heading))
    rows = {}
    for number, heading in sorted(headings.items()):
        function = device.functions[number]
        note = "// It is compiled after prelude.h"
        note += ", and on NVIDIA's GPUs alone." if function.needs_nvidia else "."
        path = tree.add(
            f"kernels/{function.name}.cl", [heading, note, "", function.source.rstrip()]
        )
        embedded.append(f"TP_EMBED(source_{function.name}, {c_text.string(path)});")
        flags = [name for name in ("needs_nvidia", "any_group") if getattr(function, name)]
        rows[function.name] = f"source = source_{function.name}"
        rows[function.name] += "".join(f", .{flag} = true" for flag in flags)
    _add_table(tree, embedded, rows, _USE_CHAINS if chains else ())
