"""Names from models and recipes stay text, wherever they go."""

import re

import numpy as np
import onnx
import pytest
from onnx import helper
from shipping import command, run
from support import assert_close, model, normal, reference, require_program, write_recipe

import tvmpack
from tvmpack import InputError
from tvmpack.cli import output
from tvmpack.model_files import onnx_file

TERMINAL = "\x1b]0;title\x07\x1b[2J\x9b\u202e\r\nforged [red]é漢"
NAMES = [
    "../../escaped",
    '"); oops(); /* */ %s%n{0} ??/\n#error oops //\\',
    "$(shell touch escaped) `touch escaped` ${oops};# -Wl,--oops @oops " + "n" * 300,
    TERMINAL,
    "int",
]
TARGET = "t é=@"
FILES = {"library": "l ib@=+é.so", "header": "h é=@.h", "params": "p é=@+", "graph": "g {entry}"}


def named_model():
    """Each name is that of an input, its dimension and a node, and starts those of the others."""
    nodes, inputs, outputs, weights = [], [], [], []
    for count, name in enumerate(NAMES, 1):
        inputs.append(helper.make_tensor_value_info(name, 1, [name, 4]))
        outputs.append(helper.make_tensor_value_info(f"{name}/", 1, [name, count]))
        weights.append(onnx.numpy_helper.from_array(normal(4, count), f"{name}.w"))
        nodes.append(helper.make_node("MatMul", [name, f"{name}.w"], [f"{name}/"], name=name))
    graph = helper.make_graph(nodes, "g", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


def assert_harmless(text):
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]|^forged", text, re.MULTILINE)


def test_from_the_build_to_an_exported_tree(tmp_path, monkeypatch):
    folder, proto = tmp_path / "a/b/c d,$x;#%é", named_model()
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
    write_recipe(folder, {"int": proto}, files=FILES, targets={TARGET: {"target": "llvm"}})
    inputs = {name: normal(rows, 4) for rows, name in enumerate(NAMES, 1)}
    np.savez("in.npz", **inputs)
    before, bundle = set(tmp_path.rglob("*")), f"out/{TARGET}"
    for arguments in [
        ["build", "recipe.yaml", "--out", "out", "--dump", "out/dump", "--depfile", "out/d"],
        ["inspect", bundle, "--html", "out/page.html"],
        ["run", bundle, "int", "--inputs", "in.npz", "--outputs", "out/out.npz"],
        ["verify", "recipe.yaml", "--out", "out", "--layers", "--save", "out/saved"],
        ["bench", bundle, "--seconds", "0.01", "--profile"],
        ["pack", bundle, "-o", "out"],
        ["init", "int.onnx", "-o", "out/init.yaml"],
        ["list", "out/init.yaml"],
        ["export", "recipe.yaml", "--out", "out/tree"],
    ]:
        code, printed, messages = command(*arguments)
        assert code == 0, messages
        assert_harmless(printed + messages)
    run(require_program("make"), "-C", "out/tree", "CFLAGS=-O0")
    header = f"{bundle}/{FILES['header']}"
    run(require_program("gcc"), "-fsyntax-only", "-Wall", "-Werror", "-xc", header)

    assert all(path.is_relative_to(folder / "out") for path in set(tmp_path.rglob("*")) - before)
    assert not list(tmp_path.rglob("escaped"))
    assert [tensor.name for tensor in tvmpack.load(bundle).signatures["int"].inputs] == NAMES
    for name, expected in zip(NAMES, reference(proto, inputs), strict=True):
        assert_close(np.load("out/out.npz")[f"{name}/"], expected)


def test_errors_notes_and_tables(capsys):
    output.print_error(InputError(TERMINAL, where=TERMINAL, detail=TERMINAL, remedy=TERMINAL))
    output.note(TERMINAL)
    output.print_table(["name"], [[TERMINAL], ["\ud800"]])
    printed, messages = capsys.readouterr()
    assert_harmless(printed + messages)
    assert r"\x1b[2J\x9b\u202e\r\nforged [red]é漢" in printed


@pytest.mark.parametrize("name", [b"input", b"rows", b"inner", b"Abs"])
@pytest.mark.parametrize("byte", [b"\xff", b"\0"])
def test_a_name_that_is_no_text_is_refused(tmp_path, name, byte):
    proto = model("g (float[rows] input) => (float[rows] y) { inner = Abs(input) y = Neg(inner) }")
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString().replace(name, byte + name[1:]))
    with pytest.raises(InputError, match="is not UTF-8 text"):
        onnx_file.read(tmp_path / "m.onnx")
