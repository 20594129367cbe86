"""An entry's calls in their order, with the branches and loops around them, as C."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tvmpack import bounds, dims
from tvmpack.dims import Measured
from tvmpack.emit import c_text
from tvmpack.export.names import Sizes, indented
from tvmpack.program import Assign, Branch, Flow, Measure, Repeat, Requirement, Swap, Tensor


def statements(
    flow: Flow, size: Sizes, call: Callable[[int], Iterator[str]], memory: Callable[[Tensor], str]
) -> Iterator[str]:
    def nested(inner: Flow) -> Iterator[str]:
        return indented(statements(inner, size, call, memory))

    for item in flow:
        match item:
            case int():
                yield from call(item)
            case Requirement(low, high, message):
                yield f"if ({size(low)} > {size(high)})"
                yield f"    return tp_unsuitable({c_text.string(message)});"
            case Measure(symbol, tensor, position):
                variable = size.variables[symbol]
                yield f"TP_TRY(tp_read_size(device, {memory(tensor)}, {position}, &{variable}));"
                yield _checked(symbol, size)
            case Assign(((symbol, value),)):
                yield f"{size.variables[symbol]} = {size(value)};"
                yield _checked(symbol, size)
            case Assign(values):
                yield f"{{\n    const int64_t next[] = {{{', '.join(size(v) for _, v in values)}}};"
                for i, (symbol, _) in enumerate(values):
                    yield f"    {size.variables[symbol]} = next[{i}];"
                    yield f"    {_checked(symbol, size)}"
                yield "}"
            case Swap(first, second):
                yield f"tp_swap(&slots[{first}], &slots[{second}]);"
            case Branch(condition, if_true, if_false):
                yield f"if ({size(condition)} != 0) {{"
                yield from [*nested(if_true), "} else {", *nested(if_false), "}"]
            case Repeat(counter, count, condition, body):
                turn = f"turn{size.symbols.index(counter)}"
                test = f"{turn} < {size(count)}" + f" && {size(condition)} != 0" * (condition != 1)
                yield f"for (int64_t {turn} = 0; {test}; {turn}++) {{"
                yield f"    {size.variables[counter]} = {turn};"
                yield from [f"    {_checked(counter, size)}", *nested(body), "}"]


def _checked(symbol: Measured, size: Sizes) -> str:
    low, high = symbol.interval
    most = dims.minimum(bounds.limited(symbol.most), high)
    fields = [c_text.string(symbol.name), size.variables[symbol], size(-most if low else 0)]
    return f"TP_TRY(tp_check_size({', '.join(fields)}, {size(most)}));"
