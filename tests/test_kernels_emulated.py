"""Each schedule is right on Arm and RISC-V, run under qemu on CPUs with no feature to spare."""

import math
import subprocess

import numpy as np
import pytest
import support
from kernel_cases import CASES, case

# The triple, the other options, and each of qemu's CPUs on which the library runs.
RISCV_VECTORS = "rv64,v=true,vext_spec=v1.0,vlen={}"
TARGETS = {
    "aarch64": ("aarch64-linux-gnu", "-mcpu=cortex-a72", ["cortex-a72"]),
    "armv7": ("arm-linux-gnueabihf", "", ["cortex-a8"]),
    "riscv": ("riscv64-linux-gnu", "", ["sifive-u54"]),
    "riscv_v": ("riscv64-linux-gnu", "-mattr=+v", [RISCV_VECTORS.format(n) for n in (128, 1024)]),
}
# These differ from one above in their tiles or in a few instructions, and run fewer cases.
VARIANTS = {
    "armv7_scalar": ("arm-linux-gnueabihf", "-mattr=-neon", ["cortex-a9,neon=off"]),
    # Armv8's instructions are not checked for, so an older CPU must be able to run this.
    "armv7_a53": ("arm-linux-gnueabihf", "-mcpu=cortex-a53", ["cortex-a7"]),
    "riscv_v256": ("riscv64-linux-gnu", "-mattr=+v,+zvl256b", [RISCV_VECTORS.format(256)]),
    "riscv_v512": (
        "riscv64-linux-gnu",
        "-mcpu=sifive-x280 -mattr=-zba,-zbb",
        [RISCV_VECTORS.format(512) + ",zba=false,zbb=false"],
    ),
}
FEW = ["winograd4", "dilated", "deep_dense", "transposed_matmul", "attention"]
FUNCTIONS = {
    "Exp": np.exp,
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf),
    "Floor": np.floor,
    "Log": np.log,
}
INTEGERS = """g (int64[n, 7] a, int64[7] b) => (int64[n, 5] y) {
    q = Div(a, b)  r = Mod(a, b)  m = Mul(q, r)  s = Add(m, a)  big = Max(s, q)  y = MatMul(big, w)
}"""
LOOKUP = "g (int64[n] i) => (float[n, 21] y) { y = Gather(table, i) }"
HALVES = """g (float[n] x) => (float[n] y) {
    half = Cast<to=10>(x)  y = Cast<to=1>(half)
}"""


def element_cases():
    """Each has its model, its inputs and the result in NumPy."""
    random = np.random.default_rng(0)
    sizes = np.concatenate([np.geomspace(1e-30, 3e38, 500), np.linspace(0, 110, 1001), [np.inf]])
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype("float32")
    with np.errstate(all="ignore"):
        cases = {
            op: (case(f"y = {op}(x)", {"x": ["n"]}, []).model, [x], np.float32(f(np.float64(x))))
            for op, f in FUNCTIONS.items()
        }
        cases["halves"] = (support.model(HALVES), [x], np.float32(np.float16(x)))
    a, w = random.integers(-(2**55), 2**55, (11, 7)), random.integers(-3, 4, (7, 5))
    b = np.array([3, -7, 2**33 + 1, -(2**40), 1, 1000003, 2**31])
    q = np.abs(a) // np.abs(b) * np.sign(a) * np.sign(b)
    cases["integers"] = (support.model(INTEGERS, w=w), [a, b], np.maximum(q * (a % b) + a, q) @ w)
    table, i = support.normal(9, 21), random.integers(-9, 9, 30)
    cases["lookup"] = (support.model(LOOKUP, table=table), [i], table[i])
    # TVM's own pipeline compiles this one, and converts halves by calls.
    foreign = {"python": f"{support.ROOT}/tests/data/half_functions.py:scheduled"}
    h = support.normal(5, 64).astype("float16")
    cases["foreign"] = ({**foreign, "args": {"dtype": "float16"}}, [h], h * h)
    return cases


def assert_each_close(actual, expected):
    if expected.dtype.kind == "f":
        # ARMv7's NEON flushes results below 2⁻¹²⁶ to zero.
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=2.0**-126)
    else:
        np.testing.assert_array_equal(actual, expected)


def run_emulated(bundle, triple, cpu, runs, folder):
    """The output of each run, given as its entry, its inputs and an array like its output."""
    script, outputs = [], []
    for name, inputs, like in runs:
        script.append(name)
        for array in [*inputs, np.zeros_like(like)]:
            path = folder / f"{len(script)}.bin"
            array.tofile(path)
            script.append(" ".join(map(str, [path.name, *array.shape])))
        outputs.append((path, like))
    emulator = support.require_program(f"qemu-{triple.partition('-')[0]}")
    command = [emulator, "-L", f"/usr/{triple}", "-cpu", cpu, bundle / "run"]
    subprocess.run(command, input="\n".join(script), text=True, cwd=folder, check=True)
    return [np.fromfile(path, like.dtype).reshape(like.shape) for path, like in outputs]


@pytest.mark.parametrize("target", [*TARGETS, *VARIANTS])
def test_kernels(target, tmp_path):
    triple, options, cpus = {**TARGETS, **VARIANTS}[target]
    layers = {name: CASES[name] for name in (CASES if target in TARGETS else FEW)}
    elements = element_cases()
    models = {name: layer.model for name, layer in layers.items()}
    models |= {name: model for name, (model, _, _) in elements.items()}
    targets = {"t": {"target": f"llvm -mtriple={triple} {options}"}}
    bundle = support.build(tmp_path, models, targets=targets)["t"].path
    compiler = support.require_program(f"{triple}-gcc")
    source = support.ROOT / "tests" / "c" / "run_entry.c"
    link = [bundle / "librecipe.so", "-Wl,-rpath,$ORIGIN", "-o", bundle / "run"]
    subprocess.run([compiler, f"-I{bundle}", source, *link], check=True)

    runs = [
        (name, list(feed.values()), *support.reference(layer.model, feed))
        for name, layer in layers.items()
        for feed in layer.feeds
    ]
    runs += [(name, inputs, expected) for name, (_, inputs, expected) in elements.items()]
    wrong = []
    for cpu in cpus:
        results = run_emulated(bundle, triple, cpu, runs, tmp_path)
        for (name, _, expected), actual in zip(runs, results, strict=True):
            try:
                (assert_each_close if name in elements else support.assert_close)(actual, expected)
            except AssertionError as error:
                wrong.append(f"{name} {expected.shape} on {cpu}: {str(error)[:400]}")
    assert not wrong, "\n".join(wrong)
