"""A stale hit is silently wrong, so each kind of input is changed here, and must be noticed."""

import json
import os
import py_compile
import shutil
import signal
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from cached_project import (
    SCALE,
    SHIFT,
    answers,
    contents,
    explained,
    pretend_another_release,
    write_model,
    write_project,
    write_tiny,
)
from support import ROOT, cli

import tvmpack
from tvmpack import bundle, machine
from tvmpack.cache import packages
from tvmpack.cache.lookup import Lookup
from tvmpack.cache.record import Record
from tvmpack.cache.shared import Cache
from tvmpack.pack.contents import BOM
from tvmpack.recipe import load_jobs
from tvmpack.runners.program import write_program
from tvmpack.toolchain.driver import Driver


@pytest.fixture(scope="module")
def first(tmp_path_factory, run_cache):
    """The project after its first build, and a copy of the cache as that left it."""
    folder = write_project(tmp_path_factory.mktemp("first"))
    shutil.rmtree(run_cache, ignore_errors=True)
    assert explained(folder)["result"] == "built"
    assert answers(folder) == (SCALE, SHIFT)
    return folder, shutil.copytree(run_cache, tmp_path_factory.mktemp("saved") / "cache")


@pytest.fixture
def built(first, run_cache, no_cached_bundles):
    """Tests must leave its files as they are."""
    shutil.copytree(first[1], run_cache, dirs_exist_ok=True)
    return first[0]


@pytest.fixture
def checkout(built, tmp_path):
    """The same project elsewhere, without its bundle."""
    return write_project(tmp_path)


def look_up(folder, out, *settings):
    """Where the bundle came from, or else why it would be built. It compiles nothing."""
    cache = Cache()
    [job] = load_jobs(folder / "recipe.yaml", out=out, settings=settings)
    lookup = Lookup(cache, job, Driver.for_job(job, out))
    return lookup.restore() or lookup.reasons


@contextmanager
def edited(path, change):
    """The file keeps its time, as it does when a tool such as rsync or tar replaces it."""
    old, status = (path.read_bytes(), path.stat()) if path.exists() else (None, None)
    path.unlink() if change is None else path.write_bytes(change(old))
    if status and change:
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    try:
        yield
    finally:
        path.unlink() if old is None else path.write_bytes(old)


def flipped(content):
    return content[:-1] + bytes([content[-1] ^ 1])


def made(_):
    return b"\n"


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("scale.onnx", flipped, "the file scale.onnx changed"),
        ("scale.data", flipped, "the file scale.data changed"),
        ("code/kernels.py", flipped, "the file code/kernels.py changed"),
        ("code/helpers/amounts.py", flipped, "the file code/helpers/amounts.py changed"),
        ("code/helpers/amounts.py", None, "the file code/helpers/amounts.py is gone"),
        ("code/helpers/__init__.py", made, "the file code/helpers/__init__.py changed"),
        ("../data/table.npy", flipped, "data/table.npy changed"),
        ("code/local.txt", made, "the file code/local.txt is new"),
        ("code/marks/two", made, "the list of files in code/marks changed"),
        ("vendor/acme.c", flipped, "the file vendor/acme.c changed"),
        ("vendor/include/acme.h", flipped, "the file vendor/include/acme.h changed"),
        ("vendor/include/odd #1 $name.h", flipped, "odd #1 $name.h changed"),
        ("vendor/first/odd #1 $name.h", made, "vendor/first/odd #1 $name.h is new"),
        ("acme.h", made, "the file acme.h is new"),
    ],
)
def test_a_changed_file_is_a_miss(built, tmp_path, name, change, reason):
    with edited(built / name, change):
        [found] = look_up(built, tmp_path)
        assert found.endswith(reason)
    assert look_up(built, tmp_path) == "from the cache"


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("functions.shift.args.by=1.0", "entries[shift].source.args changed"),
        ("functions.scale.precision=tf32", "entries[scale].precision changed"),
        ("functions.more.model=scale.onnx", "entries[more] is new"),
        ("targets.cpu.opt_level=0", "opt_level changed"),
        ("targets.cpu.target=llvm -mcpu=haswell", "target.cpus changed"),
        ("targets.cpu.glibc='2.28'", "target.glibc changed"),
        ("offloads.acme.cflags=[-DX]", "offloads[acme].cflags changed"),
        ("offloads.acme.rules.0.call=other()", "offloads[acme].rules[0].call.text changed"),
        ("files.params=other.bin", "files.params changed"),
        ("library=static", "static changed"),
    ],
)
def test_a_changed_setting_is_a_miss(built, tmp_path, setting, reason):
    assert f"the setting {reason}" in look_up(built, tmp_path, setting)


@pytest.mark.parametrize("name", ["EXTRA", "CPATH", "SOURCE_DATE_EPOCH", "TVM_LOG_DEBUG"])
def test_a_variable_that_something_reads_is_a_miss(built, tmp_path, monkeypatch, name):
    monkeypatch.setenv(name, "1")
    [reason] = look_up(built, tmp_path)
    assert reason.startswith(f"the variable {name} ")


def test_what_nothing_reads_is_no_miss(built, tmp_path, monkeypatch):
    monkeypatch.setenv("UNRELATED", "1")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with (
        edited(built / "recipe.yaml", lambda text: b"# A comment moves every line.\n" + text),
        edited(built / "code/unused.py", made),
        edited(built / "vendor/first/unused.h", made),
    ):
        assert look_up(built, tmp_path / "out") == "from the cache"


@pytest.mark.parametrize("package", ["tvm", "numpy", "ziglang", "onnx"])
def test_another_release_of_a_package_is_a_miss(built, tmp_path, monkeypatch, package):
    pretend_another_release(package, monkeypatch)
    assert any(f" {package} changed" in reason for reason in look_up(built, tmp_path))


def test_an_editable_install_of_another_checkout_is_a_miss(built, tmp_path, monkeypatch):
    (tmp_path / "helpers").mkdir()
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    assert look_up(built, tmp_path / "out") == ["the package helpers is new"]


def test_an_edit_of_tvmpack_itself_is_a_miss_but_a_move_is_not(built, tmp_path, monkeypatch):
    copy = shutil.copytree(ROOT / "tvmpack", tmp_path / "tvmpack")
    monkeypatch.setattr(packages, "PACKAGE", str(copy))
    assert look_up(built, tmp_path / "out") == "from the cache"
    with edited(copy / "runtime/pool.c", flipped):
        assert look_up(built, tmp_path / "out") == ["the version of tvmpack changed"]


def test_native_depends_on_the_cpu_and_nothing_else_does(built, tmp_path, monkeypatch):
    def keys():
        settings = [[], ["targets.cpu.cpus=[native]"], ["offloads.acme.cflags=[-march=native]"]]
        jobs = [load_jobs(built / "recipe.yaml", settings=own)[0] for own in settings]
        return [Lookup(Cache(), job, Driver.for_job(job, tmp_path)).key.digest for job in jobs]

    here = keys()
    monkeypatch.setattr(machine, "cpu", lambda: "another")
    assert [a == b for a, b in zip(here, keys(), strict=True)] == [True, False, False]


def test_changes_reach_the_answers_and_only_their_kernels_are_compiled(checkout):
    write_model(checkout, 10)
    (checkout / "vendor/first/odd #1 $name.h").write_text("#define BIAS 20\n")
    # Python's own cache takes this edit for none, since the size and the time stay.
    amounts = checkout / "code/helpers/amounts.py"
    amounts.write_text("AMOUNT = 99\n")
    py_compile.compile(amounts, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    before = amounts.stat()
    amounts.write_text("AMOUNT = 30\n")
    os.utime(amounts, ns=(before.st_atime_ns, before.st_mtime_ns))
    np.save(checkout / "../data/table.npy", 400)
    # The new function comes first, and so gives every other kernel another name.
    recipe = checkout / "recipe.yaml"
    more = 'functions:\n  more: {python: "code/kernels.py:shift", args: {by: -5428}}\n'
    recipe.write_text(recipe.read_text().replace("functions:\n", more))
    explanation = explained(checkout, env={"EXTRA": "5000"})
    assert explanation["kernels"] == {"cached": 1, "compiled": 2}
    assert answers(checkout) == (10 - 1 + 20, 1 + 1 + 30 + 400 + 5000 + 1)


def test_new_weights_need_neither_a_compiled_kernel_nor_tvm(tmp_path, run_cache):
    assert explained(write_tiny(tmp_path))["result"] == "built"
    kept = len(list(run_cache.glob("kernels/*")))
    write_model(tmp_path, 8)
    explanation = explained(tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert explanation["reasons"] == ["the file scale.data changed"]
    assert explanation["kernels"] == {"cached": 1, "compiled": 0}
    assert len(list(run_cache.glob("kernels/*"))) == kept  # the generated C was not compiled either
    assert " onnx\n" in explanation["stderr"] and " tvm\n" not in explanation["stderr"]
    assert tvmpack.load(tmp_path / "dist/cpu")["scale"](np.ones(4, "float32"))[0] == 7


def test_cuda_units_are_cached_for_one_compiler(tmp_path, no_cached_kernels):
    def kernels(weight, **variables):
        write_tiny(tmp_path, "{gpu: {target: cuda -arch=sm_80}}", weight)
        env = {"TVMPACK_CUDA_COMPILER": "nvrtc", **variables}
        return tuple(explained(tmp_path, env=env, target="gpu")["kernels"].values())

    assert kernels(1) == (0, 1)
    first = contents(tmp_path / "dist")
    assert kernels(1, SOURCE_DATE_EPOCH="1") == (1, 0)
    assert contents(tmp_path / "dist") == first
    assert kernels(1, NVCC_APPEND_FLAGS="-O1") == (0, 1)


def test_another_checkout_hits_without_importing_tvm(built, checkout):
    explanation = explained(checkout, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert explanation["result"] == "from the cache"
    imported = {line.split("|")[-1].strip() for line in explanation["stderr"].splitlines()}
    assert "tvmpack.builder" in imported
    assert not imported & {"tvm", "tvm_ffi", "onnx", "numpy", "tvmpack.compiler.serve"}
    assert contents(checkout / "dist") == contents(built / "dist")


def test_another_checkout_with_other_data_beside_it_misses(checkout):
    """The first one's data is unchanged, at the path that its build read."""
    np.save(checkout / "../data/table.npy", 5)
    assert look_up(checkout, checkout / "dist") != "from the cache"


def test_the_bytes_depend_on_neither_place_time_locale_nor_cores(built, tmp_path, run_cache):
    folder = write_project(tmp_path / "a longer, naïve name")
    shutil.rmtree(run_cache)
    other = {"TZ": "Asia/Tokyo", "LC_ALL": "POSIX", "PYTHONHASHSEED": "7", "TMPDIR": str(tmp_path)}
    assert explained(folder, "-j", 1, env=other)["kernels"]["cached"] == 0
    assert contents(folder / "dist") == contents(built / "dist")


def test_a_repeated_command_takes_the_shortcut_until_anything_changes(checkout):
    def build(**variables):
        env = {"PYTHONPROFILEIMPORTTIME": "1", **variables}
        result = cli("build", "recipe.yaml", "--depfile", "d", cwd=checkout, env=env)
        return " typer" not in result.stderr, result

    library = checkout / "dist/cpu/libdemo.so"
    first = build()[1]
    before, listed = library.stat().st_mtime_ns, (checkout / "d").read_text()
    (checkout / "d").unlink()
    is_short, again = build()
    assert is_short and again.stdout == first.stdout and "cpu: up to date" in again.stderr
    assert library.stat().st_mtime_ns > before and (checkout / "d").read_text() == listed
    # Each of these would fail a build, which the shortcut must not hide.
    with edited(checkout / "recipe.yaml", lambda text: text.replace(b"llvm", b"lvvm")):
        assert build()[1].returncode == 2
    assert not build()[0]
    with edited(checkout / "scale.data", None):
        assert build()[1].returncode == 2
    assert not build()[0]
    assert build(TVMPACK_CACHE_SIZE="much")[1].returncode == 2
    with library.open("r+b") as file:
        file.write(b"not")
    assert "cpu: from the cache" in build()[1].stderr
    assert answers(checkout) == (SCALE, SHIFT)


def test_the_bill_of_materials_has_the_offloads_sources(built, tmp_path):
    assert cli("pack", built / "dist/cpu", "-o", tmp_path / "p.tar").returncode == 0
    with tarfile.open(tmp_path / "p.tar") as tar:
        [name] = [name for name in tar.getnames() if name.endswith(BOM)]
        components = {c["name"]: c for c in json.load(tar.extractfile(name))["components"]}
    digest = machine.digest_of((built / "vendor/acme.c").read_bytes())
    assert components["acme.c"]["hashes"] == [{"alg": "SHA-256", "content": digest}]


def test_writing_to_a_bundle_leaves_the_cache_whole(built, tmp_path):
    assert look_up(built, tmp_path) == "from the cache"
    for path in (tmp_path / "cpu").iterdir():
        if path.name != "manifest.json":
            with path.open("r+b") as file:
                file.write(b"scribble")
    assert look_up(built, tmp_path) == "from the cache"
    assert contents(tmp_path / "cpu") == contents(built / "dist/cpu")
    assert look_up(built, tmp_path) == "up to date"


def test_the_users_files_in_a_bundle_outlive_it(built, tmp_path):
    assert look_up(built, tmp_path) == "from the cache"
    out = tmp_path / "cpu"
    with (out / "log").open("w") as log:
        # As a build leaves it that is killed between two renames.
        (tmp_path / ".cpu.tvmpack-killed").mkdir()
        out.rename(tmp_path / ".cpu.tvmpack-killed/previous")
        assert look_up(built, tmp_path) == "from the cache"
        log.write("still open")
    assert (out / "log").read_text() == "still open" and os.listdir(tmp_path) == ["cpu"]
    with pytest.raises(tvmpack.InputError, match="log is not from"), bundle.replacing(out) as new:
        (new / "log").write_text("ours")
    assert (out / "log").read_text() == "still open"


def test_a_program_with_the_old_library_linked_in_does_not_outlive_it(tmp_path):
    def rebuild(weight):
        write_tiny(tmp_path, weight=weight)
        return tvmpack.build(tmp_path / "recipe.yaml", settings="library=static")["cpu"]

    program, mine = (write_program(rebuild(1), None, tmp_path / "dist/cpu" / n) for n in "ab")
    mine.write_text("the user's now")
    (tmp_path / "dist/cpu/demo.h").unlink()
    assert rebuild(1) and program.exists()
    assert rebuild(2) and not program.exists() and mine.exists()
    assert not list(tmp_path.glob("dist/cpu/.*"))


def test_a_full_disk_or_a_kill_leaves_the_old_bundle_and_then_no_litter(built, tmp_path):
    assert look_up(built, tmp_path) == "from the cache"
    (tmp_path / "cpu/demo.h").write_text("so that it is no longer up to date")
    before = contents(tmp_path)
    # Python ignores the signal for a file that is too large, and so gets an error instead.
    start = (
        "import resource as r, signal as s, tvmpack.cli; r.setrlimit(r.RLIMIT_FSIZE, (9999,) * 2)"
    )
    for action, status in (("SIG_IGN", 2), ("SIG_DFL", -signal.SIGXFSZ)):
        code = f"{start}; s.signal(s.SIGXFSZ, s.{action}); tvmpack.cli.main()"
        command = [sys.executable, "-Bc", code, "build", built / "recipe.yaml", "--out", tmp_path]
        result = subprocess.run(command, cwd=tmp_path.parent, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        assert contents(tmp_path).items() >= before.items()
        assert (contents(tmp_path) == before) == (status == 2)
    assert look_up(built, tmp_path) == "from the cache"
    assert contents(tmp_path) == contents(built / "dist")


@pytest.mark.parametrize("kind", ["blobs", "jobs"])
@pytest.mark.parametrize("damage", [flipped, lambda content: content[:10], None])
def test_a_damaged_item_is_a_miss(built, tmp_path, run_cache, kind, damage):
    path = max(filter(Path.is_file, (run_cache / kind).rglob("*")), key=os.path.getsize)
    with edited(path, damage):
        [reason] = look_up(built, tmp_path)
    assert "damaged" in reason or "no longer" in reason
    assert not (tmp_path / "cpu").exists()


def test_builds_at_once_repair_a_cache_that_is_all_damaged(built, checkout, run_cache):
    for path in [*(run_cache / "blobs").iterdir(), *(run_cache / "kernels").iterdir()]:
        path.write_bytes(flipped(path.read_bytes()))
    command = [sys.executable, "-m", "tvmpack", "build", "recipe.yaml"]
    builds = [subprocess.Popen(command, cwd=checkout) for _ in range(2)]
    assert [process.wait(600) for process in builds] == [0, 0]
    assert contents(checkout / "dist") == contents(built / "dist")
    assert look_up(checkout, checkout / "other") == "from the cache"


@pytest.mark.parametrize(
    "change",
    [
        {"made": [["../manifest.json", "0" * 64, False], ["manifest.json", "0" * 64, False]]},
        {"made": [["manifest.json", "../../other", False]]},
        {"made": []},
        {"found": {"paths": []}},
        {"folder": 1},
        {"more": 1},
    ],
)
def test_a_record_of_another_form_is_ignored(built, run_cache, change):
    content = next(filter(Path.is_file, (run_cache / "jobs").rglob("*"))).read_bytes()[32:]
    assert Record.parse(content)
    assert Record.parse(json.dumps({**json.loads(content), **change}).encode()) is None


def test_a_build_that_need_not_repeat_itself_is_not_kept(tmp_path):
    folder = write_tiny(tmp_path)
    (folder / "count").write_text("1")
    (folder / "kernels.py").write_text(
        "import pathlib, subprocess\nfrom tvm import te\n"
        "def f():\n"
        "    count = pathlib.Path('count')\n"
        "    count.write_text(count.read_text() + subprocess.getoutput('echo 1'))\n"
        "    x = te.placeholder((4,), 'float32')\n"
        "    return [x, te.compute((4,), lambda i: x[i] + 1)]\n"
    )
    setting = "functions.f.python=kernels.py:f"
    reasons = ["the recipe's Python ran a program", "count changed meanwhile"]
    assert explained(folder, "--set", setting)["not_cached"] == reasons
    assert look_up(folder, tmp_path, setting) == [
        f"its last build was not kept: {reason}" for reason in reasons
    ]


@pytest.mark.parametrize(
    ("code", "found"),
    [
        ("open('data' + '.txt')", "."),
        ("Path('data' + '.txt').resolve()", "."),
        ("os.environ.copy()", ""),
        ("typer.testing.CliRunner().invoke(app)", "THROUGH_A_LIBRARY"),
        ("print('native' + ' code opens', 'data.txt')", "/data.txt"),
        ("sqlite3.connect(__file__[:-7] + 'data' + '.txt')", "/data.txt"),
        ("importlib.util.find_spec('not_installed_yet')", "not_installed_yet"),
        ("glob.glob('*/la' + 'ter.txt')", "/v1/later.txt"),
        ("os.access('la' + 'ter.txt', os.R_OK)", "/later.txt"),
        ("open(Path('lat' + 'est').resolve() / ('w' + '.bin'))", "/latest/w.bin"),
        ("name = 'data' + '.txt'; open(name, 'a'); open(name)", "/data.txt"),
        ("here = Path(__file__).parent; here / 'v1' / 'w.bin'", "/v1/w.bin"),
        ("f'{Path(__file__).parent}/data.txt'", "/data.txt"),
        ("watch.give([{'weights': 'data' + '.txt'}])", "/data.txt"),
        ("os.environ['WEIGHTS']", "/v1/w.bin"),
        ("import multiprocessing.popen_spawn_posix", "the recipe's Python ran a program"),
        ("open('/dev/stdin')", "it read the stream /dev/stdin"),
    ],
)
def test_roundabout_reads_are_noted(tmp_path, monkeypatch, code, found):
    (tmp_path / "data.txt").touch()
    (tmp_path / "v1").mkdir()
    (tmp_path / "v1/w.bin").touch()
    (tmp_path / "latest").symlink_to("v1")
    monkeypatch.setenv("WEIGHTS", "v1/w.bin")
    (tmp_path / "user.py").write_text(
        "import glob, importlib.util, os, sqlite3\nfrom pathlib import Path\n"
        + "from tvmpack.reads import watch\n"
        + "import typer, typer.testing\napp = typer.Typer()\n"
        "app.command()(lambda x=typer.Option('', envvar='THROUGH_A_LIBRARY'): 0)\n"
        * ("typer" in code)
        + code
    )
    script = (
        "import runpy\nfrom tvmpack.reads.watch import watching\n"
        f"with watching() as reads: runpy.run_path({str(tmp_path / 'user.py')!r})\n"
        "print(*reads.paths, *reads.variables, *reads.packages, *reads.unrepeatable, sep='\\n')"
    )
    command = [sys.executable, "-c", script]
    printed = subprocess.check_output(command, cwd=tmp_path, stdin=subprocess.DEVNULL, text=True)
    assert found in printed.replace(str(tmp_path), "").splitlines()


def test_a_cache_that_cannot_be_written_costs_only_a_warning(tmp_path, run_cache, capfd):
    run_cache.mkdir(exist_ok=True)
    with edited(run_cache / "blobs", made):
        made_here = tvmpack.build(write_tiny(tmp_path) / "recipe.yaml")["cpu"]
    assert "warning: cannot write the cache" in capfd.readouterr().err
    assert tvmpack.load(made_here)["scale"](np.ones(4, "float32"))[0] == SCALE


def test_the_cache_command_prunes_the_oldest_and_only_its_own(first, run_cache, tmp_path):
    def shown(*options):
        result = cli("cache", "--json", *options, env={"TVMPACK_CACHE": str(tmp_path)})
        return json.loads(result.stdout)

    own = shutil.copytree(first[1], tmp_path / run_cache.name)
    (own / "blobs/notes.txt").write_text("the user's")
    old, older = sorted((own / "kernels").iterdir())[:2]
    os.utime(old, (2, 2))
    os.utime(older, (1, 1))
    whole = shown()
    assert (whole["builds"]["count"], whole["kernels"]["count"]) == (1, 4)
    assert shown("--max-size", whole["bytes"] - 1)["removed"]["count"] == 1
    assert old.exists() and not older.exists()
    assert shown("--max-age", 30)["removed"]["count"] == 1 and not old.exists()
    assert shown("--max-size", "a lot")["error"]["exit_code"] == 2
    assert shown("--clear")["bytes"] == 0
    assert (own / "blobs/notes.txt").exists()
