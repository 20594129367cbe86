"""How far each layer may be from its reference. `precision` widens that for products alone."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from tvmpack.bundle import Bundle
from tvmpack.dtypes import is_float, is_half
from tvmpack.job import Job
from tvmpack.layers.record import Layer, Record, read_record
from tvmpack.verify.difference import TOLERANCES
from tvmpack.verify.estimate import HALF_LIMITS, UNITS_IN_LAST_PLACE
from tvmpack.verify.precision import UNITS, Rounding, rounding_of


class Limit(NamedTuple):
    usual: float  # for its types
    rounding: float  # for what `precision` lets it do


class _Side:
    """One bundle's roundings, by names, since another bundle may have other layers."""

    def __init__(self, rounding: Rounding, record: Record) -> None:
        self.rounding = rounding
        layers = record.layers if rounding.operands else ()
        self.products = {i for i, x in enumerate(layers) if rounding.calls.intersection(x.calls)}
        self._names = {name for i in self.products for name in (layers[i].name, *layers[i].nodes)}
        self._narrowed = {
            x.name: x.stored_dtype
            for x in layers
            if is_half(x.stored_dtype) and x.stored_dtype != x.dtype
        }

    def limit(self, layer: Layer) -> float:
        if self._names.intersection([layer.name, *layer.nodes]):
            return self.rounding.limit(layer.dtype)
        # A tensor that only products read is rounded once as it is stored.
        stored = self._narrowed.get(layer.name)
        return UNITS[stored] / 2 + TOLERANCES["float32"] if stored else 0


class Limits:
    def __init__(self, entry: str, record: Record, job: Job, against: Job | None) -> None:
        self._sides = [own := _Side(rounding_of(job, entry), record)]
        if against:
            theirs = read_record(Bundle.open(against.out), entry)
            self._sides.append(_Side(rounding_of(against, entry), theirs))
        # The layers for which the reference should measure the limit.
        self.measured = own.products if own.rounding.is_measured else set()

    def of_output(self, dtype: str) -> float:
        return max(side.rounding.limit(dtype) for side in self._sides)

    def of_layer(self, layer: Layer, read: Collection[str]) -> Limit:
        if not is_float(layer.dtype):
            return Limit(0, 0)
        units = [UNITS_IN_LAST_PLACE * UNITS[t] for t in HALF_LIMITS.keys() & {layer.dtype, *read}]
        usual = max([TOLERANCES.get(layer.dtype, 0), *units])
        return Limit(usual, max(side.limit(layer) for side in self._sides))
