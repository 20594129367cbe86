"""The parts of a library's C source that only a GPU target has."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tvmpack.dims import Dim, Symbol
from tvmpack.emit import RUNTIME_FOLDER, c_text
from tvmpack.program import Call, DeviceCode, DeviceFunction, Launch, MatrixView, Program

_BYTES_PER_LINE = 64


def is_opencl(program: Program) -> bool:
    return program.device is not None and program.device.language == "opencl"


def macros(program: Program) -> Iterator[str]:
    yield f"#define TP_OPENCL {int(is_opencl(program))}"
    for library in ("cublas", "cudnn"):
        yield f"#define TP_{library.upper()} {int(library in program.vendor_libraries)}"


def tables(program: Program, device: DeviceCode) -> Iterator[str]:
    """The device code, and `tp_gpu`."""
    nodes = [
        "\n        " + c_text.string(f"{program.label(call)} of {entry.name}")
        for entry in program.entries
        for call in entry.calls
    ]
    return (_opencl_tables if is_opencl(program) else _cuda_tables)(device, nodes)


def _opencl_tables(device: DeviceCode, nodes: Sequence[str]) -> Iterator[str]:
    def text(source: str) -> str:
        return "".join(f"\n     {c_text.string(line)}" for line in f"{source}\n".splitlines(True))

    # The runtime knows it as the last.
    copier = (RUNTIME_FOLDER / "opencl" / "strided.cl").read_text()
    functions = [
        *device.functions,
        DeviceFunction("tp_copy_strided", 0, 128, 0, copier, any_group=True),
    ]
    yield "static const tp_device_function tp_functions[] = {"
    for f in functions:
        yield f'    {{"{f.name}",{text(f.source)},'
        yield f"     {f.threads}, {f.shared_bytes}, {f.needs_nvidia:d}, {f.any_group:d}}},"
    yield "};\n"
    yield "TP_SHARED const tp_gpu_info tp_gpu = {"
    yield f"    {len(functions)}, {len(nodes)}, tp_functions,"
    yield f"    {c_text.array('const char *const', nodes)},{text(device.prelude)},\n}};"


def _cuda_tables(device: DeviceCode, nodes: Sequence[str]) -> Iterator[str]:
    images = []
    for number, image in enumerate(device.images):
        names = [f"tp_image{number}_{unit}" for unit in range(len(image.units))]
        for name, content in zip(names, image.units, strict=True):
            if not content:
                yield f"#define {name} NULL"
                continue
            yield f"static _Alignas(16) const char {name}[] ="
            for start in range(0, len(content), _BYTES_PER_LINE):
                yield f"    {c_text.byte_string(content[start : start + _BYTES_PER_LINE])}"
            yield "    ;"
        units = c_text.array("const char *const", names)
        images.append(f"{{{image.architecture}, {int(image.is_ptx)}, {units}}}")
    functions = [
        f'\n        {{"{f.name}", {f.unit}, {f.threads}, {f.shared_bytes}}}'
        for f in device.functions
    ]
    major, minor = device.cuda_version
    yield "TP_SHARED const tp_gpu_info tp_gpu = {"
    yield f"    {len(functions)}, {len(device.images[0].units)}, {len(images)}, {len(nodes)},"
    yield f"    {c_text.array('const tp_device_function', functions)},"
    yield f"    {c_text.array('const tp_device_image', images)},"
    yield f"    {c_text.array('const char *const', nodes)},"
    yield f"    {major * 1000 + minor * 10}, {int(device.cuda_graph)},\n}};"


def launch(call: Call, node: int, pointers: Sequence[str], symbols: Sequence[Symbol]) -> str:
    def size(d: Dim) -> str:
        return c_text.size(d, symbols)

    tensors, indent = c_text.array("void *const", pointers), "\n        "
    if call.vendor:
        types = ", ".join(c_text.dl_type(tensor.dtype) for tensor in call.tensors[1:])
        sizes = c_text.array("int64_t", map(size, call.vendor.sizes))
        fields = [node, tensors, types, sizes, int(call.vendor.exact), call.scratch]
        listed = f",{indent}".join(map(str, fields))
        return f"tp_launch_{call.vendor.library}(run, (tp_vendor_call){{{listed}}})"
    grid = ""
    for option in call.launches:
        tests = _tests(option, pointers, symbols)
        views = [_view(view, symbols) for view in option.views]
        fields = [option.function, size(option.blocks), size(option.divisions)]
        fields += [len(views), c_text.array("tp_view", views)]
        grid += f"{' && '.join(tests)}{indent}    ? " * bool(tests)
        grid += f"(tp_grid){{{', '.join(map(str, fields))}}}"
        if not tests:
            break
        grid += f" :{indent}"
    else:
        grid += "TP_NO_GRID"
    sizes = c_text.array("int64_t", map(size, call.sizes))
    arguments = [f"run, {node}", grid, f"{tensors}, {len(pointers)}", f"{sizes}, {len(call.sizes)}"]
    return f"tp_gpu_launch({f',{indent}'.join(arguments)})"


def chained(call: Call, node: int, pointers: Sequence[str], symbols: Sequence[Symbol]) -> str:
    """Launches a chain where it may be used, and says in `chained` whether that was so."""
    (option,) = call.launches
    tests = " && ".join(["tp_may_chain(run)", *_tests(option, pointers, symbols)])
    plain = replace(call, launches=(replace(option, zeros=(), aligned=(), optional=False),))
    return f"if ((chained = {tests}))\n        TP_TRY({launch(plain, node, pointers, symbols)});"


def _tests(option: Launch, pointers: Sequence[str], symbols: Sequence[Symbol]) -> list[str]:
    tests = [f"{c_text.size(zero, symbols)} == 0" for zero in option.zeros if zero != 0]
    tests += [f"tp_on_16({pointers[position]})" for position in option.aligned]
    return tests + [f"tp_gpu_has(run, {option.function})"] * option.optional


def _view(view: MatrixView, symbols: Sequence[Symbol]) -> str:
    def listed(*values: Dim) -> str:
        return ", ".join(c_text.size(d, symbols) for d in values)

    arrays = [f"{{{listed(*values)}}}" for values in (view.shape, view.strides, view.box)]
    head = listed(view.tensor, view.item, view.start, view.padded_bytes)
    return f"\n            {{{head}, {', '.join(arrays)}}}"
