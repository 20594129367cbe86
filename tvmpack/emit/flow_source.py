"""The statements of an entry's C function: its calls, and the branches and loops around them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from tvmpack import bounds, dims
from tvmpack.dims import Dim, Measured
from tvmpack.emit import c_text
from tvmpack.program import (
    Assign,
    Branch,
    Entry,
    Flow,
    Measure,
    Repeat,
    Requirement,
    Swap,
    Tensor,
    instructions,
)


def statements(
    entry: Entry,
    call: Callable[[int], str],
    pointer: Callable[[Tensor], str],
    afterwards: Mapping[int, Sequence[str]],
) -> Iterator[str]:
    """For a call's position, `call` gives its statement, and `afterwards` those that follow it,
    or the outermost branch or loop that it is in."""

    def size(d: Dim) -> str:
        return c_text.size(d, entry.sizes)

    def setting(symbol: Measured, value: str) -> str:
        low, high = symbol.interval
        most = size(dims.minimum(bounds.limited(symbol.most), high))
        fields = [
            entry.sizes.index(symbol),
            value,
            f"-({most})" if low else 0,
            most,
            c_text.string(symbol.name),
        ]
        return f"TP_TRY(tp_set_size(run, {', '.join(map(str, fields))}));"

    def nested(flow: Flow) -> Iterator[str]:
        return ("    " + line.replace("\n", "\n    ") for line in block(flow))

    def block(flow: Flow, is_outermost: bool = False) -> Iterator[str]:
        previous = None
        for item in flow:
            match item:
                case int():
                    if entry.flow and previous != item - 1:
                        yield f"run->calls_done = {item};"
                    yield call(item)
                case Requirement(low, high, message):
                    yield f"if ({size(low)} > {size(high)})"
                    yield f"    return tp_unsuitable(run, {c_text.string(message)});"
                case Measure(symbol, tensor, position):
                    yield f"TP_TRY(tp_read_size(run, {pointer(tensor)}, {position}, &value));"
                    yield setting(symbol, "value")
                case Assign(values):
                    listed = ", ".join(size(value) for _, value in values)
                    yield f"{{\n        const int64_t values[] = {{{listed}}};"
                    yield from (
                        f"    {setting(s, f'values[{i}]')}" for i, (s, _) in enumerate(values)
                    )
                    yield "}"
                case Swap(first, second):
                    yield f"tp_swap_slots(run, {first}, {second});"
                case Branch(condition, if_true, if_false):
                    yield f"if ({size(condition)} != 0) {{"
                    yield from nested(if_true)
                    yield "} else {"
                    yield from nested(if_false)
                    yield "}"
                case Repeat(counter, count, condition, body):
                    turn = f"turn{entry.sizes.index(counter)}"
                    test = f"{turn} < {size(count)}" + f" && {size(condition)} != 0" * (
                        condition != 1
                    )
                    yield f"for (int64_t {turn} = 0; {test}; {turn}++) {{"
                    yield f"    {setting(counter, turn)}"
                    yield from nested(body)
                    yield "}"
            for inner in instructions((item,)) if is_outermost else ():
                yield from afterwards.get(inner, ()) if isinstance(inner, int) else ()
            previous = item

    if entry.reads_back:
        yield "    int64_t value;"
    yield from ("    " + line for line in block(entry.whole_flow, is_outermost=True))
