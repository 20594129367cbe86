"""Write the code that evaluates an expression in one thread, for one or several lanes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from tvmpack import dims
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.expr import Expr
from tvmpack.compiler.schedules.gpu import arithmetic
from tvmpack.compiler.schedules.gpu.alignment import VECTOR_BYTES, Alignment
from tvmpack.compiler.schedules.gpu.writer import Writer, index, index_type, type_name
from tvmpack.dims import Atom, Axis, Dim
from tvmpack.dtypes import itemsize

MAX_UNROLLED_STEPS = 64
# A float32 sum runs for this many steps before it is added to a wider total.
SUM_BLOCK = 256


@dataclass(frozen=True)
class Team:
    """The threads that share a loop, and this one's number among them."""

    member: str = "0"
    size: int = 1
    blocks: bool = False  # whether the blocks of the other parts share it too


ALONE = Team()


@dataclass(frozen=True)
class Scope:
    code: Writer
    alignment: Alignment
    axes: Mapping[Atom, Dim] = field(default_factory=dict)
    # The lanes are consecutive values of this axis, from the one in `axes`.
    vector: Axis | None = None
    lanes: int = 1
    # One text for each lane, or a single one for all.
    ready: dict[Expr, list[str]] = field(default_factory=dict)
    lookups: dict[Atom, Dim] = field(default_factory=dict)
    tables: Mapping[Expr, str] = field(default_factory=dict)  # where each is stored

    def bind(self, axes: Sequence[Axis], values: Sequence[Dim]) -> Scope:
        """A scope inside this one. What it computes is not seen from outside."""
        return replace(
            self,
            axes={**self.axes, **dict(zip(axes, values, strict=True))},
            ready={e: texts for e, texts in self.ready.items() if e.leaves.isdisjoint(axes)},
            lookups={a: d for a, d in self.lookups.items() if a.leaves.isdisjoint(axes)},
        )

    def bind_flat(
        self, axes: Sequence[Axis], position: str, vector: Axis | None = None, lanes: int = 1
    ) -> Scope:
        """Bind `axes` to their point with that running number; `vector` counts in whole runs."""
        extents = [axis.extent // lanes if axis == vector else axis.extent for axis in axes]
        values: list[Dim] = []
        for number in reversed(range(len(axes))):
            text = position
            if number:
                kind = f"u{index_type(dims.product(extents[: number + 1]))}"
                extent = f"({kind})({index(extents[number])})"
                whole, position = position, self.code.let(kind, f"({kind}){position} / {extent}")
                text = f"{whole} - {position} * {extent}"
            value = self.code.integer(text, extents[number])
            values.insert(0, value * lanes if axes[number] == vector else value)
        inner = self.bind(axes, values)
        return replace(inner, vector=vector, lanes=lanes) if lanes > 1 else inner

    def lane(self, number: int) -> Scope:
        if self.vector is None:
            return self
        inner = self.bind([self.vector], [self.axes[self.vector] + number])
        inner.ready.update({e: [texts[number % len(texts)]] for e, texts in self.ready.items()})
        return replace(inner, vector=None, lanes=1)

    def hoistable(self, root: Expr) -> Iterator[Expr]:
        """The reductions in `root` that the bound axes decide, each after those that it uses."""
        for expr in ir.walk(root, stop=frozenset({"guard", "at"})):
            if expr.op == "reduce" and ir.free_axes(expr).issubset(self.axes):
                yield expr

    def dim(self, d: Dim) -> Dim:
        """`d` at the first lane."""
        return dims.map_atoms(d, self._atom)

    def _atom(self, atom: Atom) -> Dim:
        if isinstance(atom, Axis):
            return self.axes[atom]
        if not isinstance(atom, ir.Lookup):
            return atom.rebuild([self.dim(operand) for operand in atom.operands])
        if atom not in self.lookups:
            position = self.value(atom.expr)[0]
            checked = f"tp_checked_index(faults, {position}, {index(atom.extent)})"
            self.lookups[atom] = self.code.integer(checked, atom.interval[1] + 1)
        return self.lookups[atom]

    def full(self, expr: Expr) -> list[str]:
        """The value in every lane."""
        return _spread(self.value(expr), self.lanes)

    def value(self, expr: Expr) -> list[str]:
        if expr.op == "const":
            return [arithmetic.literal(expr.data, expr.dtype)]
        if expr not in self.ready:
            self.ready[expr] = self._compute(expr)
        return self.ready[expr]

    def _lanes_of(self, expr: Expr) -> int:
        return self.lanes if self.vector in expr.leaves else 1

    def _compute(self, expr: Expr) -> list[str]:
        lanes = self._lanes_of(expr)
        if expr.op == "guard":
            return self._guard(expr, lanes)
        if expr.op == "reduce":
            return self.accumulate(expr, ALONE)
        if expr.indices and lanes > 1:
            return self._load_run(expr) or [self.lane(i).value(expr)[0] for i in range(lanes)]
        match expr.op:
            case "load":
                texts = [f"t{expr.data.position}[{index(self.dim(expr.offset))}]"]
            case "at":
                texts = [f"{self.tables[expr.args[0]]}[{index(self.dim(expr.offset))}]"]
            case "index":
                texts = [index(self.dim(expr.indices[0]))]
            case "inside":
                position, extent = (self.dim(d) for d in expr.indices)
                kind = f"u{index_type(position, extent)}"
                limit = index(dims.maximum(extent, 0))
                texts = [f"({kind})({index(position)}) < ({kind})({limit})"]
            case "cast":
                (source,) = expr.args
                texts = [
                    arithmetic.convert(v, source.dtype, expr.dtype) for v in self.value(source)
                ]
            case _:
                args = zip(*(_spread(self.value(arg), lanes) for arg in expr.args), strict=True)
                texts = [arithmetic.apply(expr.op, expr.args[-1].dtype, lane) for lane in args]
        return [self.code.let(type_name(expr.dtype), text) for text in texts]

    def _load_run(self, load: Expr) -> list[str] | None:
        assert self.vector is not None
        if load.op != "load" or dims.stride(load.offset, self.vector) != 1:
            return None
        offset, tensor = self.dim(load.offset), load.data.position
        if not self.alignment.allows(self._moved(load.dtype), offset, tensor=tensor):
            return None
        address = f"t{tensor} + ({index(offset)})"
        texts = self.code.load_run("GLOBAL", address, load.dtype, self.lanes)
        return [f"(bool){text}" for text in texts] if load.dtype == "bool" else texts

    def _moved(self, dtype: str) -> int:
        """The lanes that one instruction moves."""
        return min(self.lanes, VECTOR_BYTES // itemsize(dtype))

    def store(self, tensor: int, position: Dim, expr: Expr) -> None:
        values, offset = self.full(expr), self.dim(position)
        if self.lanes > 1 and self.alignment.allows(self._moved(expr.dtype), offset, tensor=tensor):
            self.code.store_run(f"t{tensor} + ({index(offset)})", expr.dtype, values)
            return
        for number, value in enumerate(values):
            self.code.line(f"t{tensor}[{index(offset + number)}] = {value};")

    def _guard(self, expr: Expr, lanes: int) -> list[str]:
        condition, if_true, if_false = expr.args
        if self._lanes_of(condition) > 1:
            return [self.lane(i).value(expr)[0] for i in range(lanes)]
        results = [self.code.let(type_name(expr.dtype), "0") for _ in range(lanes)]
        for opening, branch in ((f"if ({self.value(condition)[0]})", if_true), ("else", if_false)):
            with self.code.block(opening):
                values = _spread(self.bind([], []).value(branch), lanes)
                for result, value in zip(results, values, strict=True):
                    self.code.line(f"{result} = {value};")
        return results

    def accumulate(self, reduction: Expr, team: Team, lanes: int = 1) -> list[str]:
        """This thread's share of a reduction. With `lanes`, it reads runs along the last axis."""
        code, op, dtype, (body,) = self.code, reduction.data, reduction.dtype, reduction.args
        for inner in self.hoistable(body):
            self.value(inner)
        axes, count = reduction.axes, self._lanes_of(reduction)
        steps = steps_of(axes, lanes)
        identity = arithmetic.literal(ir.identity_of(op, dtype).data, dtype)
        short = dims.at_most(steps, 2 * SUM_BLOCK * team.size)
        blocked = (op, dtype) == ("add", "float32") and not short
        sums = [code.let(type_name(dtype), identity, "sum") for _ in range(count)]
        totals = [code.let("tp_total", "0", "total") for _ in sums] if blocked else []
        turn = code.let("uint", "0", "turn") if blocked else ""
        with self.loop(steps, team) as position:
            scope = self.bind_flat(axes, position, axes[-1], lanes)
            fused = op == "add" and body.op == "mul"
            terms = [scope.value(part) for part in (body.args if fused else [body])]
            width = max(count, *map(len, terms), lanes)
            for i, term in enumerate(zip(*(_spread(t, width) for t in terms), strict=True)):
                total = sums[i % count]
                if fused:
                    step = arithmetic.multiply_add(dtype, term[0], term[1], total)
                else:
                    step = arithmetic.apply(op, dtype, [total, *term])
                code.line(f"{total} = {step};")
            for total, part in zip(totals, sums, strict=False):
                flush = f"{'++' * (total == totals[0])}{turn} % {SUM_BLOCK} == 0"
                code.line(f"if ({flush}) {total} += {part}, {part} = 0;")
        for total, part in zip(totals, sums, strict=False):
            code.line(f"{part} = {total} + {part};")
        return sums

    @contextmanager
    def loop(self, steps: Dim, team: Team) -> Iterator[str]:
        """Loop over this thread's share of `steps`, and give the step's variable."""
        code, name = self.code, self.code.fresh("step")
        turns = dims.ceildiv(steps, team.size)
        if isinstance(turns, int) and turns <= MAX_UNROLLED_STEPS and not team.blocks:
            together = 4 if team.size > 1 and turns > 16 else None
            with code.unrolled(f"int {name} = 0; {name} < {turns}; {name}++", together):
                position = code.let("int", f"{name} * {team.size} + {team.member}")
                if turns * team.size != steps:
                    code.line(f"if ({position} >= {index(steps)}) continue;")
                yield position
            return
        start, stride = team.member, str(team.size)
        if team.blocks:
            start, stride = f"PART * {team.size} + {start}", f"PARTS * {team.size}"
        kind = index_type(steps + 2**24)
        head = f"{kind} {name} = {start}; {name} < {index(steps)}; {name} += {stride}"
        with code.unrolled(head, 4):
            yield name


def steps_of(axes: Sequence[Axis], lanes: int) -> Dim:
    """The runs of `lanes` along the last axis."""
    return ir.extent_of(axes[:-1]) * (axes[-1].extent // lanes) if axes else 1


def _spread(texts: list[str], lanes: int) -> list[str]:
    return texts if len(texts) == lanes else texts * lanes
