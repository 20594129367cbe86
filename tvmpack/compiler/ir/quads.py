"""How weights of 8 bits are stored, four points of the depth in each int32.

The buffer holds the usual panels. An instruction that adds products in 16 bits must never
overflow, so what would make it do so is taken out of them, and follows as the *rest*: for each
group of columns the number of its first entry, and then the entries. An entry is a word for each
column of the group, and then the place in each loop of the depth that those belong to.
"""

from __future__ import annotations

from typing import NamedTuple

QUAD = 4
GROUP = 8  # columns


class Quads(NamedTuple):
    """`run` steps of the depth may be added in 16 bits. With 0, not even one is sure to fit.

    On x86 such a sum takes two neighbouring bytes of each word, and on Arm one.
    """

    run: int
    has_rest: bool

    @property
    def packing(self) -> str:
        return f"quads{self.run}" + "+rest" * self.has_rest


_ALL = [Quads(run, has_rest) for run in (0, 1, 2, 4) for has_rest in (False, True)]
QUAD_PACKINGS = {quads.packing: quads for quads in _ALL}
