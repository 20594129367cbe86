"""Every example recipe works as it stands."""

import json

import cuda_support
import pytest
from support import ROOT, cli, require_program

from tvmpack.bundle import Bundle
from tvmpack.recipe import load_jobs
from tvmpack.triple import Triple


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_an_example_builds_and_verifies(recipe, tmp_path):
    jobs = load_jobs(recipe, out=tmp_path)
    for job in jobs:
        if job.target.triple.architecture != Triple.host().architecture:
            require_program(f"qemu-{job.target.triple.architecture}")
    built = cli("build", recipe, "--out", tmp_path)
    assert built.returncode == 0, built.stderr
    entries = {entry.name for entry in jobs[0].entries}
    for job in jobs:
        assert set(Bundle.open(job.out).manifest["entries"]) == entries
    if jobs[0].gpu and jobs[0].gpu.kind == "cuda" and cuda_support.architecture() is None:
        return
    verified = cli("verify", recipe, "--out", tmp_path, "--json")
    assert verified.returncode == 0, verified.stdout + verified.stderr
    compared = {(c["target"], c["entry"]) for c in json.loads(verified.stdout)["comparisons"]}
    assert compared == {(job.target_name, entry) for job in jobs for entry in entries}
