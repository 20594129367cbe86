"""The C file of each offload, and how the library's own source calls into it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from tvmpack import dims, placeholders
from tvmpack.dims import Symbol
from tvmpack.dtypes import itemsize
from tvmpack.emit import RUNTIME_FOLDER, c_text, header
from tvmpack.job import Offload, Snippet
from tvmpack.program import Call, Entry, Program, Region

# Compilers only warn of these, but the results would be wrong. Many vendors leave out `const`.
_STRICTNESS = """\
#pragma GCC diagnostic error "-Wimplicit-function-declaration"
#pragma GCC diagnostic error "-Wincompatible-pointer-types"
#pragma GCC diagnostic error "-Wint-conversion"
#pragma GCC diagnostic error "-Wpointer-sign"
#ifdef __clang__
#pragma clang diagnostic ignored "-Wincompatible-pointer-types-discards-qualifiers"
#else
#pragma GCC diagnostic ignored "-Wdiscarded-qualifiers"
#endif"""
# Their tests of overlap grow with the square of this.
_MOST_DIRECT_TENSORS = 12
_WEIGHT = -1  # TP_WEIGHT
_OURS = '#line 1 "tvmpack"'


def marked(label: str, code: str) -> str:
    """Code that the compiler's messages place at `label`."""
    return f'#line 1 "{label}"\n{code}\n{_OURS}'


def statement(snippet: Snippet, code: str, failure: str) -> str:
    """`code` is the snippet with its placeholders filled in. Its last statement gives a status."""
    ended = code.strip()
    if "//" in ended.rpartition("\n")[2]:
        ended += "\n"
    ended += "" if ended.endswith(";") else ";"
    if snippet.success is None:
        return f"    {{\n{marked(snippet.label, ended)}\n    }}"
    # Not inside the macro, whose arguments cannot hold directives.
    value = f"tp_call->status = __extension__({{ {ended} }});"
    test = f"TP_CHECK(tp_call->status, {snippet.success}, {c_text.string(failure)});"
    return marked(snippet.label, f"{value} {test}")


def table_symbol(library: str, offload: str) -> str:
    return f"{library}_offload_{offload}"


def region_symbol(library: str, kernel: str) -> str:
    return f"{library}_offloaded_{kernel}"


def source_text(library: str, offload: Offload, regions: Mapping[str, Region]) -> str:
    """`regions` are the offload's, by the names of their kernels."""

    def hook(snippet: Snippet | None) -> str:
        if snippet is None:
            return ""
        variables = {"context": "(*tp_context)", "stream": "tp_stream"}
        code = placeholders.fill(snippet.text, lambda found: variables[found.name])
        return statement(snippet, code, snippet.label)

    context = f"typedef struct {{ __typeof__({offload.context.text}) value; }} tp_state;"
    failure = c_text.string(f"a call of {offload.plugin_label}")
    parts = [
        _OURS,
        (RUNTIME_FOLDER / "offload.h").read_text(),
        *(marked(file.label, f'#include "{file.text}"') for file in offload.headers),
        _STRICTNESS,
        f"#define TP_CHECK_PLUGIN(value, success) TP_CHECK(value, success, {failure})",
        marked(offload.context.label, context),
        *dict.fromkeys(region.definitions for region in regions.values() if region.definitions),
        f"static {_function('tp_init', hook(offload.init))}",
        f"static {_function('tp_shutdown', hook(offload.shutdown))}",
        # One more byte, since a context may be an empty struct.
        f"const tp_offload {table_symbol(library, offload.name)} = "
        "{sizeof(tp_state) + 1, tp_init, tp_shutdown};",
        *(_function(region_symbol(library, name), region.body) for name, region in regions.items()),
    ]
    return "\n\n".join(parts) + "\n"


def _function(name: str, body: str) -> str:
    lines = [
        f"const char *{name}(tp_offload_call *tp_call) {{",
        "    TP_OPTIONAL __auto_type tp_context = &((tp_state *)tp_call->state)->value;",
        "    TP_OPTIONAL void *const tp_stream = tp_call->stream;",
        body,
        "    return NULL;\n}",
    ]
    return "\n".join(lines)


def declarations(program: Program) -> Iterator[str]:
    """For the library's own source."""
    tables = [table_symbol(program.name, offload) for offload in program.offloads]
    yield f"extern const tp_offload {', '.join(tables)};"
    yield f"static const tp_offload *const tp_offloads[] = {{&{', &'.join(tables)}}};"
    for name in program.regions:
        yield f"tp_offload_function {region_symbol(program.name, name)};"


def launch(program: Program, call: Call, pointers: Sequence[str], symbols: Sequence[Symbol]) -> str:
    kernel, indent = program.kernels[call.kernel], ",\n        "
    assert kernel.region
    counts = f"{program.offloads.index(kernel.region.offload)}, {len(pointers)}"
    function = region_symbol(program.name, kernel.name)
    tensors, sizes = c_text.array("void *const", pointers), c_text.sizes(call.sizes, symbols)
    fields = [f"{counts}, {function}", tensors, sizes]
    region = f"run, (tp_region){{{indent.join(fields)}}}"
    if program.device and not kernel.region.on_device:
        copied = [
            _WEIGHT if t.home == "weight" else dims.product(t.shape) * itemsize(t.dtype)
            for t in call.tensors
        ]
        inputs, memory = len(pointers) - kernel.outputs, c_text.size(call.host_workspace, symbols)
        lengths = c_text.sizes(copied, symbols)
        return f"tp_launch_on_host({region}{indent}{inputs}, {lengths}, {memory})"
    memory = pointers[-1] if kernel.region.has_memory else "NULL"
    return f"tp_launch_{'on_device' if program.device else 'region'}({region}{indent}{memory})"


def direct_call(program: Program, name: str, entry: Entry) -> Iterator[str]:
    """The short way of `runtime/direct.h`, if the typed function `name` has one."""
    tensors, parameters = entry.inputs + entry.outputs, header.parameter_names(entry)
    is_offloaded = any(program.kernels[call.kernel].region for call in entry.calls)
    is_small = not entry.sizes and len(tensors) <= _MOST_DIRECT_TENSORS
    if program.device or name != entry.name or not is_offloaded or not is_small:
        return
    tests = ["model"]
    for i, (tensor, parameter) in enumerate(zip(tensors, parameters, strict=True)):
        shape = f"{len(tensor.shape)}, {c_text.array('const int64_t', tensor.shape)}"
        dtype = f"(DLDataType){c_text.dl_type(tensor.dtype)}"
        tests.append(f"tp_is_plain({parameter}, {dtype}, {shape}, &tp_direct.io[{i}])")
    spans = [
        f"tp_direct.io[{i}], {dims.product(tensor.shape) * itemsize(tensor.dtype)}"
        for i, tensor in enumerate(tensors)
    ]
    for i in range(len(entry.inputs), len(tensors)):
        tests += [f"tp_are_apart({spans[i]}, {earlier})" for earlier in spans[:i]]
    yield f'    tp_run tp_direct = {{.model = model, .entry = "{name}"}};'
    yield "    if ({})".format(" &&\n        ".join(tests))
    number = [other.name for other in program.entries].index(name)
    yield f"        return tp_run_directly(&tp_direct, &tp_entries[{number}]);"
