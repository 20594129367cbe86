"""The library's C source: each entry as a list of kernel calls, and the tables that describe it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from tvmpack import bounds, dims
from tvmpack.dims import Dim, Symbol
from tvmpack.dtypes import DTYPES, itemsize
from tvmpack.emit import (
    c_text,
    flow_source,
    gpu_source,
    graph_json,
    header,
    layer_record,
    offload_source,
)
from tvmpack.emit.params import ParamsLayout
from tvmpack.program import Call, Entry, Kernel, Program, Tensor, kernel_symbol

HEADER_NAME = "api.h"
# Limits are rounded up from these, so that one more function seldom needs another runtime.
_USUAL_LIMITS = {"TENSORS": 16, "AXES": 64, "SYMBOLS": 8, "SLOTS": 16, "ARGUMENTS": 16}
_API = (
    "open", "open_memory", "close", "error", "run", "enqueue", "sync", "signature",
    "resolve", "output_shape", "threads", "arena_size", "set_trace", "set_watch",
)  # fmt: skip


def exported_symbols(program: Program, *, static: bool = False) -> list[str]:
    names = [*_API, *(f"run_{name}" for name in header.typed_functions(program))]
    is_opencl = gpu_source.is_opencl(program)
    names += ["opencl_queue", "opencl_device"] * is_opencl
    api = [f"{program.name}_{name}" for name in names]
    private = f"{program.name}_python_call" if program.device else "__TVMAPISetLastError"
    if static:
        return api
    return [
        *api,
        *(f"__tvm_ffi_{name}" for name in _callable_names(program)),
        *graph_json.classic_functions(program).values(),
        *[private] * (not is_opencl),
    ]


def _callable_names(program: Program) -> list[str]:
    return [*(entry.name for entry in program.entries), *program.dispatchers()]


def may_be_apart(program: Program, static: bool) -> bool:
    """Whether the runtime can be a unit of its own. Its short way to an offload must be inlined."""
    return not (static or program.offloads or program.vendor_libraries)


def runtime_text(program: Program) -> str:
    """The runtime as a unit of its own. It is the same for most libraries of one name."""
    api = header.header_text(replace(program, entries=()))
    lines = [*_macros(program, static=False, apart=True), api, '#include "runtime.h"']
    return "\n".join([*lines, '#include "runtime.c"\n'])


def source_text(
    program: Program,
    params: ParamsLayout,
    params_file: str,
    *,
    static: bool = False,
    apart: bool = False,
) -> str:
    """A static library has no adapters for other loaders: their names would clash in a program."""
    writer = _Writer(program, params)
    kernels = [
        writer.kernel(number, kernel)
        for number, kernel in enumerate(program.kernels)
        if not kernel.region
    ]
    sections = [
        _macros(program, static, apart),
        iter([f'#include "{HEADER_NAME}"\n#include "runtime.h"']),
        *([gpu_source.tables(program, program.device)] if program.device else kernels),
        *([offload_source.declarations(program)] if program.offloads else []),
        *(writer.entry(entry) for entry in program.entries),
        writer.library(params_file),
        writer.typed_functions(),
        *([] if static else [writer.adapters()]),
        *([] if apart else [iter(['#include "runtime.c"'])]),
    ]
    return "\n\n".join("\n".join(section) for section in sections) + "\n"


def params_identity_text(program: Program, params: ParamsLayout) -> str:
    """All that depends on the weights' values. It is apart, so that new ones compile only this."""
    lines = [
        "#include <stdint.h>",
        f"const char {program.name}_known_fingerprint[] = {c_text.string(params.fingerprint)};",
        f"const uint64_t {program.name}_known_checksum = {params.checksum:#x}u;",
    ]
    for entry in program.entries:
        lines += layer_record.build_definitions(program.name, entry)
    return "\n".join(lines) + "\n"


def _macros(program: Program, static: bool, apart: bool) -> Iterator[str]:
    entries, kernels = program.entries, program.kernels
    signatures = [entry.inputs + entry.outputs for entry in entries]
    limits = {
        "TENSORS": [
            *map(len, signatures),
            *(len(kernel.dtypes) for kernel in kernels),
            *(len(node.tensors) for node in graph_json.classic_functions(program)),
        ],
        "AXES": [sum(len(t.shape) for t in tensors) for tensors in signatures],
        "SYMBOLS": [len(entry.sizes) for entry in entries],
        "SLOTS": [len(entry.slots) for entry in entries],
        "ARGUMENTS": [max(len(k.dtypes), k.sizes) for k in kernels if program.device],
    }
    # On Windows the first would bring in a copy of printf, which the system already has.
    yield "#ifndef _WIN32\n#define _GNU_SOURCE\n#define _FILE_OFFSET_BITS 64\n#endif"
    yield f"#define TP_API(suffix) {program.name}_##suffix"
    for what, counts in limits.items():
        most = max([1, *counts])
        rounded = max(_USUAL_LIMITS[what], 1 << (most - 1).bit_length())
        yield f"#define TP_MAX_{what} {rounded if apart else most}"
    yield f"#define TP_FOREIGN {int(any(kernel.foreign for kernel in kernels))}"
    yield f"#define TP_ROUTINES {int(any(kernel.routine for kernel in kernels))}"
    yield f"#define TP_GPU {int(bool(program.device))}"
    yield f"#define TP_OFFLOADS {len(program.offloads)}"
    if program.device:
        yield from gpu_source.macros(program)
    yield from ["#define TP_STATIC 1"] * static + ["#define TP_APART 1"] * apart


class _Writer:
    def __init__(self, program: Program, params: ParamsLayout) -> None:
        self.program, self.params = program, params
        self._node = 0  # counts the calls of all entries

    def kernel(self, number: int, kernel: Kernel) -> Iterator[str]:
        levels = range(len(self.program.levels))
        symbols = [kernel_symbol(self.program.name, kernel.name, level) for level in levels]
        if kernel.routine:
            listed = ", ".join(f"tp_{kernel.routine}" for _ in levels)
            yield f"static const tp_kernel tp_kernel{number}[] = {{{listed}}};"
            return
        if kernel.foreign:
            names = [f"__tvm_ffi_{symbol}" for symbol in symbols]
            yield from (f"int {name}(void *, void *, int32_t, void *);" for name in names)
            yield f"static const tp_packed tp_kernel{number}[] = {{{', '.join(names)}}};"
            return
        types = [f"{DTYPES[dtype].c_type} *" for dtype in kernel.dtypes]
        types += ["int64_t"] * kernel.sizes
        args = [f"t[{i}]" for i in range(len(kernel.dtypes))]
        args += [f"sizes[{i}]" for i in range(kernel.sizes)]
        names = [f"tp_kernel{number}_{level}" for level in levels]
        for symbol, name in zip(symbols, names, strict=True):
            yield f"void {symbol}({', '.join(types)}, void *, int32_t *, int64_t, int64_t);"
            yield f"static void {name}(void *const *t, TP_OPTIONAL const int64_t *sizes,"
            yield "        void *scratch, int32_t *status, int64_t part, int64_t parts) {"
            yield f"    {symbol}({', '.join(args)}, scratch, status, part, parts);\n}}"
        yield f"static const tp_kernel tp_kernel{number}[] = {{{', '.join(names)}}};"

    def entry(self, entry: Entry) -> Iterator[str]:
        def size(d: Dim) -> str:
            return c_text.size(d, entry.sizes)

        sizes = "TP_OPTIONAL const int64_t *d"
        shapes, plan, run = _entry_functions(entry)
        yield f"static const char *{shapes}({sizes}, TP_OPTIONAL int64_t *axes) {{"
        axes = [
            axis
            for tensor in entry.inputs + entry.outputs
            for axis in bounds.largest_shape(tensor.shape)
        ]
        yield from (f"    axes[{i}] = {size(axis)};" for i, axis in enumerate(axes))
        for rule in entry.requirements:
            yield f"    if ({size(rule.low)} > {size(rule.high)})"
            yield f"        return {c_text.string(rule.message)};"
        yield "    return NULL;\n}\n"

        if entry.finds_shapes:
            yield f"static void {_found_function(entry)}({sizes}, int64_t *axes) {{"
            axes = [axis for tensor in entry.outputs for axis in tensor.shape]
            yield from (f"    axes[{i}] = {size(axis)};" for i, axis in enumerate(axes))
            yield "}\n"

        yield f"static int64_t {plan}({sizes}, TP_OPTIONAL int64_t *slots) {{"
        yield from (f"    slots[{i}] = {size(slot)};" for i, slot in enumerate(entry.slots))
        yield "    int64_t scratch = 0;"
        for scratch in dict.fromkeys(call.scratch for call in entry.calls if call.scratch != 0):
            yield f"    scratch = tp_max(scratch, {size(bounds.largest(scratch))});"
        yield "    return scratch;\n}\n"

        yield from layer_record.show_function(self.program.name, entry)
        watches = layer_record.watches(entry, lambda tensor: self._pointer(entry, tensor))
        yield f"static int {run}(tp_run *run) {{"
        yield from layer_record.first_statements(entry)
        yield from self._statements(entry, lambda tensor: self._pointer(entry, tensor), watches)

    def _statements(
        self, entry: Entry, place: Callable[[Tensor], str], watches: Mapping[int, Sequence[str]]
    ) -> Iterator[str]:
        def pointer(tensor: Tensor) -> str:
            start = c_text.size(tensor.offset * itemsize(tensor.dtype), entry.sizes)
            return place(tensor) if start == "0" else f"(char *){place(tensor)} + ({start})"

        def launch(position: int) -> str:
            call = entry.calls[position]
            node, pointers = self._node, list(map(pointer, call.tensors))
            own = f"TP_TRY({self._launch(call, pointers, entry.sizes)});"
            if (chain := chains.get(position)) is None:
                return own
            own = f"if (!chained)\n        {own}"
            if position > chain.first:
                return own
            pointers = list(map(pointer, chain.call.tensors))
            return f"{gpu_source.chained(chain.call, node, pointers, entry.sizes)}\n    {own}"

        chains = {c.first + i: c for c in entry.chains for i in range(c.count)}
        yield from ["    bool chained;"] * bool(chains)
        yield "    TP_OPTIONAL const int64_t *d = run->d;"
        yield from flow_source.statements(entry, launch, pointer, watches)
        yield "    return 0;\n}"

    def _block_node(self, entry: Entry, tensors: Sequence[Tensor]) -> Iterator[str]:
        """A whole entry for the classic executor, which hands it the weights and the arena too."""
        given = {(t.home, t.index): f"run->io[{i}]" for i, t in enumerate(tensors)}
        for slot in range(len(entry.slots)):
            yield f"    run->slots[{slot}] = {given['arena', slot]};"
            given["arena", slot] = f"run->slots[{slot}]"
        yield from self._statements(entry, lambda t: given[t.home, t.index], {})

    def _pointer(self, entry: Entry, tensor: Tensor) -> str:
        if tensor.home == "weight":
            return f"(void *)(run->weights + {self.params.offsets[tensor.index]})"
        if tensor.home == "arena":
            return f"run->slots[{tensor.index}]"
        return f"run->io[{tensor.index + (tensor.home == 'output') * len(entry.inputs)}]"

    def _launch(self, call: Call, pointers: Sequence[str], symbols: Sequence[Symbol]) -> str:
        kernel = self.program.kernels[call.kernel]
        node, self._node = self._node, self._node + 1
        if kernel.region:
            return offload_source.launch(self.program, call, pointers, symbols)
        if self.program.device:
            return gpu_source.launch(call, node, pointers, symbols)
        start = f"run, {c_text.string(self.program.label(call))},\n        "
        start += f"tp_kernel{call.kernel}[run->level]"
        if not kernel.foreign:
            sizes, work = c_text.sizes(call.sizes, symbols), c_text.size(call.work, symbols)
            tensors = c_text.array("void *const", pointers)
            return f"tp_launch({start},\n        {tensors},\n        {sizes}, {work})"
        # The kernel's own types, since a bool weight is stored as uint8.
        descriptions = [
            f"\n        {{{pointer}, {{kDLCPU, 0}}, {len(t.shape)}, {c_text.dl_type(dtype)}, "
            f"{c_text.sizes(t.shape, symbols)}, NULL, 0}}"
            for pointer, t, dtype in zip(pointers, call.tensors, kernel.dtypes, strict=True)
        ]
        tensors = c_text.array("DLTensor", descriptions)
        return f"tp_launch_foreign({start}, {tensors}, {len(pointers)})"

    def library(self, params_file: str) -> Iterator[str]:
        yield "static const tp_entry tp_entries[] = {"
        for entry in self.program.entries:
            yield from _entry_table(entry, _why_no_graph(self.program, entry))
        yield "};\n"
        levels = [c_text.string(" ".join(level.features)) for level in self.program.levels]
        known = f"{self.program.name}_known"
        yield f"extern const char {known}_fingerprint[];\nextern const uint64_t {known}_checksum;"
        yield "TP_SHARED const tp_library_info tp_library = {"
        yield f"    {c_text.string(params_file)}, {known}_fingerprint,"
        yield f"    {self.params.size}u, &{known}_checksum,"
        yield f"    {len(self.program.entries)}, tp_entries,"
        yield f"    {len(levels)}, {c_text.array('const char *const', levels)},\n}};"

    def typed_functions(self) -> Iterator[str]:
        for name, entry in header.typed_functions(self.program).items():
            tensors = [f"(DLTensor *){parameter}" for parameter in header.parameter_names(entry)]
            listed = c_text.array("DLTensor *const", tensors)
            yield f"TP_EXPORT {header.prototype(self.program, name, entry)} {{"
            yield from offload_source.direct_call(self.program, name, entry)
            yield f'    return tp_call(model, "{name}", {listed}, {len(tensors)});\n}}\n'

    def adapters(self) -> Iterator[str]:
        for name in _callable_names(self.program):
            yield f"TP_EXPORT int __tvm_ffi_{name}(TP_OPTIONAL void *handle, const void *args,"
            yield "        int32_t count, TP_OPTIONAL void *result) {"
            yield f'    return tp_ffi_call("{name}", args, count);\n}}\n'
        blocks = {graph_json.block(entry): entry for entry in self.program.entries if entry.flow}
        for number, (call, name) in enumerate(graph_json.classic_functions(self.program).items()):
            count = len(call.tensors)
            sizes = ", ".join(str(dims.product(t.shape) * itemsize(t.dtype)) for t in call.tensors)
            pointers = [f"run->io[{i}]" for i in range(count)]
            yield f"static int tp_node{number}(tp_run *run) {{"
            if call in blocks:
                yield from self._block_node(blocks[call], call.tensors)
            else:
                yield f"    return {self._launch(call, pointers, [])};\n}}"
            yield f"TP_EXPORT int {name}(const void *args, const int *codes, int count,"
            yield "        TP_OPTIONAL void *ret, TP_OPTIONAL int *ret_code,"
            yield "        TP_OPTIONAL void *resource) {"
            yield f"    static const int64_t bytes[] = {{{sizes}}};"
            yield "    static const tp_node node = {"
            yield f'        "{name}", {count}, bytes, {call.scratch}, tp_node{number}}};'
            yield "    return tp_classic_call(&node, args, codes, count);\n}\n"


def _entry_functions(entry: Entry) -> list[str]:
    # No name in the runtime starts like these, whatever the entry is called.
    return [f"tp_entry_{job}_{entry.name}" for job in ("shapes", "plan", "run")]


def _found_function(entry: Entry) -> str:
    return f"tp_entry_found_{entry.name}"


def _why_no_graph(program: Program, entry: Entry) -> str:
    if program.uncaptured(entry):
        return "an offload's code must run at every call; see the recipe's \"capture\""
    return "it reads a size or a condition back from the GPU" if entry.reads_back else ""


def _signature_size(size: Dim) -> int | str:
    return size if isinstance(size, int) else "TP_FROM_DATA" if bounds.measured([size]) else -1


def _entry_table(entry: Entry, why_no_graph: str) -> Iterator[str]:
    yield f'    {{{{"{entry.name}", "{entry.function}", {len(entry.inputs)}, {len(entry.outputs)},'
    yield "      (const tvmpack_tensor_info[]){"
    for t in entry.inputs + entry.outputs:
        shape = c_text.array("const int64_t", map(_signature_size, t.shape))
        texts = c_text.array("const char *const", (c_text.string(dims.render(s)) for s in t.shape))
        yield f"          {{{c_text.string(t.name)}, {c_text.dl_type(t.dtype)}, {len(t.shape)},"
        yield f"           {shape}, {texts}}},"
    symbols = [
        "{{{}, {}, {}, {}, {}, {}, {}}}".format(c_text.string(s.name), *s.interval, *source)
        for s, source in zip(entry.symbols, entry.symbol_sources, strict=True)
    ]
    yield "      }},"
    yield f"     {entry.looseness}, {len(symbols)}, {c_text.array('const tp_symbol', symbols)},"
    yield f"     {len(entry.slots)}, {', '.join(_entry_functions(entry))},"
    found = _found_function(entry) if entry.finds_shapes else "NULL"
    yield f"     {found}, {c_text.string(why_no_graph) if why_no_graph else 'NULL'}}},"
