"""Every example recipe works as it stands."""

import json
import re

import pytest
from support import ROOT, cli

from tvmpack.bundle import Bundle
from tvmpack.recipe import load_jobs


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_an_example_builds_and_verifies(recipe, tmp_path):
    built = cli("build", recipe, "--out", tmp_path)
    assert built.returncode == 0, built.stderr
    jobs = load_jobs(recipe, out=tmp_path)
    entries = {entry.name for entry in jobs[0].entries}
    for job in jobs:
        assert set(Bundle.open(job.out).manifest["entries"]) == entries
    verified = cli("verify", recipe, "--out", tmp_path, "--json")
    assert verified.returncode == 0, verified.stdout + verified.stderr
    assert {c["entry"] for c in json.loads(verified.stdout)["comparisons"]} == entries


def test_the_documented_recipes_are_valid(tmp_path):
    examples = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/recipe.md").read_text(), re.DOTALL)
    assert examples
    for text in examples:
        (tmp_path / "recipe.yaml").write_text(text)
        assert load_jobs(tmp_path / "recipe.yaml", need_sources=False)
