"""Apply a recipe's `inputs` and `dims` to the shapes that a model declares."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tvmpack.dims import MAX_DIM, Dim, Shape, Symbol
from tvmpack.errors import InputError, suggest
from tvmpack.job import EntrySpec

# A size, a name, or None for an axis that the model leaves open and unnamed.
Declared = Sequence[int | str | None]


class Dimensions:
    """An entry's named dimensions, each fixed, bounded or symbolic as the recipe says."""

    def __init__(self, spec: EntrySpec, declared: Mapping[str, Declared | None]) -> None:
        self._spec = spec
        self._ranges = dict(spec.dims)
        self._used: dict[str, Dim] = {}
        self._renamed: dict[str, int | str] = {}
        self._shapes = dict(declared)
        for name, given in spec.inputs:
            self._override(name, given)

    def _override(self, name: str, given: Declared) -> None:
        where = self._spec.places.get(f"inputs.{name}", "")
        if name not in self._shapes:
            remedy = suggest(name, self._shapes, "inputs")
            raise InputError(f'the model has no input "{name}"', where=where, remedy=remedy)
        declared = self._shapes[name]
        if declared is None:
            declared = [None] * len(given)
        if len(declared) != len(given):
            raise InputError(
                f'input "{name}" has {len(declared)} axes, but the recipe gives {len(given)}',
                where=where,
                remedy=f"The model declares {_text(declared)}.",
            )
        for axis, (old, new) in enumerate(zip(declared, given, strict=True)):
            if isinstance(old, int) and new not in (None, old):
                raise InputError(
                    f'axis {axis} of input "{name}" is fixed at {old} by the model, not {new}',
                    where=where,
                    remedy=f"Write {old} there, or export the model with that axis dynamic.",
                )
            # Inputs that the recipe leaves out follow, since the model ties them by this name.
            if isinstance(old, str) and new is not None:
                self._renamed.setdefault(old, new)
        self._shapes[name] = [o if n is None else n for o, n in zip(declared, given, strict=True)]

    def named(self, name: str) -> Dim:
        """The dimension that the model calls `name`."""
        renamed = self._renamed.get(name, name)
        return renamed if isinstance(renamed, int) else self._dimension(renamed)

    def _dimension(self, name: str) -> Dim:
        return self._used.setdefault(name, Symbol(name, *self._ranges.get(name, (0, MAX_DIM))).dim)

    def shape(self, name: str) -> Shape:
        declared = self._shapes[name]
        if declared is None:
            raise InputError(
                f'the model gives no shape for input "{name}"',
                where=self._spec.where,
                remedy=f'Give it in the recipe, as in inputs: {{"{name}": [batch, 16]}}.',
            )
        given = dict(self._spec.inputs).get(name, [None] * len(declared))
        shape: list[Dim] = []
        for axis, size in enumerate(declared):
            if isinstance(size, int):
                shape.append(size)
            elif size is not None and given[axis] is None:
                shape.append(self.named(size))
            else:
                shape.append(self._dimension(size or f"{name}_dim{axis}"))
        return tuple(shape)

    def check_all_used(self, measured: Sequence[str] = ()) -> None:
        """`measured` are the names of the sizes that the data decides."""
        for name, (low, high) in self._ranges.items():
            # A variant's "inputs" may fix a dimension that its function bounds.
            fixed = self._renamed.get(name)
            if isinstance(fixed, int) and name not in self._used:
                if not low <= fixed <= high:
                    raise InputError(
                        f'"inputs" fixes "{name}" at {fixed}, outside its range {low}..{high}',
                        where=self._spec.places.get(f"dims.{name}", ""),
                    )
            elif name not in self._used and name not in measured:
                raise InputError(
                    f'entry "{self._spec.name}" has no dimension "{name}"',
                    where=self._spec.places.get(f"dims.{name}", ""),
                    remedy=suggest(name, [*self._used, *measured], "open dimensions"),
                )


def _text(shape: Declared) -> str:
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"
