"""The body of a region's C function, which `runtime/offload.h` declares."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from tvmpack import dims, offload, placeholders
from tvmpack.compiler.ir.expr import Buffer
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.steps import Foreign
from tvmpack.compiler.offload.match import Match
from tvmpack.compiler.passes.memory import plan_memory
from tvmpack.dims import Dim, Poly
from tvmpack.dtypes import DTYPES, itemsize
from tvmpack.emit import c_text, offload_source
from tvmpack.errors import InputError
from tvmpack.placeholders import Placeholder
from tvmpack.program import Region

# As the arena of a GPU has it.
_ALIGNMENT = 256
_ARITHMETIC: dict[type, Callable[[Dim, Dim], Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
}


class RegionCall(NamedTuple):
    """The `function` of an offloaded step."""

    region: Region
    sizes: tuple[Dim, ...]
    host_workspace: Dim
    shown: tuple[Buffer, ...] = ()  # the model's tensors that it shows to a watcher, in order


class Frame:
    """The C variables of one region: its tensors, and the sizes that are given at run time."""

    def __init__(
        self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], in_buffers: bool = False
    ) -> None:
        self.in_buffers = in_buffers  # OpenCL's: each variable is a cl_mem, and has an offset
        self.inputs, self.outputs = list(inputs), list(outputs)
        self.temporaries: dict[Buffer, str] = {}
        self.sizes: dict[Dim, str] = {}
        self._pointers = {buffer: f"tp_in{i}" for i, buffer in enumerate(inputs)}
        self._pointers.update({buffer: f"tp_out{i}" for i, buffer in enumerate(outputs)})

    @property
    def variables(self) -> list[str]:
        return [*self._pointers.values(), *self.temporaries.values()]

    def pointer(self, buffer: Buffer) -> str:
        if buffer in self._pointers:
            return self._pointers[buffer]
        return self.temporaries.setdefault(buffer, f"tp_temp{len(self.temporaries)}")

    def size(self, d: Dim) -> offload.Size:
        return d if isinstance(d, int) else self.sizes.setdefault(d, f"tp_size{len(self.sizes)}")

    def literal(self, value: Any) -> str:
        if isinstance(value, tuple):
            first = value[0] if value else 0
            kind = "float" if isinstance(first, float) else "int64_t"
            kind = "char *const" if isinstance(first, str) else kind
            return f"({c_text.array(f'const {kind}', map(self.literal, value))})"
        if isinstance(value, str):
            return c_text.string(value)
        if isinstance(value, Poly):
            return str(self.size(value))
        if isinstance(value, float) and not math.isfinite(value):
            sign = "-" * (value < 0)
            return '__builtin_nan("")' if math.isnan(value) else f"({sign}__builtin_inf())"
        text = repr(value if isinstance(value, float) else int(value))
        if isinstance(value, int) and abs(value) >= 1 << 63:  # no signed literal is that large
            return f"{text}u" if value > 0 else "INT64_MIN"
        return f"({text})" if text.startswith("-") else text

    def bytes_of(self, text: str, where: str) -> Dim:
        """The value of a workspace's size, in which placeholders have been filled in."""
        sizes = {name: size for size, name in self.sizes.items()}

        def value(node: ast.expr) -> Dim:
            match node:
                case ast.Constant(value=int(number)):
                    return number
                case ast.Name(id=name) if name in sizes:
                    return sizes[name]
                case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                    second = value(right)
                    if isinstance(op, ast.Div) and not dims.at_most(1, second):
                        raise ValueError
                    return _ARITHMETIC[type(op)](value(left), second)
            raise ValueError

        try:
            size = dims.maximum(value(ast.parse(text.strip(), mode="eval").body), 0)
            if dims.interval(size)[0] < 1 << 48:
                return size
        # Python's parser raises MemoryError for what is nested too deeply.
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            pass
        remedy = "Join whole numbers and sizes with + - * /, as in 4 * {out0.size}."
        message = f"cannot use {text.strip()!r} as the bytes of a workspace"
        raise InputError(message, where=where, remedy=remedy)

    def finish(self, written: Written) -> tuple[str, Dim]:
        """The body with its variables declared, and the bytes of temporaries and workspace."""
        body, _, slot_of, slots, workspace = written
        starts, lines = _starts(slots), []
        for position, buffer in enumerate([*self.inputs, *self.outputs]):
            c_type = "const " * (position < len(self.inputs)) + DTYPES[buffer.dtype].c_type
            lines += self._declare(c_type, self.pointer(buffer), f"tp_call->tensors[{position}]", 0)
        for buffer, slot in slot_of.items():
            c_type = DTYPES[buffer.dtype].c_type
            lines += self._declare(c_type, self.pointer(buffer), "tp_call->memory", starts[slot])
        if workspace != 0 or self.in_buffers:
            lines += self._declare("void", "tp_workspace", "tp_call->memory", starts[-1])
        else:
            lines.append("void *const tp_workspace = NULL;")
        sizes = [
            f"const int64_t {n} = tp_call->sizes[{i}];" for i, n in enumerate(self.sizes.values())
        ]
        declared = "".join(f"    TP_OPTIONAL {line}\n" for line in [*sizes, *lines])
        return declared + body, starts[-1] + workspace

    def _declare(self, c_type: str, name: str, base: str, start: Dim) -> list[str]:
        shift = f" + {self.size(start)}" if start != 0 else ""
        if not self.in_buffers:
            return [f"{c_type} *const {name} = (void *)({base}{shift});"]
        place = f"((const tp_spot *)(void *){base})"
        return [
            f"struct _cl_mem *const {name} = {place}->buffer;",
            f"const size_t {name}_offset = {place}->offset{shift};",
        ]


class Written(NamedTuple):
    """A region's statements, and the memory that they need."""

    body: str
    definitions: str
    slot_of: dict[Buffer, int]  # for each temporary
    slots: Sequence[Dim]
    workspace: Dim


def _starts(slots: Sequence[Dim]) -> list[Dim]:
    """Of each slot in a region's memory, and then of the workspace."""
    starts: list[Dim] = [0]
    for size in slots:
        starts.append(starts[-1] + dims.round_up(size, _ALIGNMENT))
    return starts


def from_rules(frame: Frame, steps: Sequence[Foreign], shown: Collection[Buffer]) -> Written:
    """Each step's function is its `Match`."""
    statements, workspace = [], dims.total([])
    slot_of, slots = plan_memory(Graph(outputs=frame.outputs, steps=list(steps)))
    starts = _starts(slots)
    for step in steps:
        match: Match = step.function
        assert match.rule

        def value(found: Placeholder, match: Match = match) -> str:
            return _value(frame, match, found)

        nodes = ", ".join(dict.fromkeys(origin.name for origin in step.origins))
        call = match.rule.call
        failure = f"the call of {call.label} for {nodes}"
        statements.append(
            offload_source.statement(call, placeholders.fill(call.text, value), failure)
        )
        size = placeholders.fill(match.rule.workspace, value)
        workspace = dims.maximum(workspace, frame.bytes_of(size, match.rule.places["workspace"]))
        for buffer in (buffer for buffer in step.writes if buffer in shown):
            if buffer in slot_of:
                statements.append(
                    f"    TP_SHOW(TP_IN_MEMORY, {frame.size(starts[slot_of[buffer]])});"
                )
            else:
                statements.append(
                    f"    TP_SHOW({len(frame.inputs) + frame.outputs.index(buffer)}, 0);"
                )
    return Written("\n".join(statements), "", slot_of, slots, workspace)


def _value(frame: Frame, match: Match, found: Placeholder) -> str:
    value: Any
    if found.name == "attrs":
        value = match.attrs[found.field]
    elif found.name in match.axes:
        value = match.axes[found.name]
    elif found.text == "workspace.byte_offset":
        return offload.Region.workspace_offset
    elif not found.is_tensor:
        return str(getattr(offload.Region, found.name))
    else:
        buffer = match.tensors[found.name]
        if found.field in placeholders.OFFSET_FIELDS:
            unit = itemsize(buffer.dtype) if found.field == "offset" else 1
            return f"({frame.pointer(buffer)}_offset / {unit})"
        if not found.field and frame.in_buffers:
            return frame.pointer(buffer)
        if not found.field:
            # A temporary is const where it is an input, so that a call compiles wherever it is.
            is_const = found.name.startswith("in") and buffer not in frame.inputs
            pointer = frame.pointer(buffer)
            return f"((const {DTYPES[buffer.dtype].c_type} *){pointer})" if is_const else pointer
        value = {
            "size": buffer.size,
            "bytes": buffer.size * itemsize(buffer.dtype),
            "rank": len(buffer.shape),
            "shape": tuple(buffer.shape),
        }[found.field]
    return frame.literal(value if found.index is None else value[found.index])
