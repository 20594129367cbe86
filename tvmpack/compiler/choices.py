"""Where a schedule or a pass leaves a decision to tuning.

Each calls `choices.pick(name, default, options)`. Every option must be safe and give the right
answer, since a record can select any of them, and nothing else.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from tvmpack.compiler.ir.kernel import anonymise
from tvmpack.compiler.ir.steps import Stage
from tvmpack.compiler.kernel_cache import key_of

_Option = TypeVar("_Option")
# The spelling of the option to take, by the choice's name.
Settings = Mapping[str, str]


class Offer(NamedTuple):
    taken: str
    options: tuple[str, ...]  # the default first


@dataclass
class Choices:
    """Those of one kernel or layer: what is wanted, and what was on offer."""

    wanted: Settings = field(default_factory=dict)
    offers: dict[str, Offer] = field(default_factory=dict)

    def pick(self, name: str, default: _Option, options: Iterable[_Option]) -> _Option:
        """The wanted option, else `default`. List the most promising first: they are tried first.

        Options may depend on earlier picks. `name` is of lower-case letters, digits and "_".
        """
        spelt = {spelling(option): option for option in (default, *options)}
        taken = self.wanted[name] if self.wanted.get(name) in spelt else spelling(default)
        self.offers.setdefault(name, Offer(taken, tuple(spelt)))
        return spelt[taken]


def spelling(option: Any) -> str:
    """A number, a word or None, or a tuple or dataclass of those: "6x2x8"."""
    if dataclasses.is_dataclass(option) and not isinstance(option, type):
        option = dataclasses.astuple(option)
    if isinstance(option, tuple):
        return "x".join(map(spelling, option))
    assert option is None or isinstance(option, int | str), option
    return str(option).lower()


def scaled(default: int, most: int, least: int = 1) -> list[int]:
    """Options for a size: multiples and fractions of `default` within limits, nearest first."""
    sizes = (default * 2, default // 2, default * 4, default // 4, most)
    return list(dict.fromkeys(max(min(size, most), least) for size in sizes))


def signature(*bodies: Any) -> str:
    """Names a computation by what it does, whatever model it is in."""
    return key_of(*bodies)[:16]


@dataclass
class Layers:
    """The choices that passes make, by the signatures of the stages that they are about."""

    wanted: Mapping[str, Settings] = field(default_factory=dict)
    choices: dict[str, Choices] = field(default_factory=dict)
    # The model's nodes in each of those stages, by which their calls are found.
    nodes: dict[str, list[frozenset[str]]] = field(default_factory=dict)


_layers: ContextVar[Layers] = ContextVar("layers")
_kernel: ContextVar[Choices] = ContextVar("kernel")


@contextmanager
def for_kernel(choices: Choices) -> Iterator[None]:
    """Around a GPU's schedule. A CPU's has them in its frame."""
    token = _kernel.set(choices)
    try:
        yield
    finally:
        _kernel.reset(token)


def of_kernel() -> Choices:
    return _kernel.get(None) or Choices()


@contextmanager
def for_layers(wanted: Mapping[str, Settings]) -> Iterator[Layers]:
    """Around the passes."""
    token = _layers.set(layers := Layers(wanted))
    try:
        yield layers
    finally:
        _layers.reset(token)


def of_layer(*stages: Stage) -> Choices:
    """For a pass that decides something about these stages, before it changes them."""
    if (layers := _layers.get(None)) is None:
        return Choices()
    key = signature("layer", *(anonymise(stage.nest)[0] for stage in stages))
    names = (frozenset(origin.name for origin in stage.origins) for stage in stages)
    layers.nodes.setdefault(key, []).extend(names)
    return layers.choices.setdefault(key, Choices(layers.wanted.get(key, {})))
