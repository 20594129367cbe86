"""Each schedule is right for each of x86's register files: SSE, AVX2 and AVX-512."""

from pathlib import Path

import pytest
import support
from kernel_cases import CASES

import tvmpack

MODELS = {name: case.model for name, case in CASES.items()}
FLAGS = Path("/proc/cpuinfo").read_text().split()


def check_natively(bundle, threads=3):
    library, alone = tvmpack.load(bundle, threads), tvmpack.load(bundle, 1)
    wrong = []
    for name, case in CASES.items():
        for feed in case.feeds:
            try:
                result = library[name](feed)
                support.assert_close(result, *support.reference(case.model, feed))
                assert result.tobytes() == alone[name](feed).tobytes(), "one thread differs"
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


def test_avx512_tiles_on_any_cpu(tmp_path, monkeypatch):
    """LLVM splits vectors that are too wide, so those schedules can run without the hardware."""
    # Its kernels must neither come from the other tests' cache nor go there.
    monkeypatch.setenv("TVMPACK_CACHE", str(tmp_path / "cache"))
    (tmp_path / "widen.py").write_text(
        "from tvm import te\n"
        "from tvmpack.compiler.schedules.cpu.frame import Frame\n"
        "from tvmpack.compiler.schedules.cpu.machine import machine_for\n"
        "start, wide = Frame.__init__, machine_for('x86_64', ['avx512f'])\n"
        "Frame.__init__ = lambda self, body, _, choices: start(self, body, wide, choices)\n"
        "def copy():\n"
        "    x = te.placeholder((1,), name='x')\n"
        "    return [x, te.compute((1,), lambda i: x[i])]\n"
    )
    functions = {"first": {"python": "widen.py:copy"}, **MODELS}
    target = {"target": "llvm -mcpu=native", "toolchain": "gcc"}
    check_natively(support.build(tmp_path, functions, targets={"t": target})["t"])
