"""An installed copy builds a recipe far from the checkout."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
from shipping import run
from support import ROOT, assert_close, model, normal, require_program, write_recipe

import tvmpack

# The dependencies are this environment's, so make sure that tvmpack itself is not.
START = """
import sys, tvmpack, tvmpack.cli
assert tvmpack.__file__.startswith(sys.argv.pop(1)), tvmpack.__file__
tvmpack.cli.main()
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree, so that changes count before they are committed."""
    git, folder = require_program("git"), tmp_path_factory.mktemp("source")
    for name in ("tvmpack", "toolchains"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Copy"]):
        run(git, *step, cwd=folder)
    return folder


@pytest.mark.parametrize(("way", "toolchain"), [("wheel", "zig"), ("git", "gcc")])
def test_an_installed_copy_builds_a_recipe(source, tmp_path, way, toolchain):
    require_program("gcc")
    requirement, site = f"git+{source.as_uri()}", tmp_path / "site"
    if way == "wheel":
        # This goes by way of the source archive, which is so tested too.
        run(sys.executable, "-m", "build", "--outdir", tmp_path, source, cwd=tmp_path)
        [requirement] = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement)
    assert (site / "bin/tvmpack").is_file()
    assert (site / "tvmpack/LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    [metadata] = site.glob("tvmpack-*.dist-info/METADATA")
    assert "License-Expression: Apache-2.0\nLicense-File: LICENSE\n" in metadata.read_text()

    functions = {"f": model("g (float[n] x) => (float[n] y) { y = Exp(x) }")}
    targets = {"here": {"target": "llvm", "toolchain": toolchain}}
    recipe = write_recipe(tmp_path, functions, targets=targets)
    command = [sys.executable, "-c", START, site, "build", recipe, "--json"]
    printed = run(*command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})
    library = tvmpack.load(json.loads(printed)["targets"]["here"]["bundle"])
    assert_close(library["f"](normal(9)), np.exp(normal(9)))
