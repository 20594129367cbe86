"""The tool in a pipeline: full disks, closed streams, and folders that vanish beneath it."""

import errno
import json
import os
import shlex
import subprocess
import sys

import pytest
from shipping import command
from support import model, write_recipe

from tvmpack.compiler import serve

NEGATE = model("g (float[4] x) => (float[4] y) { y = Neg(x) }")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("surroundings")
    write_recipe(folder, {"f": NEGATE})
    assert shell(folder, "tvmpack build recipe.yaml").returncode == 0
    return folder


def shell(folder, line):
    script = f'tvmpack() {{ {shlex.quote(sys.executable)} -m tvmpack "$@"; }}; {line}'
    environment = {**os.environ, "PYTHONUNBUFFERED": ""}
    return subprocess.run(
        ["sh", "-c", script], cwd=folder, env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("tvmpack build recipe.yaml >/dev/full", "No space left"),
        ("tvmpack list recipe.yaml --json >/dev/full", "No space left"),
        (f"tvmpack inspect {'n' * 300}", "File name too long"),
        ('mkdir a; cd a; rmdir ../a; tvmpack list "$OLDPWD/recipe.yaml"', "folder was deleted"),
    ],
    ids=["build", "json", "long", "deleted"],
)
def test_what_the_system_refuses_is_no_bug(project, line, cause):
    result = shell(project, line)
    assert result.returncode == 2 and cause in result.stderr
    assert not any(word in result.stderr for word in ("bug", "Traceback", "Exception"))


def test_nor_is_it_in_the_compilers_process():
    codes = [serve._explained(OSError(n, "no"), "").exit_code for n in (errno.ENOSPC, errno.EBADF)]
    assert codes == [2, 70]


def test_closed_streams(project):
    assert shell(project, "tvmpack list recipe.yaml >&-").returncode == 0
    result = shell(project, "tvmpack build recipe.yaml --json 2>&- <&-")
    assert result.returncode == 0 and "native" in json.loads(result.stdout)["targets"]


def test_a_build_from_inside_its_bundle(project, monkeypatch):
    monkeypatch.chdir(project / "dist/native")
    code, _, messages = command("build", "../../recipe.yaml", "--set", "files.header=features.h")
    assert code == 0 and os.path.exists("features.h")
    assert "would hide the C library's <features.h>" in messages


def test_a_link_to_itself(project):
    (project / "loop").symlink_to("loop")
    assert command("build", project / "recipe.yaml", "--out", project / "loop")[0] == 2
