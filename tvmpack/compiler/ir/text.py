"""A graph as text that a person can read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from tvmpack import dims
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Buffer, Expr
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.steps import Choice, Control, Define, Loop, Read, Stage, Step
from tvmpack.dims import Atom, Axis, Dim, Extreme, Measured, Quotient

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "eq": "==", "ne": "!=", "lt": "<", "le": "<=",
    "and": "&", "or": "|", "xor": "^",
}  # fmt: skip
_REDUCTIONS = {"add": "sum", "mul": "product"}
_INDENT = "    "


def graph_text(graph: Graph) -> str:
    return "\n".join(_Printer(graph).graph(graph)) + "\n"


def kernel_text(stage: Stage, reads: Sequence[Buffer]) -> str:
    """With its tensors named by their places among a kernel's arguments."""
    names = {buffer: f"in{number}" for number, buffer in enumerate(reads)} | {stage.out: "out0"}
    heads = (f"# {name}: {_type_text(buffer)}" for buffer, name in names.items())
    first, *others = _StagePrinter(lambda buffer: names.get(buffer, "_"), stage).lines()
    return "\n".join([*heads, f"out0 {first}", *others]) + "\n"


def _type_text(buffer: Buffer) -> str:
    text = f"{buffer.dtype}{dims.render_shape(buffer.shape)}"
    text += f" stored in the order {list(buffer.order)}" if buffer.order else ""
    return text + f" packed as {buffer.packing}" * bool(buffer.packing)


class _Printer:
    def __init__(self, graph: Graph) -> None:
        model = graph.model
        self._preferred = {b: tensor.name for b, tensor in model.tensors.items()}
        self._preferred.update({b: b.name for b in (*graph.inputs, *graph.outputs)})
        self._names: dict[Buffer, str] = {}
        self._uses: Counter[str] = Counter()
        for buffer in (*graph.inputs, *graph.outputs):
            self.name(buffer)

    def name(self, buffer: Buffer) -> str:
        if buffer not in self._names:
            text = self._preferred.get(buffer) or buffer.name
            text = text if text.isprintable() else ascii(text)
            self._uses[text] += 1
            self._names[buffer] = f"%{text}" + f"#{self._uses[text]}" * (self._uses[text] > 1)
        return self._names[buffer]

    def declared(self, buffer: Buffer) -> str:
        return f"{self.name(buffer)}: {_type_text(buffer)}"

    def graph(self, graph: Graph) -> Iterator[str]:
        yield from (f"input {self.declared(buffer)}" for buffer in graph.inputs)
        for rule in graph.requirements:
            yield f"require {dims.render(rule.low)} <= {dims.render(rule.high)}"
        for step in graph.steps:
            yield ""
            if step.origins:
                yield "# " + ", ".join(f"{ascii(o.name)[1:-1]} ({o.op})" for o in step.origins)
            for buffer in step.reads:
                if buffer.data is not None and buffer not in self._names:
                    yield f"constant {self.declared(buffer)}"
            yield from self._step(step)
        yield ""
        yield from _assignments(graph.exits)
        yield from (f"output {self.name(buffer)}" for buffer in graph.outputs)

    def _step(self, step: Step) -> Iterator[str]:
        yield from map(self.declared, step.writes)
        if isinstance(step, Stage):
            yield from _indented(_StagePrinter(self.name, step).lines())
        elif isinstance(step, Control):
            yield from _indented(self._control(step))
        else:
            reads = ", ".join(map(self.name, step.reads))
            yield f"{_INDENT}= {_callee(step.function)}({reads})"

    def _control(self, step: Control) -> Iterator[str]:
        if isinstance(step, Read):
            yield f"size {step.function.name} = {self.name(step.reads[0])}[{step.position}]"
        elif isinstance(step, Define):
            yield f"size {step.function.name} = {dims.render(step.value)}"
        elif isinstance(step, Choice):
            for head, body in zip((f"if {step.condition}", "else"), step.bodies, strict=True):
                yield f"{head}:"
                yield from _indented(self.graph(body))
        elif isinstance(step, Loop):
            yield from _assignments(step.entries)
            for state, first in zip(step.states, step.reads, strict=False):
                yield f"carry {self.declared(state)} from {self.name(first)}"
            yield f"for {step.counter.name} < {step.count}, while {step.condition}:"
            yield from _indented(self.graph(step.bodies[0]))


def _assignments(values: Mapping[Measured, Dim]) -> Iterator[str]:
    return (f"size {size.name} = {dims.render(value)}" for size, value in values.items())


def _indented(lines: Iterator[str]) -> Iterator[str]:
    return (_INDENT + line if line else "" for line in lines)


def _callee(function: object) -> str:
    if region := getattr(function, "region", None):
        return f"offload {region.offload}"
    return str(getattr(function, "library", "tir"))


class _StagePrinter:
    def __init__(self, name: Callable[[Buffer], str], stage: Stage) -> None:
        self._name, self._stage = name, stage
        self._axes = {axis: f"i{number}" for number, axis in enumerate(stage.axes)}
        parts = list(ir.walk(stage.expr))
        bound = dict.fromkeys(axis for part in parts for axis in part.axes)
        self._axes.update({axis: f"k{number}" for number, axis in enumerate(bound)})
        # Written once, or the text could grow exponentially.
        uses = Counter(child for part in parts for child in part.children)
        shared = [
            part for part in parts if part.children and (uses[part] > 1 or part.op == "table")
        ]
        self._shared = {part: f"t{number}" for number, part in enumerate(shared)}

    def lines(self) -> Iterator[str]:
        stage = self._stage
        head = (
            f"flat [{self._ranges(stage.axes)}]" if stage.flat else f"[{self._ranges(stage.axes)}]"
        )
        yield f"{head} = {self._spelt(stage.expr)}"
        for part, name in self._shared.items():
            yield f"{_INDENT}where {name} = {self._spelt(part)}"

    def _ranges(self, axes: Sequence[Axis]) -> str:
        return ", ".join(f"{self._axes[axis]} < {self._dim(axis.extent)}" for axis in axes)

    def _dim(self, d: Dim) -> str:
        return dims.render(d, self._atom)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Axis):
            return self._axes.get(atom, "0")
        if isinstance(atom, ir.Lookup):
            return f"checked({self._text(atom.expr)} < {self._dim(atom.extent)})"
        if isinstance(atom, Quotient | Extreme):
            name = atom.kind if isinstance(atom, Extreme) else "floordiv"
            return f"{name}({', '.join(map(self._dim, atom.operands))})"
        return str(getattr(atom, "name", atom))

    def _text(self, expr: Expr) -> str:
        return self._shared.get(expr) or self._spelt(expr)

    def _operand(self, expr: Expr) -> str:
        bare = expr in self._shared or expr.op not in (*_INFIX, "inside")
        return self._text(expr) if bare else f"({self._text(expr)})"

    def _spelt(self, expr: Expr) -> str:
        indices = list(map(self._dim, expr.indices))
        if expr.op in _INFIX:
            return f" {_INFIX[expr.op]} ".join(map(self._operand, expr.args))
        args = ", ".join(map(self._text, expr.args))
        match expr.op:
            case "const":
                return f"{expr.data:.9g}" if isinstance(expr.data, float) else str(expr.data)
            case "index":
                return f"index({indices[0]})"
            case "load":
                return f"{self._name(expr.data)}[{', '.join(indices)}]"
            case "at":
                return f"{args}[{indices[0]}]"
            case "store":
                return f"store({args}, at {indices[0]})"
            case "inside":
                return f"0 <= {indices[0]} < {indices[1]}"
            case "cast":
                return f"{expr.dtype}({args})"
            case "reduce" | "table":
                name = _REDUCTIONS.get(expr.data, expr.data) or "table"
                return f"{name}({self._ranges(expr.axes)}: {args})"
        return f"{expr.op}({args})"
