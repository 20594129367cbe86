"""A file without an end is refused at its limit."""

import pytest
from support import cli, model, write_recipe

import tvmpack


@pytest.mark.parametrize("command", ["tune RECIPE --results", "bench BUNDLE --baseline", "build"])
def test_it_is_named_with_its_limit(tmp_path, command):
    recipe = write_recipe(tmp_path, {"f": model("g (float[3] x) => (float[3] y) { y = Neg(x) }")})
    places = {"RECIPE": recipe}
    if "BUNDLE" in command:
        [places["BUNDLE"]] = (bundle.path for bundle in tvmpack.build(recipe).values())
    words = [places.get(word, word) for word in command.split()]
    result = cli(*words, "/dev/zero", *["--set", "tuning=records"] * ("--results" in words))
    assert result.returncode == 2
    assert "/dev/zero" in result.stderr and "larger than" in result.stderr
