"""Each schedule is right for every shape of register file: SSE, AVX2, AVX-512 and NEON."""

import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import support
from kernel_cases import CASES

import tvmpack

MODELS = {name: case.model for name, case in CASES.items()}
FLAGS = Path("/proc/cpuinfo").read_text().split()


def check_natively(bundle, threads=3):
    library = tvmpack.load(bundle, threads)
    wrong = []
    for name, case in CASES.items():
        for feed in case.feeds:
            try:
                support.assert_close(library[name](feed), *support.reference(case.model, feed))
            except AssertionError as error:
                wrong.append(f"{name} {[x.shape for x in feed.values()]}: {str(error)[:300]}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(
    ("cpu", "flag"), [("x86-64", "sse2"), ("x86-64-v3", "avx2"), ("x86-64-v4", "avx512f")]
)
def test_x86(cpu, flag, tmp_path):
    if flag not in FLAGS:
        pytest.skip(f"this CPU lacks {flag}")
    check_natively(
        support.build(tmp_path, MODELS, targets={"t": {"target": f"llvm -mcpu={cpu}"}})["t"]
    )


def test_without_fusion(tmp_path):
    target = {"target": "llvm -mcpu=native", "opt_level": 0}
    check_natively(support.build(tmp_path, MODELS, targets={"t": target})["t"])


def test_avx512_tiles_on_any_cpu(tmp_path):
    """LLVM splits vectors that are too wide, so those schedules can run without the hardware."""
    (tmp_path / "widen.py").write_text(
        "from tvm import te\n"
        "from tvmpack.compiler.schedules import cpu\n"
        "from tvmpack.compiler.schedules.cpu.machine import machine_for\n"
        "frame = cpu.Frame\n"
        "cpu.Frame = lambda body, _: frame(body, machine_for('x86_64', ['avx512f']))\n"
        "def copy():\n"
        "    x = te.placeholder((1,), name='x')\n"
        "    return [x, te.compute((1,), lambda i: x[i])]\n"
    )
    check_natively(
        support.build(tmp_path, {"first": {"python": "widen.py:copy"}, **MODELS})["native"]
    )


def test_neon(tmp_path):
    target = {"target": "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a72"}
    bundle = support.build(tmp_path, MODELS, targets={"t": target})["t"].path
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-linux-gnu.2.17", "-O1"]
    source = support.ROOT / "tests" / "c" / "run_entry.c"
    link = [bundle / "librecipe.so", "-Wl,-rpath,$ORIGIN", "-o", bundle / "run"]
    subprocess.run([*compiler, f"-I{bundle}", source, *link], check=True)
    script, checks = [], []
    for name, case in CASES.items():
        for feed in case.feeds:
            (expected,) = support.reference(case.model, feed)
            script.append(name)
            for array in [*feed.values(), np.zeros_like(expected)]:
                path = tmp_path / f"{len(script)}.bin"
                array.tofile(path)
                script.append(" ".join(map(str, [path.name, *array.shape])))
            checks.append((path, expected))
    emulator = []
    if platform.machine() != "aarch64":
        emulator = [support.require_program("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu"]
    command = [*emulator, bundle / "run"]
    subprocess.run(command, input="\n".join(script), text=True, cwd=tmp_path, check=True)
    for path, expected in checks:
        support.assert_close(np.fromfile(path, "float32").reshape(expected.shape), expected)
