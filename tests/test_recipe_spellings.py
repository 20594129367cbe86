"""A recipe as people save and type it gives the clean one's jobs, or a message with the cause."""

import math
import re

import pytest
from support import assert_close, normal

import tvmpack
from tvmpack import InputError
from tvmpack.compiler.frontends.python import arguments
from tvmpack.recipe import load_jobs

CLEAN = """\
name: demo
out: dist/café
functions:
  f:
    model: my models/café.onnx
    inputs:
      x: [1, 3, 224, 224]
      y: [null, N, C]
    dims:
      N: 10
      C: -1
  g:
    python: k.py:make
    args: {n: 10, scale: 1000.0, text: '8'}
targets:
  t:
    target: llvm -mattr=+a,+b
    opt_level: 2
    toolchain: own
    offload: [o]
  gpu: {target: cuda, archs: [sm_90], cuda_graph: true}
toolchains:
  own:
    cc: sdk/gcc
    cflags: [-O2, -Isdk/include, -I, HOME/include]
offloads:
  o:
    rules:
      - {match: add, call: f(), status: true}
"""
SHAPE, FLAGS = "[1, 3, 224, 224]", "[-O2, -Isdk/include, -I, HOME/include]"
MODEL = "my models/café.onnx"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my models").mkdir()
    for name in (MODEL, "k.py"):
        (tmp_path / name).touch()

    def jobs(old="", new="", save=str.encode):
        assert old in CLEAN
        text = re.sub(r"(?<![$])HOME(?=/)", str(tmp_path), CLEAN.replace(old, new, 1))
        (tmp_path / "recipe.yaml").write_bytes(save(text))
        return load_jobs(tmp_path / "recipe.yaml")

    return jobs


SPELLINGS = {
    SHAPE: [
        "1x3x224x224", "1X3X224X224", "1 x 3 x 224 x 224", "1x 3x 224x 224", "1×3×224×224",
        "1*3*224*224", "[1x3x224x224]", "[1 3 224 224]", '"(1, 3, 224, 224)"', "(1,3,224,224,)",
        '["1", "3", 224.0, 0224]',
    ],
    "[null, N, C]": [
        "[?, N, C]", "[ ? , N, C]", "[-1, N, C]", "?xNxC", "-1 x N x C", "[~, N, C]",
        '"(null, N, C)"', "(~, N, C)", "[none, N, C]",
    ],
    "N: 10": ['N: "10"', "N: 010", "N: 10..10", "<<: {N: 10}"],
    "C: -1": ["C: ?", "C: ?  # open", 'C: "?"', "C: ~"],
    "n: 10": ["n: 010", 'n: !!int "10"'],
    "scale: 1000.0": ["scale: 1e3", "scale: !!float 1000"],
    "text: '8'": ["text: !!str 8"],
    MODEL: [r"my models\café.onnx", r"'.\my models\café.onnx'", "~/my models/cafe\u0301.onnx"],
    "dist/café": [r"dist\café", "~/dist/café"],
    "sdk/gcc": [r"sdk\gcc", "~/sdk/gcc"],
    FLAGS: [
        "-O2 -Isdk/include -I ~/include", r"-O2 -Isdk\include -I ~\include",
        "[-O2 -Isdk/include, -I HOME/include]", r"[-O2, -Isdk\include, -I, ~/include]",
    ],
    "llvm -mattr=+a,+b": ["{kind: llvm, mattr: [a, +b], mcpu: }"],
    "opt_level: 2": ['opt_level: "2"'],
    "archs: [sm_90]": ["archs: 90", "archs: 9.0"],
    "cuda_graph: true": ["cuda_graph: on", 'cuda_graph: "True"'],
    "status: true": ["status: yes"],
}  # fmt: skip


@pytest.mark.parametrize("clean", SPELLINGS)
def test_other_spellings_give_the_same_jobs(load, clean):
    expected = load()
    for spelling in SPELLINGS[clean]:
        jobs = load(clean, spelling)
        assert jobs == expected, spelling
        assert repr(jobs[0].entries[1].source) == repr(expected[0].entries[1].source)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("end", ["\r\n", "\r", " \t\n"])
def test_encodings_and_line_ends(load, encoding, end):
    assert load(save=lambda text: text.replace("\n", end).encode(encoding)) == load()


@pytest.mark.parametrize(
    ("clean", "mistake", "hint"),
    [
        ("N: 10", "N: 1:32", "a range such as 1..32, not '1:32'"),
        ("N: 10", "N: 1e3", "not '1e3'"),
        ("N: 10", "N: 1.000", "not '1.000'"),
        ("N: 10", "N: no", "not 'no'"),
        (SHAPE, "[0x10]", "not '0x10'"),
        (SHAPE, "[*, 3]", "starts with *"),
        (MODEL, r'"my models\new.onnx"', "starts an escape"),
        (MODEL, r'"my models\café.onnx"', "starts an escape"),
        (MODEL, r'"\U00110000"', "starts an escape"),
        (MODEL, r'"\ud800"', "half of a character"),
        (MODEL, "“m.onnx”", "typographic"),
        (MODEL, "*base", "Define it with &"),
        (MODEL, "!!binary aGk=", "no meaning"),
        (MODEL, "\x1b[2J", "U+001B"),
        ("dist/café", r"C:\dist", "drive"),
        ("dist/café", r'"build\new"', "starts an escape"),
        ("dist/café", "$HOME/dist", "${HOME}"),
        ("dist/café", "dist-$VERSION", "${VERSION}"),
        ("dist/café", "dist/{target}", "Only ${VARIABLE}"),
        ("dist/café", "s3://bucket/dist", "on this machine"),
        ("dist/café", r"\\server\dist", "on this machine"),
        ("dist/café", "~no_such_user/dist", "home of no user"),
        ("name: demo", "tuning: $HOME/records.txt", "${HOME}"),
        ("out: dist/café", "---\nout: dist", "one document"),
        (FLAGS, "[-Wl,-O1]", '"-Wl,-O1" in quotes'),
        (FLAGS, "-Ia, -Ib", "ends in a comma"),
        (FLAGS, "\u2013O2", "typographic dash"),
        ("llvm -mattr=+a,+b", "{kind: llvm, mattr: +a,+b}", "a comma ends a value"),
        ("llvm -mattr=+a,+b", "{kind: llvm, mcpu: [a]}", "cannot name a CPU"),
        ("llvm -mattr=+a,+b", "llvm -mattr=-a;b", "cannot name a feature"),
        ("f()", "f() /* add", "opens /* and does not close it"),
        ("f()", "f() // add\\", "backslash"),
        ("name: demo", f"files: {{header: {'漢' * 90}.h}}", "no plain file name"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_line(load, clean, mistake, hint):
    with pytest.raises(InputError) as caught:
        load(clean, mistake)
    assert hint in str(caught.value)
    line = CLEAN[: CLEAN.index(clean)].count("\n") + 1
    assert f"recipe.yaml:{line} " in caught.value.where


@pytest.mark.parametrize(
    "flags",
    [
        ["-DTEXT=a b"],
        ['-DTEXT="a -b"'],
        ["-Xcompiler", "-O2 -g"],
        ["-Imy folder"],
        ["-DA=1,", "-g"],
    ],
)
def test_a_flag_with_spaces_or_commas_stays_whole(load, flags):
    assert load(FLAGS, repr(flags))[0].toolchain.cflags == tuple(flags)


def test_only_arguments_lose_their_spelling(load):
    function = "args:\n    model: hf://o/r/m.onnx\n    revision: 1.10\n  f:\n"
    assert load("f:\n", function)[0].entries[0].source.revision == "1.10"
    assert dict(load("n: 10", "n: -.inf")[0].entries[1].source.args)["n"] == -math.inf


def test_arguments_take_the_types_that_the_callable_declares(load):
    def make(a: bool, b: "int | None", c: str, d=1.0, e=True, f=1, **others):
        pass

    given = "a: no, b: '010', c: off, d: '1e3', e: on, f: 0x10, g: off, h: '8'"
    entry = load("n: 10, scale: 1000.0, text: '8'", given)[0].entries[1]
    read = arguments.for_call(entry, entry.source, make)
    expected = {"a": False, "b": 10, "c": "off", "d": 1e3, "e": True, "f": 16, "g": "off", "h": "8"}
    assert repr(read) == repr(expected)
    assert bool(read["c"])
    with pytest.raises(InputError, match="takes for true") as caught:
        bool(read["g"])
    assert "recipe.yaml:14 " in caught.value.where


def saved(folder, monkeypatch, body):
    text = f'def make(a, b: str, c="relu", d=True, **others):\n    {body}\n'
    (folder / f"{folder.name}.py").write_text(text)
    monkeypatch.syspath_prepend(folder)
    return __import__(folder.name).make


def test_none_stays_text_for_code_that_looks_for_the_word(load, tmp_path, monkeypatch):
    make = saved(tmp_path, monkeypatch, 'return c.lower() == "none"')
    entry = load("n: 10, scale: 1000.0, text: '8'", "c: None")[0].entries[1]
    assert make(0, "", **arguments.for_call(entry, entry.source, make))


def test_none_is_pythons_and_no_text_passes_for_true(load, tmp_path, monkeypatch):
    make = saved(tmp_path, monkeypatch, "pass")
    given = "a: None, b: None, c: None, d: n, e: none, f: [off, {g: None}, '0']"
    entry = load("n: 10, scale: 1000.0, text: '8'", given)[0].entries[1]
    read = arguments.for_call(entry, entry.source, make)
    assert [read[name] for name in "abcde"] == [None, "None", None, False, "none"]
    for text in (read["f"][0], read["f"][1]["g"], read["f"][2]):
        with pytest.raises(InputError, match="takes for true"):
            bool(text)


KERNEL = """from tvm import te
def make(n: int, negate=True):
    x = te.placeholder((n,), "float32")
    return [x, te.compute((n,), lambda i: -x[i] if negate else x[i] * 2)]
"""


def test_a_recipe_from_windows_builds_what_it_means(tmp_path):
    (tmp_path / "my kernels").mkdir()
    (tmp_path / "my kernels/é.py").write_text(KERNEL)
    text = "functions:\n  f:\n    python: my kernels\\é.py:make\n    args: {n: '4', negate: no}\n"
    (tmp_path / "recipe.yaml").write_text(text, "utf-16", newline="\r\n")
    library = tvmpack.load(tvmpack.build(tmp_path / "recipe.yaml")["native"])
    assert_close(library["f"](normal(4)), normal(4) * 2)
