"""What must hold at a call for a kernel to move several elements at once."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from tvmpack import dims
from tvmpack.dims import Dim, Monomial, Symbol

VECTOR_BYTES = 16


@dataclass
class Alignment:
    """A hopeful one agrees to whatever may be true, and notes it. Any other needs proof."""

    hopeful: bool
    callers: Collection[int]  # the tensors that are aligned only to their elements
    zeros: dict[Dim, None] = field(default_factory=dict)
    pointers: set[int] = field(default_factory=set)

    @property
    def is_conditional(self) -> bool:
        return bool(self.zeros or self.pointers)

    def allows(self, lanes: int, *multiples: Dim, tensor: int | None = None) -> bool:
        """Whether each of `multiples` is one of `lanes`, and the tensor starts aligned."""
        if lanes == 1:
            return True
        rests = [rest for d in multiples for rest in _remainders(d, lanes)]
        pointer = [tensor] if tensor is not None and tensor in self.callers else []
        if any(isinstance(rest, int) for rest in rests) or (
            (rests or pointer) and not self.hopeful
        ):
            return False
        self.zeros.update(dict.fromkeys(rests))
        self.pointers.update(pointer)
        return True

    def widest(self, most: int, *multiples: Dim, tensor: int | None = None) -> int:
        while not self.allows(most, *multiples, tensor=tensor):
            most //= 2
        return most


def _remainders(d: Dim, divisor: int) -> list[Dim]:
    """Expressions of the sizes alone that must be 0 for `d` to be a multiple at every index."""
    factors: dict[Monomial, Dim] = {}
    for monomial, coefficient in dims.terms(d).items():
        fixed = [a for a in monomial if all(isinstance(leaf, Symbol) for leaf in a.leaves)]
        moving = tuple(atom for atom in monomial if atom not in fixed)
        factors[moving] = factors.get(moving, 0) + dims.from_terms([(tuple(fixed), coefficient)])
    return [rest for factor in factors.values() if (rest := factor % divisor) != 0]
