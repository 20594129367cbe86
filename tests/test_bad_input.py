"""Bad input gets one clear message and its exit code, and the previous bundle stays whole."""

import json
import shutil
import signal

import onnx
import pytest
from support import assert_close, build, cli, contents, model, normal, require_program, write_recipe

import tvmpack
from tvmpack import InputError
from tvmpack.compiler.frontends.signature import Dimensions
from tvmpack.model_files import onnx_file
from tvmpack.recipe import load_jobs
from tvmpack.triple import Triple

DENSE = model(
    "g (float[batch, 4] pixels) => (float[batch, 64] y) { y = MatMul(pixels, w) }", w=normal(4, 64)
)
WHOLE = DENSE.SerializeToString()


@pytest.fixture(scope="module")
def previous(tmp_path_factory):
    return build(tmp_path_factory.mktemp("previous"), {"f": DENSE})["native"].path.parent


@pytest.fixture
def fails(tmp_path, previous):
    """Builds over a good bundle, and gives what was printed."""
    shutil.copytree(previous, tmp_path / "dist")

    def attempt(code, function, *options, **keys):
        result = cli(*options, "build", write_recipe(tmp_path, {"f": function}, **keys))
        assert (result.returncode, result.stdout) == (code, ""), result.stderr
        assert sum(line.startswith("error: ") for line in result.stderr.splitlines()) == 1
        assert options or "Traceback" not in result.stderr
        assert contents(tmp_path / "dist") == contents(previous)
        assert [path.name for path in (tmp_path / "dist").iterdir()] == ["native"]
        return result.stderr

    return attempt


@pytest.fixture
def python(tmp_path):
    def function(*lines):
        (tmp_path / "k.py").write_text("def make():\n" + "".join(f"    {x}\n" for x in lines))
        return {"python": "k.py:make"}

    return function


@pytest.mark.parametrize(
    ("settings", "line", "nearest"),
    [
        ({"dimms": {}}, 4, "dims"),
        ({"inputs": {"pixel": [1, 4]}}, 5, "pixels"),
        ({"dims": {"bacth": 1}}, 5, "batch"),
    ],
)
def test_a_misspelt_name(fails, settings, line, nearest):
    printed = fails(2, {"model": DENSE, **settings})
    assert f"recipe.yaml:{line} " in printed
    assert f'Did you mean "{nearest}"?' in printed


@pytest.mark.parametrize(
    ("settings", "hint"),
    [
        ({"inputs": {"pixels": [1]}}, "has 2 axes"),
        ({"inputs": {"pixels": [1, 5]}}, "fixed at 4"),
        ({"inputs": {"pixels": [9, 4]}, "dims": {"batch": "1..8"}}, "outside its range"),
        ({"inputs": {"pixels": ["n", 4]}, "dims": {"batch": 1}}, "dimensions are: n"),
    ],
)
def test_shapes_that_contradict(tmp_path, settings, hint):
    [job] = load_jobs(write_recipe(tmp_path, {"f": {"model": DENSE, **settings}}))
    with pytest.raises(InputError, match=hint):
        dimensions = Dimensions(job.entries[0], {"pixels": ["batch", 4]})
        dimensions.shape("pixels")
        dimensions.check_all_used()


def test_a_missing_model(fails, tmp_path):
    (tmp_path / "resnet.onnx").touch()
    assert 'Did you mean "resnet.onnx"?' in fails(2, {"model": "resnt.onnx"})


def test_a_cut_model(fails, tmp_path):
    (tmp_path / "m.onnx").write_bytes(WHOLE[:500])
    printed = fails(2, {"model": "m.onnx"})
    assert "cut short" in printed
    assert "recipe.yaml:3 " in printed


def test_a_model_cut_anywhere_is_refused(tmp_path):
    for length in range(len(WHOLE)):
        (tmp_path / "m.onnx").write_bytes(WHOLE[:length])
        with pytest.raises(InputError):
            onnx_file.read(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("content", "hint"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04" + bytes(30), "zip archive"),
        (b"<!doctype html>", "web page"),
        (b"\x10" + bytes(7) + b'{"a": {}}', "safetensors"),
    ],
)
def test_a_file_that_is_not_onnx(tmp_path, content, hint):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(InputError, match=hint):
        onnx_file.read(tmp_path / "m.onnx")


def test_weights_that_do_not_fill_their_shape(fails):
    proto = onnx.load_from_string(WHOLE)
    proto.graph.initializer[0].raw_data = bytes(12)
    assert '"w"' in fails(2, proto)


def test_external_data_that_is_cut_missing_or_elsewhere(tmp_path):
    path, proto = tmp_path / "m.onnx", onnx.load_from_string(WHOLE)
    onnx.save(proto, path, save_as_external_data=True, location="w.bin", size_threshold=0)
    assert onnx_file.read(path).graph.initializer[0].raw_data == normal(4, 64).tobytes()
    (tmp_path / "w.bin").write_bytes(bytes(10))
    with pytest.raises(InputError, match=r"w\.bin: the file is cut short"):
        onnx_file.read(path)
    (tmp_path / "w.bin").unlink()
    with pytest.raises(InputError, match=r"w\.bin: No such file"):
        onnx_file.read(path)
    proto.graph.initializer[0].external_data[0].value = "../w.bin"
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(InputError, match="outside its folder"):
        onnx_file.read(path)


def test_a_hub_model_that_cannot_be_fetched(tmp_path):
    recipe = write_recipe(tmp_path, {"f": "hf://owner/repo/m.onnx"})
    result = cli("check", recipe, env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)})
    assert result.returncode == 2
    assert 'cannot download "m.onnx"' in result.stderr


def test_all_unsupported_operators_are_listed_with_their_nodes(fails):
    proto = model("""g (float[4] x) => (float[4] y) {
        a = acme.Warp(x)  b = Relu(a)  c = acme.Blend(b)  y = acme.Warp(c)
    }""")
    for node, name in zip(proto.graph.node, ["first", "fine", "middle", "last"], strict=True):
        node.name = name
    printed = fails(3, proto)
    assert "acme.Warp: first, last" in printed
    assert "acme.Blend: middle" in printed
    assert "Relu" not in printed


def test_an_exception_in_the_users_python(fails, python):
    function = python("print('chatter')", "return 1 / 0")
    printed = fails(2, function)
    assert "k.py:make raised ZeroDivisionError" in printed
    assert "k.py:3" in printed
    assert "chatter" in printed
    assert "Traceback" in fails(2, function, "--debug")


def test_a_crash_of_the_compiler(fails, python):
    function = python(
        "import ctypes, resource",
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))",
        "ctypes.string_at(0)",
    )
    assert "crashed (signal 11, Segmentation fault) while importing f" in fails(3, function)
    assert 'k.py", line 4' in fails(3, function, "--debug")


@pytest.mark.parametrize(
    ("replacement", "code", "message"),
    [
        ("tvm.get_global_func('target.build.llvm')", 3, "TVM failed while optimising f"),
        ("lambda *_: tvm.target.Target({'kind': 'none'})", 3, "TVM failed while optimising f"),
        ("None", 70, "a bug in tvmpack showed while optimising f"),
    ],
    ids=["native", "python", "ours"],
)
def test_tvms_exceptions_are_told_from_our_bugs(fails, python, replacement, code, message):
    function = python(
        "import tvm, tvmpack.compiler.passes",
        f"tvmpack.compiler.passes.fuse_producers = {replacement}",
        "x = tvm.te.placeholder((4,), 'float32')",
        "return [x, tvm.te.compute((4,), lambda i: x[i] + 1)]",
    )
    assert message in fails(code, function)


def test_an_unknown_cpu(fails):
    targets = {"native": {"target": "llvm -mtriple=x86_64-linux-gnu -mcpu=haswel"}}
    assert 'Did you mean "haswell"?' in fails(2, DENSE, targets=targets)


@pytest.mark.parametrize(
    ("settings", "hint"),
    [
        ({"cc": "no-such-compiler"}, "is not found"),
        ({"cc": "true"}, "wrote no object"),
        ({"sysroot": "nowhere"}, "is not a folder"),
        ({"ldflags": ["-lnothing"]}, "cannot link"),
        # It passes the probe, so the failure comes when the new bundle is half written.
        ({"cc": "gcc", "cflags": ["-Dint64_t=+"]}, "did not compile"),
        ({"cc": "gcc", "ldflags": ["-Wl,--no-as-needed", "-Wl,@extra"]}, "fails the audit"),
    ],
)
def test_toolchain_trouble(fails, tmp_path, settings, hint):
    (tmp_path / "extra").write_text("-lresolv")
    require_program("gcc")
    targets = {"native": {"target": "llvm", "toolchain": "own"}}
    assert hint in fails(4, DENSE, targets=targets, toolchains={"own": settings})


def test_one_targets_failure_leaves_the_others_whole(tmp_path):
    require_program("gcc")
    targets = {
        "board": {"target": "llvm -mtriple=riscv64-linux-gnu", "toolchain": "gcc"},
        "here": {"target": "llvm"},
        "sdk": {"target": "llvm", "toolchain": "sdk"},
    }
    toolchains = {"sdk": {"env_script": "environment-setup-*"}}
    recipe = write_recipe(tmp_path, {"f": DENSE}, targets=targets, toolchains=toolchains)
    for command in ("check", "build"):
        result = cli(command, recipe, "--json")
        assert (result.returncode, json.loads(result.stdout)["failed"]) == (4, ["board", "sdk"])
        assert 'target "board": it is for riscv64, but its compiler builds for' in result.stderr
        assert "board: importing" not in result.stderr
    assert [path.name for path in (tmp_path / "dist").iterdir()] == ["here"]
    assert_close(
        tvmpack.load(tmp_path / "dist/here")["f"](normal(2, 4)), normal(2, 4) @ normal(4, 64)
    )


def test_a_compiler_for_another_libc(fails):
    require_program("gcc")
    host = Triple.host()
    other = Triple(host.architecture, "musl" if host.abi == "gnu" else "gnu")
    targets = {"native": {"target": f"llvm -mtriple={other}", "toolchain": "gcc"}}
    assert "glibc" in fails(4, DENSE, targets=targets)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_build_cleans_up(tmp_path, python, number):
    send = f"psutil.Process().parents()[1].send_signal({number:d})"  # past the fork server
    function = python("import psutil, signal", send, "signal.pause()")
    (tmp_path / "tmp").mkdir()
    recipe = write_recipe(tmp_path, {"f": function})
    result = cli("build", recipe, env={"TMPDIR": str(tmp_path / "tmp")})
    assert result.returncode == 128 + number
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.glob("tmp/tvmpack-*"))


@pytest.mark.parametrize("file", ["notes.txt", "manifest.json"])
def test_a_folder_that_is_no_bundle_is_left_alone(tmp_path, file):
    (tmp_path / "dist/native").mkdir(parents=True)
    (tmp_path / "dist/native" / file).write_text('{"mine": true}')
    with pytest.raises(InputError, match="is not a bundle"):
        tvmpack.build(write_recipe(tmp_path, {"f": DENSE}))
    assert list(contents(tmp_path / "dist").values()) == [b'{"mine": true}']


@pytest.mark.parametrize(
    ("arguments", "code", "hint"),
    [
        (["build", "missing.yaml"], 2, "cannot read missing.yaml"),
        (["build", "model.onnx"], 2, "tvmpack init"),
        (["build"], 2, "Missing argument"),
        (["build", "recipe.yaml", "--fast"], 2, "--fast"),
        (["init", "missing.onnx"], 2, "cannot read the model"),
        (["run", ".", "f"], 5, "is not a bundle"),
    ],
)
def test_errors_come_as_json_too(tmp_path, arguments, code, hint):
    result = cli(*arguments, "--json", cwd=tmp_path)
    error = json.loads(result.stdout)["error"]
    assert result.returncode == error["exit_code"] == code
    assert hint in error["message"] + error["remedy"]
    assert hint in result.stderr
