"""The tune command, wherever it measures."""

import re
import shutil
import signal
import subprocess
import sys

import pytest
from cached_project import contents
from servers import dask_cluster
from shipping import answer, command
from support import assert_close, normal, require_program
from tuning_project import recorded, tuned, write_project

import tvmpack
from tvmpack import tuning_records
from tvmpack.tuning import session
from tvmpack.tuning.outcome import Outcome

FAULTS = {
    "lazy": "its answer is wrong",
    "crash": "it crashed with signal 6",
    "hang": "it hung",
    "unwritable": "it did not compile: no such schedule",
    "fatal": "it did not compile: TVM crashed while compiling kernels",
}


def test_it_resumes_survives_every_fault_and_finds_the_best(tmp_path):
    # The first round has four trials.
    folder = write_project(tmp_path, ["lazy", "crash", "middling", "hang", *FAULTS, "quick"])
    words = [sys.executable, "-m", "tvmpack", "tune", "recipe.yaml", "--threads", "1"]
    with subprocess.Popen(words, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        first = "".join(iter(lambda: _before(process, "round 2"), ""))
        process.send_signal(signal.SIGINT)
        assert "run it again" in process.stderr.read() and process.wait() == 130
    assert recorded(folder) == [["way=middling"]]

    outcome, second = tuned(folder, budget="10m")
    for way, reason in FAULTS.items():
        assert (first + second).count(f"rejected way={way} for product, since {reason}") == 1
    assert recorded(folder) == [["way=quick"]] and outcome["is_exhausted"]
    assert outcome["candidates"] == 1
    (entry,) = outcome["entries"]
    assert entry["inputs"]["a"] == [64, 72] and entry["tuned_ms"] < entry["untuned_ms"]


def _before(process, words):
    line = process.stderr.readline()
    return "" if words in line else line


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """A project, and what its pack printed in another folder with an empty environment."""
    folder, board = (
        write_project(tmp_path_factory.mktemp("packed")),
        tmp_path_factory.mktemp("board"),
    )
    outcome, _ = tuned(
        folder, "--pack", folder / "trials", "--dim", "rows=9", "--dim", "rows=80", budget="0.2s"
    )
    assert outcome["candidates"] == 2 and recorded(folder) == []
    shutil.move(folder / "trials", board)
    with (folder / "results.txt").open("wb") as file:
        subprocess.run(["./measure"], cwd=board / "trials", env={}, stdout=file, check=True)
    return folder


def test_a_packs_results_become_records_for_builds_and_exports(packed, tmp_path):
    folder = shutil.copytree(packed, tmp_path / "project")
    untuned = tvmpack.build(folder / "recipe.yaml", out=tmp_path / "untuned")["cpu"].manifest
    assert (untuned["tuning"]["tuned"], untuned["tuning"]["untuned"]) == (0, ["product_0"])
    arguments = "tune", folder / "recipe.yaml", "--results", folder / "results.txt"
    for unused in [], ["--dim", "rows=3", "--threads", "7"]:
        code, _, said = command(*arguments, *unused)
        assert code == 0 and recorded(folder) == [["way=quick"]]
        assert re.findall(r"warning: (\S+) has no effect with --results", said) == unused[::2]

    bundle = tvmpack.build(folder / "recipe.yaml")["cpu"]
    assert bundle.manifest["tuning"] == {
        **untuned["tuning"],
        "tuned": 1,
        "untuned": [],
        "warnings": [],
    }
    assert bundle.manifest["files"]["libplanted.so"] != untuned["files"]["libplanted.so"]
    a, b = normal(5, 72), normal(72, 24)
    assert_close(tvmpack.load(bundle)["product"](a, b), a @ b)
    tvmpack.build(folder / "recipe.yaml", out=tmp_path / "again", cache=False)
    assert contents(tmp_path / "again") == contents(folder / "dist")

    good = (folder / "planted.tuning").read_text()
    bad = good.replace("way=quick", "way=lazy") + good.replace("x86_64/", "arm/") + "v1 x\nv9 x\n"
    (folder / "planted.tuning").write_text(bad)
    messages = command("build", folder / "recipe.yaml")[2]
    for words in ("way=lazy for the kernel", "another target (arm/", "damaged", "version 9"):
        assert words in messages
    assert (
        tvmpack.load(bundle.path).bundle.manifest["files"]["libplanted.so"]
        == untuned["files"]["libplanted.so"]
    )

    trees = []
    for name, text in (("good", good), ("bad", bad)):
        (folder / "planted.tuning").write_text(text)
        assert command("export", folder / "recipe.yaml", "--out", tmp_path / name)[0] == 0
        trees.append([path.read_text() for path in sorted((tmp_path / name).rglob("*.c"))])
    assert trees[0] != trees[1]


def test_results_that_are_cut_short_count_and_damaged_ones_do_not(packed, tmp_path):
    folder, text = (
        shutil.copytree(packed, tmp_path / "project"),
        (packed / "results.txt").read_text(),
    )
    arguments = "tune", folder / "recipe.yaml", "--results", folder / "results.txt", "--json"
    for changed, words in [
        (text.replace("results 1", "results 2"), "version 2"),
        (text[:100] + text[102:], "damaged on line 1"),
        (text + text, "is damaged"),
        ("hello\n", "holds no results"),
    ]:
        (folder / "results.txt").write_text(changed)
        code, _, message = command(*arguments)
        assert code == 2 and words in message and recorded(folder) == []
    # The best candidate is the last, and has been timed, but not checked at the last size.
    (folder / "results.txt").write_text(text[: text.index("checked 2 2")])
    assert "ends early" in command(*arguments)[2] and recorded(folder) == [["way=middling"]]


@pytest.mark.parametrize("end", ["\r", "\r\r\n", "\n\n"])
def test_results_as_a_consoles_log_has_them(packed, tmp_path, end):
    folder = shutil.copytree(packed, tmp_path / "project")
    text = f"$ ./measure\n{(packed / 'results.txt').read_text()}$ exit\n"
    (folder / "log").write_bytes(text.replace("\n", end).encode())
    code, _, messages = command("tune", folder / "recipe.yaml", "--results", folder / "log")
    assert (code, recorded(folder)) == (0, [["way=quick"]]) and "ends early" not in messages


def test_it_measures_through_a_boards_runner(tmp_path):
    folder = write_project(tmp_path, ["crash", "lazy", "quick"], "llvm -mtriple=aarch64-linux-gnu")
    code, _, message = command("tune", folder / "recipe.yaml")
    assert code == 2 and "cannot be timed here" in message
    outcome, messages = tuned(
        folder, "--runner", require_program("qemu-aarch64"), "--dim", "rows=4"
    )
    assert recorded(folder) == [["way=quick"]] and outcome["machine"] == "aarch64/generic"
    assert outcome["emulated"] and "under qemu-aarch64" in messages
    assert [rejection["settings"]["way"] for rejection in outcome["rejected"]] == ["crash", "lazy"]


def test_it_measures_on_a_worker_which_then_builds_from_the_records(tmp_path, run_cache):
    folder = write_project(tmp_path / "project")
    with dask_cluster(tmp_path, [{}]) as (address, _):
        (tmp_path / "worker0/zig").symlink_to(run_cache.with_name("zig"))
        tuned(folder, "--cluster", address)
        assert recorded(folder) == [["way=quick"]]
        assert len(list((tmp_path / "worker0").glob("*/blobs/*"))) >= 4
        result = answer("build", folder / "recipe.yaml", "--cluster", address, "--explain")
    built = result["targets"]["cpu"]
    assert built["explanation"]["result"].startswith("built on") and built["tuning"]["tuned"] == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--budget", "soon"], "no such time"),
        (["--budget", "0s"], "no such time"),
        (["--pack", "p", "--runner", "ssh"], "cannot go with"),
        (["--pack", "."], "is no pack"),
        (["--entry", "produce"], 'Did you mean "product"'),
        (["--set", "tuning=null"], "tuning: planted.tuning"),
        (["--results", "missing.txt"], "cannot read"),
        (["--set", "tuning=kernels.py"], "is no file of tuning records"),
    ],
)
def test_bad_usage_is_refused_before_any_work(tmp_path, monkeypatch, options, words):
    monkeypatch.chdir(write_project(tmp_path))
    code, _, message = command("tune", "recipe.yaml", *options)
    assert code == 2 and words in message and not (tmp_path / "planted.tuning").exists()


def test_pruning_spares_what_any_target_uses(tmp_path, monkeypatch):
    def tune(job, *_):
        return Outcome("cpu", used=frozenset([job.target_name[0] * 16]))

    monkeypatch.setattr(session, "tune", tune)
    path = write_project(tmp_path) / "planted.tuning"
    keys = [("cpu", "b" * 16), ("cpu", "c" * 16), ("gpu", "d" * 16), ("cpu", "d" * 16)]
    path.write_text("".join(f"v1 {machine} kernel {key} 1 1.00\n" for machine, key in keys))
    answer("tune", tmp_path / "recipe.yaml", "--prune", "--set", "targets.board.target=llvm")
    assert list(tuning_records.read(path).by_key) == keys[:3]
