"""Fusion, and every option that the GPU's schedules offer to tuning, on a real GPU."""

import cuda_support
import gpu_tuning
import pytest
from cuda_cases import with_twins

pytestmark = cuda_support.needs_gpu


@pytest.mark.parametrize("arch", [None, 75])
def test_attention_and_projections_take_few_launches(arch, tmp_path):
    gpu_tuning.check_fusion(cuda_support.build(tmp_path, gpu_tuning.FUSED, arch=arch))


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_no_candidate_is_wrong(dtype, tmp_path):
    names = ["stem", "odd_dense", "medium_dense", "deep_convolution", "rows_by_columns"]
    names += ["attention", "long_attention", "projections", "middle_softmax", "global_pool"]
    models = {name: case.model for name, (case, _) in with_twins(names, dtype).items()}
    cuda_support.build(tmp_path, models)
    gpu_tuning.tune(tmp_path, "--budget", "30s")
