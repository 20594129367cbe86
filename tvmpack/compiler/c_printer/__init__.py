"""CPU kernels as C, on GCC's and Clang's vector extensions, for an exported tree.

TVM's own C generator prints vector types that neither accepts, and drops parallel loops.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import tirx

from tvmpack import dims
from tvmpack.compiler.c_printer.spelling import Text, Unprintable, stored_type
from tvmpack.compiler.c_printer.statements import Printer
from tvmpack.compiler.c_printer.vectors import Value
from tvmpack.compiler.choices import Choices
from tvmpack.compiler.ir.kernel import KernelBody
from tvmpack.compiler.levels import Level
from tvmpack.compiler.schedules.code import dtype_of
from tvmpack.compiler.schedules.cpu import schedule
from tvmpack.compiler.schedules.cpu.machine import Machine
from tvmpack.dims import Dim
from tvmpack.errors import CompileError
from tvmpack.program import Call, Kernel, Program

# Enough for every thread to get a part of a loop that its author made parallel.
_PARALLEL_WORK = 1 << 40


@dataclass
class _Printed:
    lines: list[str]
    at_call: Callable[[Call], Call]  # adds what a call must know of the kernel


def print_kernels(
    program: Program,
    bodies: Sequence[Any],
    levels: Sequence[Level],
    choices: Sequence[Sequence[Choices]],
    report: Callable[[str], None],
) -> tuple[Program, list[list[str]]]:
    """The program with its calls completed, and for each level the kernels' bodies.

    A body has `tensors`, `sizes`, `scratch`, `status`, `part` and `parts`.
    """
    report(f"writing {len(bodies) * len(levels)} kernels")
    known: dict[Hashable, tuple[_Printed, Choices]] = {}

    def once(number: int, machine: Machine, own: Choices) -> _Printed:
        key = number, machine, tuple(own.wanted.items())
        if key not in known:
            known[key] = _print(program.kernels[number], bodies[number], machine, own), own
        own.offers = known[key][1].offers
        return known[key][0]

    printed = [
        [once(number, level.machine, own) for number, own in enumerate(each)]
        for level, each in zip(levels, choices, strict=True)
    ]

    def completed(call: Call) -> Call:
        for kernels in printed:
            call = kernels[call.kernel].at_call(call)
        return call

    entries = (replace(e, calls=tuple(map(completed, e.calls))) for e in program.entries)
    texts = [["\n".join(kernel.lines) for kernel in kernels] for kernels in printed]
    return replace(program, entries=tuple(entries)), texts


def _print(kernel: Kernel, body: Any, machine: Machine, choices: Choices) -> _Printed:
    try:
        if kernel.foreign:
            return _print_foreign(kernel, body, machine)
        return _print_own(kernel, body, machine, choices)
    except Unprintable as reason:
        raise CompileError(
            f'the TIR function "{kernel.name}" cannot be exported as C: it has {reason}',
            remedy="Write it with loops, arithmetic and libm's functions alone.",
        ) from None


def _printer(kernel: Kernel, tensors: Sequence[Any], sizes: Sequence[Any], lanes: int) -> Printer:
    printer, inputs = Printer(lanes), len(tensors) - kernel.outputs
    for i, (tensor, dtype) in enumerate(zip(tensors, kernel.dtypes, strict=True)):
        name, const = (f"in{i}", "const ") if i < inputs else (f"out{i - inputs}", "")
        printer.pointers[tensor] = printer.body.declare(f"{const}{stored_type(dtype)} *", name)
        printer.body.assign(name, f"tensors[{i}]")
    for i, size in enumerate(sizes):
        name = printer.body.declare(stored_type(dtype_of(size)), f"size{i}")
        printer.variables[size] = Value(dtype_of(size), 1, [Text(name)])
        printer.body.assign(name, f"sizes[{i}]")
    return printer


def _print_own(kernel: Kernel, body: KernelBody, machine: Machine, choices: Choices) -> _Printed:
    function, scratch_bytes = schedule(body, machine, choices)
    *arguments, scratch, status, part, parts = function.params
    count, result = len(kernel.dtypes), kernel.dtypes[-1]
    lanes = machine.lanes(result) * machine.register_group
    # NEON's own instructions take four floats, whatever the result's type.
    lanes = machine.lanes("float32") if machine.multiplies_by_lane else min(lanes, 16)
    printer = _printer(kernel, arguments[:count], arguments[count:], lanes)
    printer.pointers.update({scratch: "scratch", status: "status"})
    printer.variables.update({x: Value("int64", 1, [Text(x.name)]) for x in (part, parts)})
    printer.statement(function.body)

    def at_call(call: Call) -> Call:
        own = dims.substitute(scratch_bytes, dict(zip(body.symbols, call.sizes, strict=True)))
        return replace(call, scratch=dims.maximum(call.scratch, own))

    return _Printed(printer.body.lines(), at_call)


def _print_foreign(kernel: Kernel, function: Any, machine: Machine) -> _Printed:
    function = _lowered(function)
    # Each size is found where it is a whole axis.
    places: dict[Any, tuple[int, int]] = {}
    for position, tensor in enumerate(function.params):
        for axis, size in enumerate(tensor.shape):
            if isinstance(size, tirx.Var):
                places.setdefault(size, (position, axis))
    printer = _printer(kernel, list(function.params), list(places), machine.lanes("float32"))
    for tensor in function.params:
        _bind_as_dense(printer, tensor)
    printer.shared_loop = _only_parallel_loop(function.body)
    printer.statement(function.body)
    work: Dim = 0 if printer.shared_loop is None else _PARALLEL_WORK

    def at_call(call: Call) -> Call:
        sizes = tuple(call.tensors[position].shape[axis] for position, axis in places.values())
        return replace(call, sizes=sizes, work=work)

    return _Printed(printer.body.lines(), at_call)


def _bind_as_dense(printer: Printer, tensor: Any) -> None:
    """A tensor's start and strides may be variables, which TVM would read from a `DLTensor`."""
    stride = tirx.IntImm("int64", 1)
    values = [(tensor.elem_offset, tirx.IntImm("int64", 0))]
    for variable, size in reversed(list(zip(tensor.strides, tensor.shape, strict=False))):
        values.append((variable, stride))
        stride = stride * size
    for variable, value in values:
        if isinstance(variable, tirx.Var):
            printer.bind(variable, tirx.Cast(dtype_of(variable), value))


@tvm.instrument.pass_instrument
class _WithoutPacking:
    def should_run(self, _: Any, info: Any) -> bool:
        return not info.name.endswith(("MakePackedAPI", "StorageLegalize"))


def _lowered(function: Any) -> Any:
    """As TVM would compile it, but with its tensors still as parameters."""
    module = tvm.IRModule({"main": function.with_attr("global_symbol", "main")})
    module = tirx.transform.BindTarget(tvm.target.Target("llvm", host="llvm"))(module)
    with tvm.transform.PassContext(instruments=[_WithoutPacking()]):
        module = tirx.get_tir_pipeline("default")[0](module)
    if len(module.functions) > 1:
        raise Unprintable("code for a GPU")
    return module["main"]


def _only_parallel_loop(body: Any) -> Any:
    """The loop that does all the work, if it is a parallel one. Parts cannot await each other."""
    statements = body.seq if isinstance(body, tirx.SeqStmt) else [body]
    working = [s for s in statements if not isinstance(s, tirx.Bind | tirx.DeclBuffer)]
    if len(working) == 1 and isinstance(loop := working[0], tirx.For) and loop.step is None:
        return loop if loop.kind == tirx.ForKind.PARALLEL else None
    return None
