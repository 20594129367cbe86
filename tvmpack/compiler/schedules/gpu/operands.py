"""One side of a matrix product, on its way from global through shared memory into registers.

A "line" is a row of the left side or a column of the right.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tvmpack import dims
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.contraction import Contraction
from tvmpack.compiler.ir.expr import Expr
from tvmpack.compiler.schedules.gpu import arithmetic
from tvmpack.compiler.schedules.gpu.alignment import VECTOR_BYTES
from tvmpack.compiler.schedules.gpu.scope import Scope
from tvmpack.compiler.schedules.gpu.tiles import pitch_of
from tvmpack.compiler.schedules.gpu.writer import Writer, index, run_type, type_name, word_type
from tvmpack.dims import Axis
from tvmpack.dtypes import itemsize

# Weights are stored with their depth innermost, and padded with zeros to whole vectors.
PACKING = "by_depth"


def operand_type(product: Contraction) -> str:
    alike = product.left.dtype == product.right.dtype
    return product.left.dtype if alike else product.reduction.dtype


def reads_by_depth(side: Expr, lines: Sequence[Axis], depth: Sequence[Axis]) -> bool:
    """Whether threads should read `side` along the depth, rather than across its lines."""
    offsets = [load.offset for load in ir.find(side, "load")]
    across = bool(lines) and all(dims.stride(offset, lines[-1]) == 1 for offset in offsets)
    return not across or all(dims.stride(offset, depth[-1]) == 1 for offset in offsets)


def element(scope: Scope, product: Contraction, side: Expr, lines: Sequence[Axis], at: str) -> str:
    """Computes one element. The variables `batch`, `k` and that named by `at` say which."""
    inner = scope.bind_flat(product.batch, "batch").bind_flat(lines, at)
    value = inner.bind_flat(product.depth, "k").value(side)[0]
    return arithmetic.convert(value, side.dtype, operand_type(product))


def _padded_load(side: Expr) -> tuple[Expr, list[Expr]] | None:
    """The load in `side`, and the conditions outside which it is zero."""
    conditions = []
    while side.op == "guard" and side.args[2] is ir.const(0, side.dtype):
        conditions.append(side.args[0])
        side = side.args[1]
    return (side, conditions) if side.op == "load" else None


@dataclass(frozen=True)
class Operand:
    name: str  # of the pointer to its tile in shared memory
    line: str  # "row" or "column"
    product: Contraction
    side: Expr
    axes: Sequence[Axis]
    lines: int  # of a tile
    depth: int  # likewise

    @property
    def dtype(self) -> str:
        return operand_type(self.product)

    @property
    def by_depth(self) -> bool:
        return reads_by_depth(self.side, self.axes, self.product.depth)

    @property
    def pitch(self) -> int:
        return pitch_of(self.lines, self.depth, itemsize(self.dtype), self.by_depth)

    @property
    def size(self) -> int:
        return self.pitch * (self.lines if self.by_depth else self.depth)

    def at(self, line: str, k: str) -> str:
        """An element's address in shared memory."""
        outer, inner = (line, k) if self.by_depth else (k, line)
        return f"{self.name} + ({outer}) * {self.pitch} + ({inner})"

    def fetch(self, scope: Scope, threads: int, first_k: str, may_wait: bool) -> None:
        """Fills the tile. With `may_wait`, NVIDIA's GPUs only start the copies.

        What lies past the end is zeros. Reading the last line again in its place would be simpler,
        but thousands of reads of one address wait for each other.
        """
        code, item = scope.code, itemsize(self.dtype)
        copied = _padded_load(self.side) if self.side.dtype == self.dtype else None
        lanes = self._lanes(scope, *copied) if copied else 1
        across = (self.depth if self.by_depth else self.lines) // lanes
        assert threads % across == 0
        chunks, down = self.lines * self.depth // lanes, threads // across
        turns, size = -(-chunks // threads), lanes * item
        # A batch's plain loads are in flight together. More would take the registers of the sums.
        batch = min(turns, 8 if size >= 4 else 16)
        later = "TP_TENSOR_CORES" if may_wait and copied and size >= 4 else False
        word = word_type(size)
        inner, outer = (
            f"THREAD % {across} * {lanes}",
            f"THREAD / {across} + (first + turn) * {down}",
        )
        line, k = (outer, inner) if self.by_depth else (inner, outer)
        last = ir.extent_of(self.axes) - (1 if self.by_depth else lanes)
        place = f"{self.name} + ({outer}) * {self.pitch} + {inner}"
        running = f" && THREAD < {chunks}" * (chunks < threads)
        with code.rolled(f"int first = 0; first < {turns}{running}; first += {batch}"):
            code.line(f"{run_type(self.dtype, lanes)} loaded[{batch}] = {{{{{{0}}}}}};")
            with code.unrolled(f"int turn = 0; turn < {batch}; turn++"):
                code.line(
                    f"int line = min(first_{self.line} + (int)({line}), (int)({index(last)}));",
                    f"int k = {first_k} + {k};",
                    f"bool present = k < {index(ir.extent_of(self.product.depth))};",
                )
                if ir.extent_of(self.axes) % self.lines != 0:
                    code.line(f"present &= line == first_{self.line} + (int)({line});")
                if copied:
                    source = self._address(scope, *copied)
                    code.either(
                        later,
                        lambda: code.line(f"tp_copy_async{size}({place}, {source}, present);"),
                        lambda: code.line(
                            f"if (present) loaded[turn].word[0] = *(const GLOBAL {word} *){source};"
                        ),
                    )
                else:
                    with code.block("if (present)"):
                        value = element(scope, self.product, self.side, self.axes, "line")
                        code.line(f"loaded[turn].lane[0] = {value};")

            def store() -> None:
                with code.unrolled(f"int turn = 0; turn < {batch}; turn++"):
                    code.line(f"*(SHARED {word} *)({place}) = loaded[turn].word[0];")

            code.either(later, None, store)

    def _lanes(self, scope: Scope, load: Expr, conditions: Sequence[Expr]) -> int:
        """How many elements are copied at a time."""
        axis = self.product.depth[-1] if self.by_depth else self.axes[-1]
        lanes = VECTOR_BYTES // itemsize(self.dtype)
        if load.data.packing == PACKING:
            return lanes
        if dims.stride(load.offset, axis) != 1 or any(axis in c.leaves for c in conditions):
            return 1
        start = dims.substitute(load.offset, {axis: 0})
        return scope.alignment.widest(lanes, axis.extent, start, tensor=load.data.position)

    def _address(self, scope: Scope, load: Expr, conditions: Sequence[Expr]) -> str:
        """It also clears `present`, for padding."""
        inner = scope.bind_flat(self.product.batch, "batch")
        inner = inner.bind_flat(self.axes, "line").bind_flat(self.product.depth, "k")
        for condition in conditions:
            scope.code.line(f"present &= {inner.value(condition)[0]};")
        address = f"t{load.data.position} + ({index(inner.dim(load.offset))})"
        return scope.code.let(f"const GLOBAL {type_name(self.dtype)} *", address, "source")

    def load_fragment(self, code: Writer, to: str, line: str) -> None:
        """16 lines by 32 bytes of depth from `k`, in the order of mma's left side.

        As its right side, registers 0 and 2 are the first 8 lines, and 1 and 3 the rest.
        """
        item = itemsize(self.dtype)
        if self.by_depth:
            row = self.at(f"{line} + lane % 16", f"k + lane / 16 * {16 // item}")
            code.line(f"tp_load_matrices({to}, {row});")
        elif item == 2:
            row = self.at(f"{line} + lane / 8 % 2 * 8", "k + lane / 16 * 8 + lane % 8")
            code.line(f"tp_load_transposed({to}, {row});")
        else:
            with code.unrolled("int r = 0; r < 4; r++"):
                place = self.at(f"{line} + r % 2 * 8 + lane / 4", "k + r / 2 * 4 + lane % 4")
                code.line(f"{to}[r] = as_uint(*({place}));")

    def load_run(self, code: Writer, to: str, line: str, count: int) -> None:
        """One line's `count` elements from `k`."""
        if self.by_depth:
            word = word_type(count * itemsize(self.dtype))
            code.line(f"{to}.word[0] = *(const SHARED {word} *)({self.at(line, 'k')});")
        else:
            with code.unrolled(f"int r = 0; r < {count}; r++"):
                code.line(f"{to}.lane[r] = *({self.at(line, 'k + r')});")
