"""Print a TIR function whose buffers are flat as the body of a C function."""

from __future__ import annotations

from typing import Any

from tvm import tirx

from tvmpack.compiler.c_printer import spelling
from tvmpack.compiler.c_printer.expressions import Expressions, buffer_type, callee, element_address
from tvmpack.compiler.c_printer.spelling import SUM, Text, Unprintable, call, type_name
from tvmpack.compiler.c_printer.vectors import Value
from tvmpack.compiler.schedules.code import CELL, FLAG, dtype_of
from tvmpack.dtypes import itemsize

_MOST_STACK_BYTES = 16 << 10


class Printer(Expressions):
    shared_loop: Any = None  # the loop whose turns are divided among the parts

    def statement(self, node: Any) -> None:
        body = self.body
        match type(node).__name__:
            case "SeqStmt":
                for inner in node.seq:
                    self.statement(inner)
            case "BufferStore":
                self._store(node)
            case "For":
                self._loop(node)
            case "IfThenElse":
                with body.block(f"if ({self.value(node.condition).scalar})"):
                    self.statement(node.then_case)
                if node.else_case is not None:
                    with body.otherwise():
                        self.statement(node.else_case)
            case "While":
                with body.block("for (;;)"):
                    self._unless(node.condition, "break;")
                    self.statement(node.body)
            case "Break" | "Continue":
                body.line(f"{type(node).__name__.lower()};")
            case "AssertStmt":
                self._unless(node.condition, "*status = TP_ASSERTION_FAULT;", "return;")
            case "Bind":
                self.bind(node.var, node.value)
            case "AllocBuffer":
                self._allocate(node.buffer)
            case "DeclBuffer":
                self._declare(node.buffer, node.data)
            case "AttrStmt" if node.attr_key not in ("thread_extent", "virtual_thread"):
                self.statement(node.body)
            case "Evaluate":
                self._evaluate(node.value)
            case other:
                raise Unprintable(f"a statement of the kind {other}")

    def _unless(self, condition: Any, *lines: str) -> None:
        with self.body.block(f"if ({self.ops.inverted(self.value(condition)).scalar})"):
            for line in lines:
                self.body.line(line)

    def _loop(self, node: Any) -> None:
        dtype, name = dtype_of(node.loop_var), self.body.fresh("i")
        start, count = self.value(node.min), self.ops.named(self.value(node.extent))
        if node is self.shared_loop or node.same_as(self.shared_loop):
            whole = spelling.cast("int64_t", count.scalar)
            skipped = Value(dtype, 1, [Text(f"{whole} * part / parts", SUM)])
            start = self.ops.arithmetic(start, "+", skipped)
            count = Value(dtype, 1, [Text(f"{whole} * (part + 1) / parts - {skipped.scalar}", SUM)])
        stop = count if start.scalar == "0" else self.ops.arithmetic(start, "+", count)
        step = f"{name}++" if node.step is None else f"{name} += {self.value(node.step).scalar}"
        self.variables[node.loop_var] = Value(dtype, 1, [Text(name)])
        limits = f"{name} = {start.scalar}; {name} < {self.ops.named(stop).scalar}"
        with self.body.block(f"for ({type_name(dtype, 1)} {limits}; {step})"):
            self.statement(node.body)

    def _evaluate(self, node: Any) -> None:
        if isinstance(node, tirx.IntImm):
            return
        name, args = callee(node)
        if name == "prefetch":
            flags = (int(flag) for flag in args[1:3])
            self.body.line(f"{call('__builtin_prefetch', self._address(args[0]), *flags)};")
        elif name not in ("assume", "x86.avx.vzeroupper"):
            raise Unprintable(f"a call of {name}")

    def _allocate(self, buffer: Any) -> None:
        if buffer.name in (CELL, FLAG) and buffer.ty.layout is None:
            self._cells[buffer] = None
            return
        name = self.pointers[buffer] = self.body.fresh("buffer")
        _, dtype, lanes = self._array(buffer)
        c_type, (size,) = spelling.stored_type(dtype), buffer.shape
        if (
            isinstance(size, tirx.IntImm)
            and size.value * lanes * itemsize(dtype) <= _MOST_STACK_BYTES
        ):
            self.body.line(f"UNUSED {c_type} {name}[{max(size.value * lanes, 1)}];")
            return
        count = self.value(size).scalar.within(spelling.PRODUCT)
        self.body.line(f"OWNED {c_type} *{name} = malloc(sizeof *{name} * {lanes} * {count} + 1);")
        with self.body.block(f"if (!{name})"):
            self.body.line("*status = TP_MEMORY_FAULT;")
            self.body.line("return;")

    def _declare(self, buffer: Any, data: Any) -> None:
        address, c_type = self._address(data), spelling.stored_type(buffer_type(buffer)[0])
        owner = data if isinstance(data, tirx.Var) else data.args[0]
        if address.isidentifier() and self._element_type(owner) == str(buffer.dtype):
            self.pointers[buffer] = address
            return
        stem = "scratch" if address.startswith("scratch") else "view"
        name = self.pointers[buffer] = self.body.declare(f"{c_type} *", self.body.fresh(stem))
        self.body.assign(name, spelling.cast(f"{c_type} *", address))

    @staticmethod
    def _element_type(pointer: Any) -> str:
        return str(getattr(pointer.ty, "element_type", pointer.ty).dtype)

    def _address(self, node: Any) -> Text:
        if isinstance(node, tirx.Var):
            return Text(self.pointers[node])
        name, args = callee(node)
        if name == "buffer_data":
            return self._address(args[0])
        if name == "address_of":
            array, (index,) = self._array(args[0].source), args[0].indices
            return element_address(array.name, self._scaled(array, self.value(index).scalar))
        if name == "handle_add_byte_offset" and self._element_type(args[0]) == "uint8":
            return spelling.binary(self._address(args[0]), "+", self.value(args[1]).scalar)
        raise Unprintable(f"a call of {name}")

    def _store(self, node: Any) -> None:
        if node.buffer in self._cells:
            # A flag's value is wrapped in a choice between the bytes 1 and 0.
            value = self.value(node.value.condition if node.buffer.name == FLAG else node.value)
            self.ops.assign(self._cell(node.buffer), value)
            return
        array, value = self._array(node.buffer), self.value(node.value)
        value = self.ops.cast(value, "uint8") if value.dtype == "bool" else value
        places, is_run = self._places(array, node.indices, value.lanes)
        spans = self.ops.spans(value.lanes)
        # All is read before anything is written.
        value = self.ops.named(value) if len(spans) > 1 else value
        for piece, span in zip(value.pieces, spans, strict=True):
            if is_run and len(span) > 1 and len(span).bit_count() == 1:
                start = element_address(array.name, places[span.start])
                self.body.line(f"{call('STORE', type_name(value.dtype, len(span)), start, piece)};")
                continue
            own = Value(value.dtype, len(span), [piece])
            elements = self.ops.elements(own) if len(span) > 1 else [piece]
            for lane, element in zip(span, elements, strict=True):
                self.body.line(f"{array.name}[{places[lane]}] = {element};")
