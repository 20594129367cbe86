"""Where a recipe's `precision` lets a bundle round, and how far that may move a result."""

from __future__ import annotations

from dataclasses import dataclass

from tvmpack.bundle import Bundle
from tvmpack.errors import COPY_AGAIN, BundleError
from tvmpack.job import Job
from tvmpack.verify.estimate import HALF_LIMITS, UNITS_IN_LAST_PLACE

# A unit in the last place of each type that products round their operands to.
UNITS = {"tf32": HALF_LIMITS["float16"][0], **{t: unit for t, (unit, _) in HALF_LIMITS.items()}}


@dataclass(frozen=True)
class Rounding:
    operands: str = ""  # the type, if any product rounds
    calls: frozenset[int] = frozenset()

    @property
    def is_measured(self) -> bool:
        """Whether a fixed limit would be too loose, so that the reference should round too."""
        return self.operands == "bfloat16"

    def limit(self, dtype: str, measurable: bool = False) -> float:
        """For a result of that type. If `measurable`, a miss is followed by a measurement."""
        if not self.operands or (dtype != "float32" and dtype not in HALF_LIMITS):
            return 0
        return UNITS[self.operands] * (
            1 if measurable and self.is_measured else UNITS_IN_LAST_PLACE
        )


def rounding_of(job: Job, entry: str) -> Rounding:
    """What the bundle does, as far as today's recipe allows it."""
    if not any(spec.name == entry and spec.precision != "exact" for spec in job.entries):
        return Rounding()
    return rounding_in(Bundle.open(job.out), entry)


def rounding_in(bundle: Bundle, entry: str) -> Rounding:
    """For an entry whose `precision` is not exact."""
    described = bundle.manifest["entries"].get(entry, {})
    try:
        if "precision" not in described:  # an older bundle, which does not say where
            everywhere = frozenset(range(len(described.get("calls", ()))))
            return Rounding("tf32", everywhere) if bundle.is_for_gpu else Rounding()
        found = described["precision"]
        if not found or not found["operands"]:
            return Rounding()
        return Rounding(
            {name: name for name in UNITS}[found["operands"]], frozenset(found["calls"])
        )
    except (LookupError, TypeError):
        message = f'the manifest of {bundle.path} has a damaged "precision"'
        raise BundleError(message, remedy=COPY_AGAIN) from None
