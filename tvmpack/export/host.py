"""model.c and model.h: each entry as a C function, and the table of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

from tvmpack import bounds, dims
from tvmpack.dims import Shape
from tvmpack.dtypes import itemsize
from tvmpack.emit import c_text, offload_source
from tvmpack.emit.params import ParamsLayout
from tvmpack.export import flow
from tvmpack.export.cpus import Cpu, chooser
from tvmpack.export.launches import CallWriter
from tvmpack.export.names import Sizes, block_comment, described, indented
from tvmpack.program import Entry, Program


def limits(program: Program) -> dict[str, int]:
    signatures = [entry.inputs + entry.outputs for entry in program.entries]
    counts = {
        "TENSORS": map(len, signatures),
        "AXES": (sum(len(tensor.shape) for tensor in tensors) for tensors in signatures),
        "SIZES": (len(entry.sizes) for entry in program.entries),
    }
    return {f"TP_MAX_{what}": max(1, *values) for what, values in counts.items()}


def header_lines(program: Program) -> Iterator[str]:
    yield "/* Run an entry with tp_run(device, &tp_entries[ENTRY_...], tensors, sizes). */"
    yield '#pragma once\n\n#include "support/device.h"\n\nenum {'
    for entry in program.entries:
        yield block_comment(_signature(entry), "    ")
        yield f"    ENTRY_{entry.name},"
    yield "};"


def _signature(entry: Entry) -> list[str]:
    tensors = enumerate(entry.inputs + entry.outputs)
    lines = [f"tensors[{i}]  {tensor.home} {described(tensor)}" for i, tensor in tensors]
    for i, symbol in enumerate(entry.symbols):
        bounds = ", from {} to {}".format(*symbol.interval) * symbol.is_bounded
        lines.append(f"sizes[{i}]    {symbol.name}{bounds}")
    if entry.finds_shapes:
        found = enumerate(entry.measured, len(entry.symbols))
        lines += [f"sizes[{i}]    {symbol.name}, which the run writes" for i, symbol in found]
    return lines


def source_lines(program: Program, params: ParamsLayout, cpus: Sequence[Cpu]) -> Iterator[str]:
    yield "/* Each entry's buffers, and its calls in their order. Shapes are as the elements lie in"
    yield " * memory, which for intermediate tensors and weights may differ from the model's. */"
    yield '#include "model.h"\n\n#include "kernels/table.h"\n#include "support/common.h"\n'
    if program.offloads:
        yield from _offloads(program)
    calls = CallWriter(program, params.offsets, len(cpus) > 1)
    for entry in program.entries:
        yield from _run_function(entry, calls)
        yield from _shapes_function(entry)
        yield from _found_shapes_function(entry) if entry.finds_shapes else ()
    yield "const tp_entry tp_entries[] = {"
    for entry in program.entries:
        yield from indented(_table_row(program, entry))
    yield "};\nconst int tp_entry_count = TP_COUNT(tp_entries);\n"
    yield f"const char tp_params_fingerprint[] = {c_text.string(params.fingerprint)};"
    yield f"const uint64_t tp_params_checksum = {params.checksum:#x}u;"
    yield f"const int64_t tp_params_bytes = {params.size};"
    if cpus:
        yield from ["", *chooser(cpus)]


def _offloads(program: Program) -> Iterator[str]:
    tables = [offload_source.table_symbol(program.name, name) for name in program.offloads]
    yield f"extern const tp_offload {', '.join(tables)};"
    yield f"const tp_offload *const tp_offload_table[] = {{&{', &'.join(tables)}}};"
    for name in program.regions:
        yield f"tp_offload_function {offload_source.region_symbol(program.name, name)};"
    yield ""


def _size_variables(size: Sizes, count: int) -> Iterator[str]:
    for i, symbol in enumerate(size.symbols[:count]):
        yield f"TP_OPTIONAL const int64_t {size.variables[symbol]} = sizes[{i}];"


def _run_function(entry: Entry, calls: CallWriter) -> Iterator[str]:
    size = Sizes(entry.sizes)
    yield block_comment(_signature(entry))
    yield f"static int run_{entry.name}(tp_device *device, TP_OPTIONAL const tp_memory *tensors,"
    yield "        TP_OPTIONAL int64_t *sizes) {"
    yield from indented(_size_variables(size, len(entry.symbols)))
    yield from (f"    int64_t {size.variables[symbol]} = 0;" for symbol in entry.measured)
    yield from indented(_buffers(entry, size))
    call = functools.partial(calls.lines, entry, size)
    memory = functools.partial(calls.memory, entry, size)
    yield from indented(flow.statements(entry.whole_flow, size, call, memory))
    for i, symbol in enumerate(entry.measured if entry.finds_shapes else (), len(entry.symbols)):
        yield f"    sizes[{i}] = {size.variables[symbol]};"
    yield "    return 0;\n}\n"


def _buffers(entry: Entry, size: Sizes) -> Iterator[str]:
    if entry.flow or any(t.home == "weight" for call in entry.calls for t in call.tensors):
        yield "TP_OPTIONAL " * bool(entry.flow) + "const tp_memory params = tp_params(device);"
    # One by one, since the largest of many would be a deep expression.
    needs = list(dict.fromkeys(bounds.largest(call.scratch) for call in entry.calls))
    fixed = max((d for d in needs if isinstance(d, int)), default=0)
    yield f"int64_t scratch_bytes = {fixed};"
    yield from (
        f"scratch_bytes = tp_max(scratch_bytes, {size(d)});"
        for d in needs
        if not isinstance(d, int)
    )
    if entry.slots:
        yield "/* Intermediate tensors whose lives do not overlap share a slot. */"
        yield "const int64_t slot_bytes[] = {"
        yield from (f"    [{i}] = {size(slot)}," for i, slot in enumerate(entry.slots))
        yield "};\ntp_memory slots[TP_COUNT(slot_bytes)];"
    slots = "TP_COUNT(slots), slot_bytes, slots" if entry.slots else "0, NULL, NULL"
    yield f"TP_TRY(tp_reserve(device, scratch_bytes, {slots}));"
    if entry.calls:
        yield "tp_call call;"


def _shapes_function(entry: Entry) -> Iterator[str]:
    size = Sizes(entry.symbols)
    yield f"static const char *shapes_{entry.name}(TP_OPTIONAL const int64_t *sizes,"
    yield "        TP_OPTIONAL int64_t *axes) {"
    yield from indented(_size_variables(size, len(entry.symbols)))
    yield from indented(_axes(entry, size, bounds.largest_shape))
    for rule in entry.requirements:
        yield f"    if ({size(rule.low)} > {size(rule.high)})"
        yield f"        return {c_text.string(rule.message)};"
    yield "    return NULL;\n}\n"


def _found_shapes_function(entry: Entry) -> Iterator[str]:
    size = Sizes(entry.sizes)
    yield f"static void found_shapes_{entry.name}(const int64_t *sizes, int64_t *axes) {{"
    yield from indented([*_size_variables(size, len(entry.sizes)), *_axes(entry, size, tuple)])
    yield "}\n"


def _axes(entry: Entry, size: Sizes, shape_of: Callable[[Shape], Shape]) -> Iterator[str]:
    for tensor in entry.inputs + entry.outputs:
        if listed := ", ".join(f"*axes++ = {size(axis)}" for axis in shape_of(tensor.shape)):
            yield f"{listed}; /* {c_text.comment(tensor.name)} */"


def _table_row(program: Program, entry: Entry) -> Iterator[str]:
    yield f"[ENTRY_{entry.name}] = {{"
    yield f'    .name = "{entry.name}", .function = "{entry.function}",'
    yield f"    .looseness = {entry.looseness},"
    yield f"    .input_count = {len(entry.inputs)}, .output_count = {len(entry.outputs)},"
    yield "    .tensors = (const tp_tensor_info[]){"
    for t in entry.inputs + entry.outputs:
        texts = ", ".join(map(c_text.string, (t.name, t.dtype, dims.render_shape(t.shape))))
        yield f"        {{{texts}, .item_bytes = {itemsize(t.dtype)}, .rank = {len(t.shape)}}},"
    yield "    },"
    if entry.symbols:
        yield f"    .size_count = {len(entry.symbols)},\n    .sizes = (const tp_size_info[]){{"
        for symbol, source in zip(entry.symbols, entry.symbol_sources, strict=True):
            fields = dict(zip(("low", "high"), symbol.interval, strict=True)) | source._asdict()
            listed = ", ".join(f".{name} = {value}" for name, value in fields.items())
            yield f"        {{{c_text.string(symbol.name)}, {listed}}},"
        yield "    },"
    yield f"    .shapes = shapes_{entry.name}, .run = run_{entry.name},"
    if entry.finds_shapes:
        yield f"    .found_shapes = found_shapes_{entry.name},"
    # One kernel starts sooner by itself, unless a vendor's code must choose it first.
    gains = len(entry.calls) > 1 or any(not call.launches for call in entry.calls)
    needs_host = entry.reads_back or entry.finds_shapes or program.uncaptured(entry)
    if program.device and program.device.cuda_graph and gains and not needs_host:
        yield "    .may_replay = true,"
    yield "},"
