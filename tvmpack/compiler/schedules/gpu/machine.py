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
    threads: int = 512  # the most that work together in a block
    is_nvidia: bool = True  # it has warps, blocks that can meet, and perhaps tensor cores
    has_hopper: bool = False
    opencl: bool = False

    def choice(self, name: str) -> str:
        """What tuning calls a choice. OpenCL's portable tier has its own."""
        return name if self.is_nvidia else f"portable_{name}"


# An OpenCL library meets its device only at run time, and then uses the first of these that fits:
# NVIDIA's from sm_80, within what that driver reports; nearly any GPU; and any device at all.
OPENCL_TIERS = (
    Gpu(132, 48 * KB, 256, opencl=True),
    Gpu(32, 30 * KB, 128, is_nvidia=False, opencl=True),
    Gpu(32, 0, 1, is_nvidia=False, opencl=True),
)


def gpu_for(architectures: Sequence[int]) -> Gpu:
    """All the architectures share one schedule: it fits the smallest, and fills the largest."""
    chips = [_CHIPS[max(known for known in _CHIPS if known <= arch)] for arch in architectures]
    # A GPU of the same family may have less shared memory, and so may one that runs the PTX.
    shared = min(99, *(shared for _, shared in chips)) * KB
    return Gpu(max(count for count, _ in chips), shared, has_hopper=90 in architectures)
