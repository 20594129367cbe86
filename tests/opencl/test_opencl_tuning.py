"""Tuning for OpenCL: on a GPU, or on PoCL if all cases are asked for."""

import gpu_tuning
import opencl_support
import support
from kernel_cases import dense
from test_opencl_kernels import everything

import tvmpack


@everything
def test_records_are_measured_and_built(tmp_path):
    case = dense(20, 70, 24)
    opencl_support.build(tmp_path, {"f": case.model})
    gpu_tuning.tune(tmp_path, "--budget", "1s")
    assert "v1 opencl kernel" in (tmp_path / "records.tuning").read_text()
    (bundle,) = tvmpack.build(tmp_path / "recipe.yaml", settings="tuning=records.tuning").values()
    assert bundle.manifest["tuning"]["tuned"] == 1
    (feed,) = case.feeds
    support.assert_close(tvmpack.load(bundle)["f"](feed), support.reference(case.model, feed)[0])
