"""Fused attention and joined products, and tuning, on the emulated GPU."""

import subprocess

import gpu_tuning
import support
from cuda_emulator import emulated
from kernel_cases import dense


@emulated
def test_attention_and_projections_take_few_launches(gpu, tmp_path):
    gpu_tuning.check_fusion(gpu.build(tmp_path, gpu_tuning.FUSED))


def test_a_pack_of_candidates(gpu, tmp_path):
    target = {"target": "cuda -arch=sm_80", "toolchain": "quick"}
    keys = {"targets": {"gpu": target}, "toolchains": {"quick": {"cc": "gcc", "cflags": ["-O0"]}}}
    support.write_recipe(tmp_path, {"f": dense(20, 300, 24).model}, **keys)
    options = ["--pack", "pack", "--budget", "1s", "--candidates", 4]
    gpu_tuning.tune(tmp_path, *options, env=gpu.environment)
    printed = subprocess.check_output([tmp_path / "pack/measure"], env=gpu.environment)
    (tmp_path / "results.txt").write_bytes(printed)
    gpu_tuning.tune(tmp_path, "--results", "results.txt", env=gpu.environment)
    assert "v1 cuda/sm_80 kernel" in (tmp_path / "records.tuning").read_text()
