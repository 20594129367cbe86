"""What users put into a toolchain harms neither other CPUs, the process nor other targets."""

import json
import subprocess
import sys

from support import cli, model, require_program, write_recipe

NEGATE = {"f": model("g (float[n] x) => (float[n] y) { y = Neg(x) }")}


def test_cpu_flags_do_not_reach_the_runtime(tmp_path):
    flags = {"x86_64": "-march=icelake-server -mbmi2", "aarch64": "-mcpu=cortex-a76"}
    recipe = write_recipe(
        tmp_path,
        NEGATE,
        targets={a: {"target": f"llvm -mtriple={a}-linux-gnu", "toolchain": a} for a in flags},
        toolchains={
            a: {"cc": f"{require_program(f'{a}-linux-gnu-gcc')} {own}", "cflags": f"-O3 {own}"}
            for a, own in flags.items()
        },
    )
    for architecture, cpu in (("x86_64", "Nehalem"), ("aarch64", "cortex-a53")):
        runner = f"{require_program(f'qemu-{architecture}')} -cpu {cpu}"
        result = cli("verify", recipe, "--only", architecture, "--runner", runner)
        assert result.returncode == 0, result.stderr


def test_fast_maths_leaves_the_process_its_denormals(tmp_path):
    recipe = write_recipe(
        tmp_path,
        NEGATE,
        targets={"t": {"target": "llvm", "toolchain": "fast"}},
        toolchains={"fast": {"cc": "gcc", "cflags": "-Ofast", "ldflags": "-ffast-math"}},
    )
    assert cli("build", recipe).returncode == 0
    script = "import sys, tvmpack; x = 5e-324; tvmpack.load(sys.argv[1]); sys.exit(repr(x * 2.0))"
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "dist/t"], capture_output=True
    )
    assert result.stderr.strip() == b"1e-323"


def test_verify_goes_on_after_a_bad_toolchain(tmp_path):
    targets = {"bad": {"target": "llvm", "toolchain": "gone"}, "good": {"target": "llvm"}}
    recipe = write_recipe(tmp_path, NEGATE, targets=targets, toolchains={"gone": {"cc": "no-cc"}})
    result = cli("verify", recipe, "--json")
    assert result.returncode == 4
    assert {c["target"] for c in json.loads(result.stdout)["comparisons"]} == {"good"}
