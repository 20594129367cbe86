"""An entry's graph, for a person to read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tvmpack import dims
from tvmpack.export.names import described, indented
from tvmpack.program import (
    Assign,
    Branch,
    Entry,
    Flow,
    Measure,
    Program,
    Repeat,
    Requirement,
    Swap,
    Tensor,
)


def graph_lines(program: Program, entry: Entry, weight_offsets: Sequence[int]) -> Iterator[str]:
    def placed(tensor: Tensor) -> str:
        if tensor.home == "weight":
            return f"{described(tensor)}  (params at byte {weight_offsets[tensor.index]})"
        return f"{described(tensor)}  ({tensor.home.replace('arena', 'slot')} {tensor.index})"

    yield f"entry {entry.name}"
    for tensor in entry.inputs + entry.outputs:
        yield f"  {tensor.home:<8}{described(tensor)}"
    for symbol in entry.symbols:
        yield "  size    {}: {}..{}".format(symbol.name, *symbol.interval)
    for number, size in enumerate(entry.slots):
        yield f"  slot    {number}: {dims.render(size)} bytes"

    def called(position: int) -> Iterator[str]:
        call = entry.calls[position]
        kernel = program.kernels[call.kernel]
        doer = program.vendor_of(call)
        yield f"\ncall {position}: {kernel.name}" + (f", by {doer}" if doer else "")
        yield from (f"  layer   {node}" for node in call.nodes)
        for i, tensor in enumerate(call.tensors):
            role = "reads" if i < len(call.tensors) - kernel.outputs else "writes"
            yield f"  {role:<8}{placed(tensor)}"

    def block(flow: Flow) -> Iterator[str]:
        for item in flow:
            match item:
                case int():
                    yield from called(item)
                case Requirement(low, high, _):
                    yield f"\nrequire {low} <= {high}"
                case Measure(symbol, tensor, position):
                    yield f"\n{symbol.name} = element {position} of {placed(tensor)}"
                case Assign(values):
                    names = ", ".join(symbol.name for symbol, _ in values)
                    yield f"\n{names} = {', '.join(str(value) for _, value in values)}"
                case Swap(first, second):
                    yield f"\nswap the slots {first} and {second}"
                case Branch(condition, if_true, if_false):
                    yield from [f"\nif {condition}:", *indented(block(if_true))]
                    yield from ["\nelse:", *indented(block(if_false))]
                case Repeat(counter, count, condition, body):
                    test = f", while {condition}" * (condition != 1)
                    yield from [
                        f"\nfor {counter.name} below {count}{test}:",
                        *indented(block(body)),
                    ]

    yield from block(entry.whole_flow)
