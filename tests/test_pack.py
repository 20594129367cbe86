"""Packages, judged by the tools that open them: tar, sha256sum, pip and CycloneDX's validator."""

import hashlib
import json
import os
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import shipping
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from packaging.utils import parse_wheel_filename
from shipping import answer, command, edit_manifest, run
from support import assert_close, cli, normal, require_program

import tvmpack


@pytest.fixture
def bundle(tmp_path_factory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SOURCE_DATE_EPOCH", raising=False)
    return shipping.copy(tmp_path_factory, "vendor", tmp_path / "a bundle")


def valid_bom(text):
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    bom = json.loads(text)
    known = [c["bom-ref"] for c in (*bom["components"], bom["metadata"]["component"])]
    used = {ref for link in bom["dependencies"] for ref in (link["ref"], *link["dependsOn"])}
    assert sorted(used) == sorted(known)
    return bom


def hashes(bom):
    files = [c for c in bom["components"] if c["bom-ref"].startswith("file:")]
    return {c["name"]: c["hashes"][0]["content"] for c in files}


@pytest.mark.parametrize("name", ["out/", "p.tar.gz", "p.tar.xz"])
def test_a_tar_unpacks_checks_and_runs(bundle, tmp_path, name):
    (bundle / "notes.txt").write_text("not for shipping")
    Path("läbels 1.txt").write_text("cat\ndog\n")
    package = answer("pack", bundle, "-o", name, "--add", "läbels 1.txt", "--version", "1.2")
    assert package["sha256"] == hashlib.sha256(Path(package["path"]).read_bytes()).hexdigest()
    run(require_program("tar"), "xf", package["path"])
    folder = tmp_path / "second-1.2-vendor"
    names = {path.name for path in folder.iterdir()}
    extras = {"SHA256SUMS", "bom.cdx.json", "TVMPACK-NOTICES.txt"}
    assert names == {p.name for p in bundle.iterdir()} - {"notes.txt"} | extras | {"läbels 1.txt"}
    assert (
        run("sha256sum", "--strict", "-c", "SHA256SUMS", cwd=folder).count(": OK") == len(names) - 1
    )
    assert set(answer("inspect", folder, "--check")["check"]["files"]) == names - {"SHA256SUMS"}
    x = normal(3, 4)
    assert_close(tvmpack.load(folder)["scale"](x), x @ shipping.W + x)

    bom = valid_bom((folder / "bom.cdx.json").read_text())
    assert hashes(bom) == {
        name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in names - extras
    }
    models = [c for c in bom["components"] if c["type"] == "machine-learning-model"]
    sources = {model["name"]: model["properties"][-1]["value"] for model in models}
    built_from = json.loads((folder / "manifest.json").read_text())["built_from"]["entries"]
    assert sources == {name: entry["source"] for name, entry in built_from.items()}
    links = {link["ref"]: link["dependsOn"] for link in bom["dependencies"]}
    assert {"file:libadder.so.1", "device:libc.so.6"} < set(links["file:libsecond.so"])


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """That of an environment with NumPy alone."""
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    [site] = folder.glob("lib/python*/site-packages")
    for part in Path(np.__file__).parent.parent.glob("numpy*"):
        (site / part.name).symlink_to(part)
    return folder / "bin/python"


USER = """
import importlib.util, os, random, sys, threading
import numpy as np

assert not any(map(importlib.util.find_spec, ["tvmpack", "tvm", "ml_dtypes", "pydantic"]))
# What Windows lacks.
sys.modules["fcntl"] = None
del os.register_at_fork
import second, old_model

x = np.load("x.npy")
with second.load(threads=2) as library:
    results = [library["scale"](x), second.scale(x=x), old_model.scale(x)]
np.save("y.npy", results)
assert "scale(x: float32[n, 4]) -> y: float32[n, 4]" in second.__doc__
assert (second.BUNDLE / "labels.txt").read_text() == "cat" and "branches" in dir(second)
try:
    second.scale(x.T)
except second.ArgumentError as error:
    print(error)
# The parts that only a GPU's bundle or PyTorch would load.
for path in (second.BUNDLE.parent / "_tvmpack").glob("[a-z]*.py"):
    importlib.import_module(f"second._tvmpack.{path.stem}")
"""


def test_wheels_install_and_run_with_numpy_alone(bundle, python, tmp_path_factory, tmp_path):
    old = shipping.make_old(shipping.copy(tmp_path_factory, "plain", tmp_path / "old"))
    Path("labels.txt").write_text("cat")
    new = answer("pack", bundle, "--format", "wheel", "--add", "labels.txt")["path"]
    renamed = answer("pack", old, "--format", "wheel", "--name", "old-model")["path"]
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-index", "--no-compile", new, renamed, env=environment)
    bundle.rename(tmp_path / "gone")
    np.save("x.npy", x := normal(3, 4))
    assert '"x"' in run(python, "-I", "-c", USER)
    for result in np.load("y.npy"):
        assert_close(result, x @ shipping.W + x)

    with zipfile.ZipFile(new) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    [info] = {name.partition("/")[0] for name in files} - {"second"}
    listed = [line.split(",")[0] for line in files[f"{info}/RECORD"].decode().splitlines()]
    assert listed == list(files)
    described = hashes(valid_bom(files[f"{info}/sboms/bom.cdx.json"].decode()))
    shipped = {name: content for name, content in files.items() if "/_bundle/" in name}
    assert described == {name: hashlib.sha256(c).hexdigest() for name, c in shipped.items()}


@pytest.mark.parametrize(
    ("triple", "needs", "tag"),
    [
        ("x86_64-linux-gnu", {"glibc": "2.2.5"}, "manylinux_2_17_x86_64"),
        ("aarch64-linux-gnu", {"glibc": "2.34"}, "manylinux_2_34_aarch64"),
        ("armv7a-linux-gnueabihf", {"glibc": "2.17"}, "manylinux_2_17_armv7l"),
        ("riscv64-linux-gnu", {"glibc": "2.27"}, "manylinux_2_27_riscv64"),
        ("aarch64-linux-musl", {"libraries": ["libc.so"]}, "musllinux_1_2_aarch64"),
        ("x86_64-linux-gnu", {"libraries": ["libc.so.6", "libopenblas.so.0"]}, "linux_x86_64"),
        ("arm64-apple-darwin", {"macos": "11.0.0"}, "macosx_11_0_arm64"),
        ("x86_64-apple-darwin", {"macos": "13.3"}, "macosx_14_0_x86_64"),
        ("x86_64-w64-mingw32", {"libraries": ["KERNEL32.dll"]}, "win_amd64"),
    ],
)
def test_a_wheel_has_the_tag_of_its_platform(bundle, triple, needs, tag):
    edit_manifest(bundle, lambda m: (m["target"].update(triple=triple), m["needs"].update(needs)))
    package = answer("pack", bundle, "--format", "wheel", "--version", "v1.0-RC1")
    name, version, _, tags = parse_wheel_filename(Path(package["path"]).name)
    assert (name, str(version), list(map(str, tags))) == ("second", "1.0rc1", [f"py3-none-{tag}"])
    wheel = zipfile.Path(package["path"], "second-1.0rc1.dist-info/WHEEL").read_text()
    assert f"Tag: py3-none-{tag}\n" in wheel
    assert any("libopenblas" in note for note in package["notes"]) == tag.startswith("linux")


def test_other_files_give_another_version_so_that_pip_replaces_them(bundle):
    Path("labels.txt").write_text("cat")
    before = answer("pack", bundle, "--format", "wheel", "--add", "labels.txt")["version"]
    Path("labels.txt").write_text("dog")
    assert answer("pack", bundle, "--format", "wheel", "--add", "labels.txt")["version"] != before


@pytest.mark.parametrize("arguments", [["-o", "p.tgz"], ["--format", "wheel"]])
def test_the_bytes_depend_only_on_the_bundle_and_the_epoch(bundle, monkeypatch, arguments):
    undated = answer("pack", bundle, *arguments)
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1700000000")
    first = answer("pack", bundle, *arguments)
    assert first["sha256"] != undated["sha256"]
    if first["tag"]:
        times = {info.date_time for info in zipfile.ZipFile(first["path"]).infolist()}
        assert times == {(2023, 11, 14, 22, 13, 20)}
    else:
        with tarfile.open(first["path"]) as archive:
            assert {(m.mtime, m.uid, m.uname) for m in archive} == {(1700000000, 0, "")}
            bom = valid_bom(archive.extractfile("second-vendor/bom.cdx.json").read().decode())
        assert bom["metadata"]["timestamp"] == "2023-11-14T22:13:20Z"

    os.mkdir("elsewhere")
    moved = bundle.rename("elsewhere/b")
    for file in moved.iterdir():
        file.chmod(0o700)
        os.utime(file, (1, 1))
    settings = {"TZ": "Asia/Tokyo", "LC_ALL": "C", "PYTHONHASHSEED": "7"}
    again = cli("pack", "b", *arguments, "--json", cwd="elsewhere", env=settings)
    assert json.loads(again.stdout)["sha256"] == first["sha256"]


def flip(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "differs from its hash in the manifest": flip,
    "is missing": Path.unlink,
    "has 9 bytes": lambda path: os.truncate(path, 9),
}


@pytest.mark.parametrize(("problem", "damage"), DAMAGE.items())
def test_damage_fails_the_check_and_spares_the_earlier_package(bundle, tmp_path, problem, damage):
    package = Path(answer("pack", bundle)["path"])
    before = package.read_bytes()
    damage(bundle / "second.params")
    [fault] = answer("inspect", bundle, "--check", code=1)["check"]["faults"]
    assert fault["file"] == "second.params" and problem in fault["problem"]
    for kind in ("tar", "wheel"):
        code, _, message = command("pack", bundle, "--format", kind)
        assert code == 5 and "second.params" in message
    assert package.read_bytes() == before and set(tmp_path.iterdir()) == {bundle, package}


def test_the_sums_of_an_unpacked_tar_cover_its_manifest(bundle):
    run("tar", "xf", answer("pack", shipping.make_old(bundle))["path"])
    edit_manifest(Path("second-vendor"), lambda manifest: manifest["needs"].update(glibc="2.5"))
    code, _, message = command("inspect", "second-vendor", "--check")
    assert code == 1 and "manifest.json differs from its hash in SHA256SUMS" in message


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["--version", "latest"], "is no version"),
        (["--name", "../x"], "cannot name a package"),
        (["--format", "wheel", "--name", "json"], "another Python module"),
        (["--format", "wheel", "--name", "class"], "keyword"),
        (["--format", "wheel", "--name", "3d"], "begin with a letter"),
        (["--format", "wheel", "-o", "model.whl"], "pip goes by"),
        (["-o", "model.zip"], "neither a folder"),
        (["-o", "a bundle/second.h/p.tar"], "cannot write"),
        (["--add", "nothing.txt"], "cannot read"),
        (["--add", "."], "takes files"),
        (["--add", "a bundle/second.h"], "two files"),
    ],
)
def test_bad_options_are_explained(bundle, tmp_path, arguments, hint):
    code, _, message = command("pack", bundle, *arguments)
    assert code == 2 and hint in message
    assert list(tmp_path.iterdir()) == [bundle]


def test_a_static_library_makes_no_wheel_and_a_date_is_no_epoch(
    bundle, tmp_path_factory, monkeypatch
):
    static = shipping.project(tmp_path_factory) / "dist/static"
    code, _, message = command("pack", static, "--format", "wheel")
    assert code == 2 and "library: shared" in message
    assert answer("pack", static)["path"].endswith("second-static.tar")
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "2024-01-01")
    code, _, message = command("pack", static)
    assert code == 2 and "SOURCE_DATE_EPOCH" in message
