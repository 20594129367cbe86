"""What a schedule needs to know about a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

KB = 1024
# For each architecture, the multiprocessors of its usual chip and the shared memory of a block.
_CHIPS = {
    50: (16, 48), 53: (1, 48), 60: (56, 48), 62: (2, 48), 70: (80, 96), 72: (8, 96), 75: (40, 64),
    80: (108, 163), 86: (72, 99), 87: (16, 163), 89: (76, 99), 90: (132, 227), 100: (148, 227),
    110: (20, 227), 120: (128, 99),
}  # fmt: skip


@dataclass(frozen=True)
class Gpu:
    processors: int  # affects speed alone
    shared_bytes: int
    has_hopper: bool


def gpu_for(architectures: Sequence[int]) -> Gpu:
    """All the architectures share one schedule: it fits the smallest, and fills the largest."""
    chips = [_CHIPS[max(known for known in _CHIPS if known <= arch)] for arch in architectures]
    # A GPU of the same family may have less shared memory, and so may one that runs the PTX.
    shared = min(99, *(shared for _, shared in chips)) * KB
    return Gpu(max(count for count, _ in chips), shared, 90 in architectures)
