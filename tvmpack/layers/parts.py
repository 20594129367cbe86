"""What a reference must offer, for its model to be cut into layers."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from numpy.typing import NDArray

from tvmpack.verify.estimate import Estimate

Array = NDArray[Any]
Tensors = Mapping[str, Array]


class Part(Protocol):
    """The piece of a model that computes one tensor."""

    inputs: list[str]
    saved_inputs: list[str]  # their names in the model that `save` writes

    def run(self, feeds: Sequence[Tensors], like: Sequence[Array]) -> Sequence[Array | Estimate]:
        """Raises an `InputError` if the reference cannot."""

    def save(self, folder: Path, feed: Tensors, like: Array) -> dict[str, Any]:
        """Write it as a model of its own, and return a recipe's settings for that."""


@runtime_checkable
class Rounds(Protocol):
    def spreads(self, feeds: Sequence[Tensors], exact: Sequence[Array]) -> Sequence[float]:
        """How far from each exact result one may be whose products round to bfloat16."""


class Model(Protocol):
    digest: str
    inputs: list[str]

    def part(self, name: str, known: Collection[str]) -> Part: ...
