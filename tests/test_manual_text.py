"""What the manual names exists: links, files, commands, flags and recipes' keys."""

import ast
import json
import re
import subprocess

import jsonschema
import pytest
import typer
import yaml
from manual import PAGES, anchors, code_spans, examples, prose
from support import ROOT

from tvmpack.cli.app import app
from tvmpack.recipe import load_jobs
from tvmpack.recipe.schema import Recipe

GROUP = typer.main.get_command(app)
FLAGS = {
    name: {"--help", *(word for p in each.params for word in p.opts if word.startswith("-"))}
    for name, each in {"": GROUP, **GROUP.commands}.items()
}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)


@each_page
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub("`[^`]*`", "", prose(page))):
        name, _, anchor = link.partition("#")
        path = page.parent / name if name else page
        if not path.exists() or (anchor and anchor not in anchors(path)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[[^]]+\]\(docs/([\w-]+\.md)\)", prose(PAGES[0]), re.MULTILINE)
    assert sorted(listed) == [page.name for page in PAGES[1:]]


def test_every_flag_is_explained_somewhere():
    words = {word for page in PAGES for word in re.findall(r"(?<![\w-])-[\w-]+", page.read_text())}
    assert set().union(*FLAGS.values()) - words <= {"--help"}


def wrong_words(text):
    """Of each tvmpack command in a line of shell or Make, or in a synopsis."""
    for name, rest in re.findall(
        r"(?:^|[|=&;(] *|shell )tvmpack(?: ([a-z]+))?((?: [^#|;)>&]*)?)", text
    ):
        if name not in FLAGS:
            yield name
            continue
        flags = re.findall(r"(?<=[ \[])--?[a-z][\w-]*", re.sub(r"\"[^\"]*\"|'[^']*'", "", rest))
        yield from (f"{name} {flag}" for flag in flags if flag not in FLAGS[name])


def test_a_wrong_command_or_flag_is_noticed():
    line = 'tvmpack run b --runner "qemu -cpu x" [--input F] | tvmpack bild r  # tvmpack run --no'
    assert list(wrong_words(line.partition("#")[0])) == ["run --input", "bild"]


@each_page
def test_commands_have_the_flags_that_they_are_given(page):
    blocks = examples("sh", "console", "make", "ninja", page=page.name)
    lines = [line for block in blocks for line in block.script.replace("\\\n", "").splitlines()]
    lines = [re.sub(r"^\s*(\w+=\S+ )*", "", line.partition("#")[0]) for line in lines]
    for span in code_spans(page):
        is_command = span.partition(" ")[0] in FLAGS and " -" in span
        lines.append(f"tvmpack {span}" if is_command else span)
    assert not [word for line in lines for word in wrong_words(line)]


@pytest.mark.parametrize("example", examples("yaml"), ids=str)
def test_a_recipe_fits_the_schema_and_resolves(example, tmp_path):
    """An excerpt gets a function to go with it, and a preset a target too."""
    keys = yaml.safe_load(example.text)
    if (example.file_name or "").startswith("toolchains/"):
        keys = {"toolchains": {"new": keys}, "targets": {"board": {"toolchain": "new"}}}
    recipe = {"functions": {"f": {"model": "f.onnx"}}, **keys}
    jsonschema.validate(recipe, Recipe.model_json_schema())
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    assert load_jobs(tmp_path / "recipe.yaml", need_sources=False)


@pytest.mark.parametrize("example", examples("python", "json", "sh", "console"), ids=str)
def test_an_example_parses(example):
    if example.language == "python":
        ast.parse(example.text, feature_version=(3, 10))
    elif example.language == "json":
        json.loads(example.text)
    else:
        subprocess.run(["bash", "-n"], input=example.script, text=True, check=True)


@each_page
def test_the_sources_that_a_page_names_exist(page):
    folders = ("tvmpack", "tests", "benchmarks", "configs", "toolchains", "reliability")
    known = [f"/{path.relative_to(ROOT)}" for name in folders for path in (ROOT / name).rglob("*")]
    known += [f"/{name}" for name in folders]
    # Elsewhere, a name without one of those folders is the user's own file.
    start = "" if page.name in ("architecture.md", "extending.md") else f"(?:{'|'.join(folders)})/"
    words = {word for span in code_spans(page) for word in span.split()}
    names = [w for w in words if re.fullmatch(rf"{start}[\w/]*(\w\.(py|c|h|yaml)|\w/)", w)]
    missing = [n for n in names if not any(path.endswith(f"/{n.rstrip('/')}") for path in known)]
    assert set(missing) <= {"model.c", "recipe.yaml"}  # the user's
