"""Measure the most that the machine which runs a bundle can compute and read."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from tvmpack.bundle import Bundle
from tvmpack.errors import RunnerError
from tvmpack.job import Job
from tvmpack.runners import launch, program

_SMALLEST, _LARGEST = 1 << 14, 1 << 28
_SECONDS = 120


@dataclass(frozen=True)
class Limits:
    operations_per_second: dict[str, float]  # by the type of arithmetic
    bytes_per_second: dict[int, float]  # by the bytes that are read again and again

    def bandwidth(self, footprint: int) -> float:
        """That of the largest measured size within it, which no larger one should beat."""
        rates = self.bytes_per_second
        start = max((size for size in rates if size <= footprint), default=0)
        return max(rate for size, rate in rates.items() if size >= start)


def footprints(sizes: Collection[int]) -> list[int]:
    """The powers of two at which to measure, for these counts of bytes."""
    return sorted({1 << min(max(size, _SMALLEST), _LARGEST).bit_length() - 1 for size in sizes})


def of_cpu(
    bundle: Bundle, threads: int, sizes: Sequence[int], runner: Sequence[str], job: Job | None
) -> Limits:
    with tempfile.TemporaryDirectory(prefix="tvmpack-") as work:
        driver, probe = program.driver_for(bundle, job, Path(work)), Path(work, "limits")
        compiler, cflags = driver.for_any_cpu
        flags = ["-std=c11", "-O2", "-s", "-pthread", *cflags, *driver.toolchain.ldflags]
        source = Path(__file__).with_suffix(".c")
        driver.run("its probe did not build", [source, *flags, "-o", probe], compiler)
        printed = _run(launch.choose(driver, [], runner), [probe, threads, *sizes])
    limits = Limits({}, {})
    for what, rate in re.findall(r"tvmpack-limit (\w+) ([1-9]\d*)\r?$", printed, re.MULTILINE):
        if what.isdecimal():
            limits.bytes_per_second[int(what)] = float(rate)
        else:
            best = max(float(rate), limits.operations_per_second.get(what, 0))
            limits.operations_per_second[what] = best
    rates = limits.operations_per_second
    if "float32" not in rates or not limits.bytes_per_second:
        raise RunnerError("the probe gave no result", detail=printed[-1000:])
    # Kernels widen 16-bit floats where that is faster, or all that the CPU can do.
    rates["bfloat16"] = max(rates.get("bfloat16", 0), rates["float32"])
    rates |= {"float16": rates["float32"], "float64": rates["float32"] / 2}
    rates["elementwise"] = rates["float32"]
    return limits


def _run(how: launch.Launch, words: Sequence[object]) -> str:
    try:
        return subprocess.run(
            [*how.prefix, *map(str, words)],
            cwd=how.folder,
            env=how.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_SECONDS,
            check=False,
        ).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunnerError(f"the probe did not run: {error}") from None
