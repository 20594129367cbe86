"""A program's input shapes under a recipe's `inputs` and `dims`, and what must hold of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tvmpack import dims
from tvmpack.compiler.frontends.signature import Dimensions
from tvmpack.compiler.ir.graph import Graph, InvalidModel
from tvmpack.compiler.ir.steps import Origin
from tvmpack.dims import MAX_DIM, Atom, Dim, Shape, Symbol
from tvmpack.errors import CompileError, InputError
from tvmpack.job import EntrySpec
from tvmpack.model_files import torch_sizes
from tvmpack.model_files.torch_file import Archive


class ProgramDimensions(Dimensions):
    """Besides names, a program has ranges, and sizes that follow from others."""

    def __init__(self, spec: EntrySpec, archive: Archive) -> None:
        self._archive, self._where = archive, spec.where
        super().__init__(replace(spec, dims=_narrowed(spec, archive)), archive.declared)
        given = dict(spec.inputs)
        self._values: dict[Atom, Dim] = {}
        self._resolved: dict[str, list[Dim]] = {name: [] for name in archive.inputs}
        axes = list(_axes(archive))
        for name, axis, size in sorted(axes, key=lambda a: dims.single_atom(a[2]) is None):
            for symbol in dims.leaves(size).difference(self._values):
                scale = dims.stride(size, symbol) or 1
                shift = size - symbol.dim * scale
                self._values[symbol] = (self._axis(name, axis) - shift) // scale
        for name, axis, size in axes:
            is_given = name in given and given[name][axis] is not None
            is_source = any(axis == a and name == n for n, a in _sources(archive))
            own = is_given or is_source or f"{name}_dim{axis}" in dict(spec.dims)
            value = self._axis(name, axis) if own else dims.substitute(size, self._values)
            self._resolved[name].append(value)

    def _axis(self, name: str, axis: int) -> Dim:
        return super().shape(name)[axis]

    def shape(self, name: str) -> Shape:
        return tuple(self._resolved[name])

    def require_all(self, graph: Graph, assertions: Sequence[str]) -> None:
        """The program was traced under these conditions, and may be wrong where they fail."""
        archive, graph.origin = self._archive, Origin("", self._archive.path.name)
        shapes = {name: self.shape(name) for name in archive.inputs}
        values = {name: self._values[symbol] for name, symbol in archive.symbols.items()}
        try:
            for name, axis, size in _axes(archive):
                wanted = dims.substitute(size, self._values)
                what = f'axis {axis} of "{name}" and the size that it was exported with'
                graph.unify(shapes[name][axis], wanted, what)
            for name, symbol in archive.symbols.items():
                low, high = symbol.interval
                message = f"it was exported for {symbol.name} from {low} to {high}"
                graph.require(low, values[name], message)
                graph.require(values[name], high, message)
            for condition in [*archive.program.get("guards_code", []), *assertions]:
                margin = torch_sizes.margin(condition, values, shapes)
                graph.require(0, margin, f"it was exported for sizes where {condition}")
        except InvalidModel as reason:
            remedy = 'Change "inputs" or "dims", or export it for these sizes.'
            message = f"the recipe's sizes do not suit {archive.path.name}: {reason}"
            raise InputError(message, where=self._where, remedy=remedy) from None
        except torch_sizes.Unreadable as condition:
            raise CompileError(
                f"{archive.path.name} is right only where {condition}, which cannot be checked",
                where=self._where,
                remedy="Export it with those sizes static.",
            ) from None
        graph.origin = Origin("", "")


def _axes(archive: Archive) -> Iterator[tuple[str, int, Dim]]:
    for name, shape in archive.inputs.items():
        yield from ((name, axis, size) for axis, size in enumerate(shape))


def _sources(archive: Archive) -> list[tuple[str, int]]:
    """The axes that the program's symbols are named after."""
    labels = {symbol.name.partition(" ")[0] for symbol in archive.symbols.values()}
    return [(name, axis) for name, axis, _ in _axes(archive) if f"{name}_dim{axis}" in labels]


def _narrowed(spec: EntrySpec, archive: Archive) -> tuple[tuple[str, tuple[int, int]], ...]:
    """The recipe's `dims`, and the program's range for each dimension that they leave out."""
    ranges, plain = dict(spec.dims), Dimensions(replace(spec, dims=()), archive.declared)
    sources = _sources(archive)
    for name, axis, size in _axes(archive):
        symbol = dims.single_atom(plain.shape(name)[axis])
        if (name, axis) not in sources or not isinstance(symbol, Symbol):
            continue
        least, most = dims.interval(size)
        low, high = ranges.get(symbol.name, (0, MAX_DIM))
        if symbol.name in dict(spec.dims) and (low < least or most < high < MAX_DIM):
            limit = f"from {least} to {most}" if most < MAX_DIM else f"from {least} up"
            raise InputError(
                f'{archive.path.name} was exported for "{symbol.name}" {limit}',
                where=spec.places.get(f"dims.{symbol.name}", ""),
                remedy="Keep within that range, or export it with a wider Dim.",
            )
        ranges[symbol.name] = (max(low, least), min(high, most))
    return tuple(ranges.items())
