"""A package has the notices of all that is linked into it."""

import re
import tarfile
import zipfile

import pytest
import shipping
from shipping import answer, edit_manifest
from support import ROOT

NAME = "TVMPACK-NOTICES.txt"
LICENCE = (ROOT / "LICENSE").read_text().strip()


def notices_of_tar(bundle, folder, *options):
    with tarfile.open(answer("pack", bundle, "-o", folder, *options)["path"]) as archive:
        [member] = [member for member in archive if member.name.endswith(NAME)]
        return archive.extractfile(member).read().decode()


def titles(text):
    return re.findall(r"^(.+)\n=+$", text, re.MULTILINE)


def test_a_tar_and_a_wheel_have_the_same_notices(tmp_path_factory, tmp_path):
    bundle = shipping.project(tmp_path_factory) / "dist/plain"
    text = notices_of_tar(bundle, tmp_path)
    assert titles(text) == ["tvmpack", "Zig", "musl", "glibc"]
    assert LICENCE in text and "Zig contributors" in text and "Rich Felker" in text
    wheel = answer("pack", bundle, "--format", "wheel", "--version", "1", "-o", tmp_path)["path"]
    with zipfile.ZipFile(wheel) as archive:
        assert archive.read(f"second-1.dist-info/licenses/{NAME}").decode() == text


@pytest.mark.parametrize(
    ("part", "values", "expected", "words"),
    [
        ("target", {"triple": "aarch64-linux-musl"}, ["Zig", "musl"], "Rich Felker"),
        ("target", {"triple": "x86_64-w64-mingw32"}, ["Zig", "musl", "MinGW-w64", "gdtoa"], "Zope"),
        ("tools", {"compiler": "gcc 12"}, ["gcc 12"], "this compiler"),
    ],
)
def test_notices_follow_the_toolchain(tmp_path_factory, tmp_path, part, values, expected, words):
    bundle = shipping.copy(tmp_path_factory, "plain", tmp_path / "bundle")
    edit_manifest(bundle, lambda manifest: manifest[part].update(values))
    text = notices_of_tar(bundle, tmp_path)
    assert titles(text) == ["tvmpack", *expected] and words in text
    assert ("Lucent Technologies" in text) == ("gdtoa" in expected)


def test_a_static_library_has_the_compilers_code_only_in_a_program(tmp_path_factory, tmp_path):
    bundle = shipping.project(tmp_path_factory) / "dist/static"
    assert titles(notices_of_tar(bundle, tmp_path)) == ["tvmpack"]
    (tmp_path / "program").touch(0o755)
    assert "Zig" in titles(notices_of_tar(bundle, tmp_path, "--add", tmp_path / "program"))
