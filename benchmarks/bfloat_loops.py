"""How much faster the inner loops of `precision: bf16` are, on cores that are not at hand.

As in `inner_loops.py`, these are llvm-mca's estimates. LLVM 22 gives vdpbf16ps on Zen 4 a third of
the rate of a multiply-add, where published measurements give the same rate, so a multiply-add
stands in for it. Its model of Zen 5 has Zen 4's rates.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from common import print_heading, print_row
from inner_loops import cycles, find_llvm_mca

from tvmpack.job import CpuTarget
from tvmpack.triple import Triple

CORES = [
    ("x86_64-linux-gnu", "znver4"),
    ("aarch64-linux-gnu", "neoverse-n2"),
    ("aarch64-linux-gnu", "neoverse-v1"),
]
ATTENTION = (
    "float[12,128,64] q, float[12,128,64] k, float[12,128,64] v",
    "t = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, v)",
    (1,),
)
MULTIPLY_ADDS = {"vfmadd": 16, "vdpbf16ps": 32, "fmla": 4, "bfdot": 8, "bfmmla": 16}


def rate(triple: Triple, cpu: str, lines: Sequence[str]) -> float:
    """Multiply-adds in a cycle."""
    work = sum(n for line in lines for name, n in MULTIPLY_ADDS.items() if line.startswith(name))
    return work / cycles(triple, cpu, [re.sub("^vdpbf16ps", "vfmadd231ps", x) for x in lines])


def gain(folder: Path) -> None:
    if not find_llvm_mca():
        print("\nThe loops on bfloat16 need llvm-mca 22 or later: set LLVM_MCA to its path.")
        return
    import assembly  # which imports TVM; the other benchmarks run without it

    from tvmpack.compiler.levels import cpu_levels

    layers = {name: assembly.LAYERS[name] for name in ("3 × 3, direct", "1 × 1", "matmul")}
    layers["attention"] = ATTENTION
    print_heading("core", *layers)
    for name, cpu in CORES:
        triple = Triple.parse(name)
        (level,) = cpu_levels(CpuTarget(triple, (cpu,)))
        cells = []
        for layer in layers.values():
            rates = []
            for precision in ("bf16", "exact"):
                bodies = assembly.kernel_bodies(folder, *layer, [level.machine], precision)
                *_, body = (body for body in bodies if body.nest.contraction)
                loops = assembly.tile_loops(assembly.assembly(body, level))
                # Softmax multiplies and adds too.
                loops = [loop for loop in loops if "vmulps" not in "".join(loop.lines)]
                rates.append(min(rate(triple, cpu, loop.lines) for loop in loops))
            cells.append(f"{rates[0]:.1f} ({rates[0] / rates[1]:.1f}×)")
        print_row(cpu, *cells)
