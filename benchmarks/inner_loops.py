"""How near the inner loops come to the peak of cores that are not at hand, by llvm-mca's models.

The peak is llvm-mca's own rate for multiply-adds of the same kind with nothing else between them,
summing into all the free registers in turn. The models take every load to hit the cache.
"""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from common import print_heading, print_row

from tvmpack.job import CpuTarget
from tvmpack.triple import Triple

CORES = [
    ("aarch64-linux-gnu", "cortex-a72"),
    ("aarch64-linux-gnu", "neoverse-n1"),
    ("aarch64-linux-gnu", "neoverse-n2"),
    ("aarch64-linux-gnu", "neoverse-v1"),
    ("aarch64-linux-gnu", "neoverse-v2"),
    ("aarch64-linux-gnu", "cortex-a55"),
    ("aarch64-linux-gnu", "cortex-a53"),
    ("armv7-linux-gnueabihf", "cortex-a9"),
    ("armv7-linux-gnueabihf", "cortex-a57"),
    ("riscv64-linux-gnu", "sifive-p670"),
    ("riscv64-linux-gnu", "spacemit-x60"),
    ("riscv64-linux-gnu", "sifive-x280"),
]
ITERATIONS = 100


@functools.cache
def find_llvm_mca() -> str:
    """Empty if there is none that knows these cores."""
    names = [os.environ.get("LLVM_MCA", ""), "llvm-mca-22", "llvm-mca"]
    for path in filter(None, map(shutil.which, names)):
        found = re.search(r"version (\d+)", subprocess.check_output([path, "--version"], text=True))
        if found and int(found[1]) >= 22:
            return path
    return ""


def cycles(triple: Triple, cpu: str, lines: Sequence[str]) -> float:
    """For one turn of the loop, in its steady state."""

    def total(iterations: int) -> int:
        options = [f"-mtriple={triple}", f"-mcpu={cpu}", f"-iterations={iterations}"]
        command = [find_llvm_mca(), *options, "-all-views=false", "-summary-view"]
        result = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
        found = re.search(r"Total Cycles:\s*(\d+)", result.stdout)
        if found is None or "error" in result.stderr:
            raise SystemExit(f"llvm-mca failed for {cpu}: {result.stderr}")
        return int(found[1])

    return (total(2 * ITERATIONS) - total(ITERATIONS)) / ITERATIONS


def vector_setting(triple: Triple, group: int) -> list[str]:
    """RISC-V's loops set no vector length themselves, so llvm-mca must be told."""
    lines = [f"# LLVM-MCA-RISCV-LMUL M{group}", "# LLVM-MCA-RISCV-SEW E32"]
    return lines if triple.architecture == "riscv64" else []


def peak(triple: Triple, cpu: str) -> float:
    """Registers that are multiplied and added in a cycle, by the fastest form of instruction."""
    forms: list[tuple[int, list[str]]] = []
    if triple.architecture == "aarch64":
        for factor in ("v1.4s", "v1.s[0]"):
            forms.append((1, [f"fmla v{i}.4s, v0.4s, {factor}" for i in range(2, 32)]))
    elif triple.architecture == "arm":
        for factor in ("q1", "d2[0]"):
            forms.append((1, [f"vmla.f32 q{i}, q0, {factor}" for i in range(2, 16)]))
    else:
        for group in (1, 2, 4, 8):
            forms.append((group, [f"vfmacc.vf v{i}, fa0, v0" for i in range(group, 32, group)]))
    return max(
        group * len(lines) / cycles(triple, cpu, vector_setting(triple, group) + lines)
        for group, lines in forms
    )


def share_of_peak(folder: Path) -> None:
    if not find_llvm_mca():
        print(
            "\nThe inner loops need llvm-mca 22 or later: install it, or set LLVM_MCA to its path."
        )
        return
    import assembly  # which imports TVM; the other benchmarks run without it

    from tvmpack.compiler.levels import cpu_levels

    bodies = [assembly.product_kernel(folder, layer) for layer in assembly.LAYERS]
    print_heading("core", "architecture", "peak, per cycle", *assembly.LAYERS, "spills")
    for name, cpu in CORES:
        triple = Triple.parse(name)
        (level,) = cpu_levels(CpuTarget(triple, (cpu,)))
        group, best = level.machine.register_group, peak(triple, cpu)
        setting, shares, spills = vector_setting(triple, group), [], 0
        for body in bodies:
            loops = assembly.tile_loops(assembly.assembly(body, level))
            spills += sum(len(loop.spills) for loop in loops)
            slowest = min(
                group * len(loop.multiply_adds) / cycles(triple, cpu, [*setting, *loop.lines])
                for loop in loops
            )
            shares.append(f"{slowest / best:.0%}")
        rate = best * level.machine.lanes("float32")
        print_row(cpu, triple.architecture, f"{rate:.1f}", *shares, spills)
