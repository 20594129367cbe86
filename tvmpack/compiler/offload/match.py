"""Whether a rule takes an operator and those after it, and if not, why.

A call that knows nothing of a stride, a bias or a broadcast would compute something else without
a word. So a rule takes only the plainest form of its operators, unless it speaks of the difference.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tvmpack import dims, placeholders
from tvmpack.compiler.ir.expr import Buffer
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.steps import Operator
from tvmpack.compiler.offload import names
from tvmpack.dims import Dim, Poly
from tvmpack.job import Offload, Rule, ShapePattern
from tvmpack.offload import Decline
from tvmpack.placeholders import Placeholder


@dataclass(eq=False)
class Match:
    """Operators that a rule, or else the offload's plugin, computes."""

    offload: Offload
    rule: Rule | None
    operators: list[Operator]
    inputs: list[Buffer | None]
    # By the recipe's spelling, the attributes that the rule names, and the axes.
    attrs: dict[str, Any] = field(default_factory=dict)
    axes: dict[str, Dim] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return self.rule.label if self.rule else self.offload.plugin_label

    @property
    def outputs(self) -> list[Buffer]:
        return self.operators[-1].outputs

    @property
    def tensors(self) -> dict[str, Buffer]:
        found = {f"in{i}": buffer for i, buffer in enumerate(self.inputs) if buffer}
        return found | {f"out{i}": buffer for i, buffer in enumerate(self.outputs)}


class Model:
    """The operators of a graph that run at each call, and how they are connected."""

    def __init__(self, graph: Graph) -> None:
        live = set(graph.steps)
        self.readers = graph.readers()
        self.needed = {*self.readers, *graph.outputs}
        self.operators = [op for op in graph.operators if live.intersection(op.steps)]
        self._users: dict[Buffer, list[Operator]] = {}
        for operator in self.operators:
            for buffer in filter(None, operator.inputs):
                self._users.setdefault(buffer, []).append(operator)

    def bias_of(self, operator: Operator) -> Operator | None:
        users = self._users.get(operator.outputs[0], [])
        return next((u for u in users if u.bias_stage and u.inputs[0] in operator.outputs), None)

    def successor(self, operator: Operator, kind: str) -> Operator:
        """The operator of that kind which alone needs the result of `operator`."""
        result = operator.outputs[0]
        users = self._users.get(result, [])
        user = next((user for user in users if is_kind(user, kind)), None)
        if user is None:
            found = ", ".join(dict.fromkeys(user.kind for user in users)) or "nothing"
            raise Decline(f"{operator.kind} is followed by {found}, rule wants {kind}")
        shared = len(users) > 1 or not set(self.readers.get(result, [])) <= set(user.steps)
        if shared or self.needed.intersection(operator.outputs[1:]):
            raise Decline(f"the result of {operator.kind} is needed outside the chain")
        if user.inputs[0] is not result and user.bias_stage:
            raise Decline(f"the result of {operator.kind} is the bias of {user.name}")
        if user.inputs[0] is not result and user.kind not in names.COMMUTATIVE:
            raise Decline(f"the result of {operator.kind} is not the first input of {user.kind}")
        return user


def is_kind(operator: Operator, kind: str) -> bool:
    return kind in (operator.kind, names.family(operator.kind))


class Matcher:
    """Making one checks the rule's names."""

    def __init__(self, offload: Offload, rule: Rule) -> None:
        self.offload, self.rule = offload, rule
        self.chain = [names.resolve_kind(name, rule.places["match"]) for name in rule.chain]
        texts = {"call": rule.call.text, "workspace": rule.workspace}
        self._used = [found for text in texts.values() for found in placeholders.find(text)]
        spellings = {name: "attrs" for name, _ in rule.attrs}
        for key, text in texts.items():
            spellings.update({p.field: key for p in placeholders.find(text) if p.name == "attrs"})
        self._attributes = {
            spelling: names.resolve_attribute(spelling, self.chain, rule.places[key])
            for spelling, key in spellings.items()
        }
        self._in_call = placeholders.find(rule.call.text)
        self._passed = {found.name for found in self._in_call if not found.field}

    def match(self, model: Model, first: Operator) -> Match:
        """Raises Decline. A Conv's or a Gemm's bias is its third input, if the call has room."""
        if not model.bias_of(first) or "in2" not in self._passed:
            return self._match(model, first, with_bias=False)
        # The rule may also spell that bias as an "add". The reason is that of the likelier reading.
        spelt = self.chain[1:2] == ["add"]
        with suppress(Decline):
            return self._match(model, first, with_bias=spelt)
        return self._match(model, first, with_bias=not spelt)

    def _match(self, model: Model, first: Operator, with_bias: bool) -> Match:
        chain = [first]
        match = Match(self.offload, self.rule, [first], list(first.inputs))
        owners: list[tuple[Operator, Operator | None]] = [(first, None)] * len(first.inputs)
        for position, kind in enumerate(["add"] * with_bias + self.chain[1:]):
            before = match.operators[-1]
            operator = model.successor(before, kind)
            others = [buffer for buffer in operator.inputs if buffer is not before.outputs[0]]
            match.operators.append(operator)
            match.inputs += others
            owners += [(operator, before)] * len(others)
            if position or not with_bias:
                chain.append(operator)
        self._check_types(match)
        self._check_tensors(model, match)
        for tensor, pattern in self.rule.shapes:
            _bind(match.axes, tensor, match.tensors[tensor].shape, pattern)
        self._check_plain_shapes(match, owners)
        self._check_convolutions_add(match, chain)
        self._check_attributes(match, chain)
        for found in self._used:
            _check_placeholder(match, found)
        return match

    def _check_types(self, match: Match) -> None:
        dtypes, ranks = dict(self.rule.dtypes), dict(self.rule.ranks)
        for name, buffer in match.tensors.items():
            allowed = dtypes.get(name, dtypes.get(""))
            if allowed and buffer.dtype not in allowed:
                which = "" if name == "in0" and name not in dtypes else f"{name} is "
                raise Decline(f"{which}{buffer.dtype}, rule wants {_either(allowed)}")
        for name, buffer in match.tensors.items():
            # A bias or a scale has a rank of its own.
            is_main = name in ("in0", "out0") or (name == "in1" and self.chain[0] == "matmul")
            wanted = ranks.get(name, ranks.get("") if is_main else None)
            if wanted and len(buffer.shape) not in wanted:
                raise Decline(f"{name} has rank {len(buffer.shape)}, rule wants {_either(wanted)}")

    def _check_tensors(self, model: Model, match: Match) -> None:
        rule, tensors = self.rule, match.tensors
        named = [found.name for found in self._used if found.is_tensor]
        named += [name for name, _ in (*rule.dtypes, *rule.ranks, *rule.shapes) if name]
        for name in [*named, *rule.constants]:
            if name not in tensors:
                raise Decline(f"it has no {name}, only {', '.join(tensors)}")
        for name, buffer in tensors.items():
            if name not in self._passed and (name.startswith("in") or buffer in model.needed):
                raise Decline(f"it has an {name}, which the call does not pass")
        for name in rule.constants:
            if tensors[name].data is None:
                raise Decline(f"{name} is computed at run time, rule wants a constant")

    def _check_plain_shapes(
        self, match: Match, owners: Sequence[tuple[Operator, Operator | None]]
    ) -> None:
        described = dict(self.rule.shapes)
        for position, (operator, before) in enumerate(owners):
            name, buffer = f"in{position}", match.inputs[position]
            if buffer is None or name in described:
                continue
            usual = self._usual_shape(operator, before, name, buffer)
            if usual:
                shape = dims.render_shape(buffer.shape)
                raise Decline(f'{name} is {shape}, rule wants {usual} unless it has "shapes"')
        first = match.operators[0]
        if first.kind in names.BROADCASTING and not self.rule.broadcast and "out0" not in described:
            # Equal patterns that span axes speak of equal sizes, which [3, 1] and [3] also have.
            patterns = {described.get(f"in{i}", ()) for i in range(len(first.inputs))}
            spans = len(patterns) == 1 and any(map(_spans, patterns.pop()))
            if spans and all(x.size != first.outputs[0].size for x in first.inputs if x):
                raise Decline(f"{first.kind} broadcasts its inputs against each other")
        for before, operator in zip(match.operators, match.operators[1:], strict=False):
            grows = before.outputs[0].shape != operator.outputs[0].shape
            if grows and operator.kind in names.BROADCASTING and not self.rule.broadcast:
                raise Decline(f"{operator.kind} broadcasts the result of {before.kind}")

    def _check_convolutions_add(self, match: Match, chain: Sequence[Operator]) -> None:
        """A vector is one value for each channel as a bias, but broadcasts along the last axis."""
        for before, operator in itertools.pairwise(chain):
            if operator.kind != "add" or names.family(before.kind) != "conv":
                continue
            for name, buffer in match.tensors.items():
                if buffer not in operator.inputs or len(buffer.shape) != 1 or buffer.size == 1:
                    continue
                sees_shape = any(p.name == name and p.field == "shape" for p in self._in_call)
                if operator.bias_stage and self.rule.broadcast and sees_shape:
                    raise Decline(f"{name} is a bias, which broadcasting would add to each row")
                if not operator.bias_stage and not self.rule.broadcast:
                    raise Decline(f"{name} is added to each row, and so is not a bias")

    def _usual_shape(
        self, operator: Operator, before: Operator | None, name: str, buffer: Buffer
    ) -> str:
        """What a call would take this input for, if that is not what it is."""
        shape, result = buffer.shape, operator.outputs[0].shape
        positions = {i for i, each in enumerate(operator.inputs) if each is buffer}
        is_factor = bool(positions.intersection(names.FACTORS.get(operator.kind, ())))
        has_rank = any(key in ("", "in0", "in1", "out0", name) for key, _ in self.rule.ranks)
        if is_factor and not has_rank and len(shape) != 2:
            return "a matrix"
        if self.rule.broadcast:
            return ""
        after = names.family(before.kind) if before else ""
        if operator.kind == "add" and after in ("matmul", "conv") and result:
            axis = len(result) - 1 if after == "matmul" else 1
            bias = tuple(size if i == axis else 1 for i, size in enumerate(result))
            is_bias = operator.bias_stage or (1,) * (len(result) - len(shape)) + shape == bias
            return "" if is_bias else f"a bias of {dims.render(result[axis])}"
        if operator.kind in names.BROADCASTING:
            padded = (1,) * (len(result) - len(shape)) + shape
            return "" if padded == result else dims.render_shape(result)
        if is_factor and (len(shape) < 2 or shape[:-2] != result[:-2]):
            return f"matrices in a batch of {dims.render_shape(result[:-2])}"
        if operator.kind == "matmul" and not is_factor:
            return "" if shape == result[-1:] else f"a bias of {dims.render(result[-1])}"
        if positions.intersection(names.QUANTISATION.get(operator.kind, ())):
            return "" if buffer.size == 1 else "one value"
        if operator.kind in ("layer_norm", "rms_norm") and positions != {0}:
            row = result[operator.attrs["axis"] :]
            is_row = (1,) * (len(result) - len(shape)) + shape == (1,) * operator.attrs[
                "axis"
            ] + row
            return "" if is_row else dims.render_shape(row)
        return ""

    def _check_attributes(self, match: Match, chain: Sequence[Operator]) -> None:
        for spelling, (position, name) in self._attributes.items():
            if name not in chain[position].attrs:
                raise Decline(f"it has no value for {name}")
            match.attrs[spelling] = chain[position].attrs[name]
        for spelling, wanted in self.rule.attrs:
            position, name = self._attributes[spelling]
            operator, actual = chain[position], match.attrs[spelling]
            if name in ("axis", "axes") and operator.inputs[0]:
                wanted = _from_the_front(wanted, len(operator.inputs[0].shape))
            if not _allows(wanted, actual):
                raise Decline(f"{name} is {_shown(actual)}, rule wants {_shown(wanted)}")
        # The indices at which the rule speaks of each attribute. None stands for all of it.
        spoken: dict[tuple[int, str], set[int | None]] = {}
        mentions = [(found.field, found.index) for found in self._in_call if found.name == "attrs"]
        for spelling, index in [*mentions, *((spelling, None) for spelling, _ in self.rule.attrs)]:
            spoken.setdefault(self._attributes[spelling], set()).add(index)
        for position, operator in enumerate(chain):
            for name, value in sorted(operator.attrs.items()):
                indices, problem = spoken.get((position, name)), ""
                if not indices and name in operator.unusual:
                    problem = 'which is in neither "call" nor "attrs"'
                elif indices and not _gives_all(name, value, indices):
                    problem = "of which the call passes only a part"
                if problem:
                    raise Decline(f"{name} is {_shown(value)}, {problem}")


def _gives_all(name: str, value: Any, indices: set[int | None]) -> bool:
    """A call that gets one stride uses it throughout, and one end's padding for both ends."""
    if None in indices or not isinstance(value, tuple) or not value:
        return True
    passed = {index % len(value) for index in indices if index is not None}
    for at in set(range(len(value))) - passed:
        opposite = (at + len(value) // 2) % len(value)
        sources = {opposite} if name == "pads" and opposite in passed else passed
        if any(value[source] != value[at] for source in sources):
            return False
    return True


def _either(choices: Sequence[object]) -> str:
    return " or ".join(map(str, choices))


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_shown, value))}]"
    if isinstance(value, float):
        return f"{value:g}"
    return dims.render(value) if isinstance(value, Poly) else str(value)


def _from_the_front(axis: Any, rank: int) -> Any:
    if isinstance(axis, list):
        return [_from_the_front(item, rank) for item in axis]
    return axis + rank if isinstance(axis, int) and axis < 0 else axis


def _allows(wanted: Any, actual: Any) -> bool:
    """A list where the attribute has one value gives a choice; one value for a list is each's."""
    if wanted == "any":
        return True
    if isinstance(actual, tuple):
        if not isinstance(wanted, list):
            return all(_allows(wanted, item) for item in actual)
        if any(isinstance(item, list) for item in wanted):
            return any(_allows(choice, actual) for choice in wanted)
        return len(wanted) == len(actual) and all(map(_allows, wanted, actual))
    if isinstance(wanted, list):
        return any(_allows(choice, actual) for choice in wanted)
    if isinstance(actual, float):
        try:
            # Models store them as float32.
            return math.isclose(float(wanted), actual, rel_tol=1e-6)
        except (TypeError, ValueError):
            return False
    return bool(wanted == actual)


def _spans(axis: object) -> bool:
    return isinstance(axis, str) and axis.endswith("...")


def _paired(shape: Sequence[Dim], pattern: ShapePattern) -> Iterator[tuple[Any, Dim]]:
    """An axis that ends in "..." stands for the product of those that the others leave."""
    rest = len(shape) - len(pattern) + 1
    at = 0
    for axis in pattern:
        spans = _spans(axis)
        count = rest if spans else 1
        name = str(axis).removesuffix("...") or None
        yield name if spans else axis, dims.product(shape[at : at + count])
        at += count


def _bind(axes: dict[str, Dim], name: str, shape: Sequence[Dim], pattern: ShapePattern) -> None:
    spans = any(map(_spans, pattern))
    fits = len(shape) >= len(pattern) - 1 if spans else len(shape) == len(pattern)
    known = [f"{axis} = {dims.render(axes[axis])}" for axis in axes if axis in pattern]
    for axis, size in _paired(shape, pattern) if fits else ():
        wanted = axes.setdefault(axis, size) if isinstance(axis, str) else axis
        fits &= wanted is None or wanted == size
    if not fits:
        text = f"[{', '.join('?' if axis is None else str(axis) for axis in pattern)}]"
        text += f" with {', '.join(known)}" if known else ""
        raise Decline(f"{name} is {dims.render_shape(shape)}, rule wants {text}")


def _check_placeholder(match: Match, found: Placeholder) -> None:
    if found.name == "attrs":
        value = match.attrs[found.field]
    elif found.is_tensor and found.field == "shape":
        value = tuple(match.tensors[found.name].shape)
    else:
        return
    items = value if isinstance(value, tuple) else (value,)
    if not all(isinstance(item, int | float | str | Poly) for item in items):
        raise Decline(f"{{{found.text}}} has no spelling in C")
    if found.index is not None and not (items is value and -len(items) <= found.index < len(items)):
        raise Decline(f"{found.name}.{found.field} is {_shown(value)}, so has no [{found.index}]")
