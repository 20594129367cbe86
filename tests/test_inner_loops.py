"""On Arm and RISC-V, the hot loops are vector instructions that keep their values in registers."""

import re
from dataclasses import replace

import pytest
import support

from tvmpack.job import CpuTarget
from tvmpack.triple import Triple

TARGETS = {
    "aarch64": ("aarch64-linux-gnu", "", ()),
    "cortex-a53": ("aarch64-linux-gnu", "cortex-a53", ()),
    "cortex-a72": ("aarch64-linux-gnu", "cortex-a72", ()),
    "neoverse-v2": ("aarch64-linux-gnu", "neoverse-v2", ()),
    "armv7": ("armv7-linux-gnueabihf", "", ()),
    "cortex-a7": ("armv7-linux-gnueabihf", "cortex-a7", ()),
    "riscv": ("riscv64-linux-gnu", "", ("+v",)),
    "spacemit-x60": ("riscv64-linux-gnu", "spacemit-x60", ()),
}
SCALAR_FLOAT = r"[fv](n?m(ul|add|sub|la)|add|sub|div|cmp)(\.s\s|(\.f32)?\ss\d)"


@pytest.fixture(scope="module")
def assembly():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(support.ROOT / "benchmarks")
        import assembly

        return assembly


def level_of(target):
    from tvmpack.compiler.levels import cpu_levels

    triple, cpu, features = TARGETS[target]
    return cpu_levels(CpuTarget(Triple.parse(triple), (cpu,), features))[0]


@pytest.mark.parametrize("target", TARGETS)
def test_tiles_are_multiply_adds_without_spills(assembly, target, tmp_path):
    level = level_of(target)
    for layer in assembly.LAYERS:
        text = assembly.assembly(assembly.product_kernel(tmp_path, layer), level)
        loops = assembly.tile_loops(text)
        assert loops, layer
        for loop in loops:
            assert not loop.spills, layer
            # An instruction on a group of registers counts once for each.
            work = len(loop.multiply_adds) * level.machine.register_group
            assert work > len(loop.lines) - len(loop.multiply_adds), (layer, loop.lines)


@pytest.mark.parametrize("target", ["cortex-a72", "armv7", "riscv"])
def test_a_tile_that_is_too_large_is_seen_to_spill(assembly, target, tmp_path):
    level = level_of(target)
    level = replace(level, machine=replace(level.machine, registers=64))
    text = assembly.assembly(assembly.product_kernel(tmp_path, "matmul"), level)
    assert any(loop.spills for loop in assembly.tile_loops(text))


@pytest.mark.parametrize("target", ["aarch64", "armv7", "riscv"])
@pytest.mark.parametrize("op", ["Exp", "Erf", "Tanh"])
def test_functions_work_on_vectors(assembly, target, op, tmp_path):
    (body,) = assembly.kernel_bodies(tmp_path, "float[4096] x", f"y = {op}(x)", (1,))
    text = assembly.assembly(body, level_of(target))
    assert re.search(r"fmla\sv|vmul\.f32\sq|vfmadd\.v", text)
    assert not re.search(SCALAR_FLOAT, text)
    assert not re.search(rf"\b{op.lower()}f?\b", text)
