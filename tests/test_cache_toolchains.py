"""What a compiler, a linker and an SDK read is noted, and so is what the hub's branch points to."""

import subprocess
from dataclasses import replace

import pytest
from cached_project import write_tiny
from sdks import script
from support import require_program

from tvmpack.cache import hub
from tvmpack.cache.lookup import Lookup
from tvmpack.cache.record import Record
from tvmpack.cache.shared import Cache
from tvmpack.recipe import load_jobs
from tvmpack.toolchain.driver import Driver
from tvmpack.toolchain.linker import Linker

SOURCE = """#if __has_include("optional.h")
#endif
#include <board.h>
#define EMBED(file) __asm__(".data\\n.incbin \\"" file "\\"\\n.text")
EMBED("blob.bin");
int helper(void);
__attribute__((visibility("default"))) int f(void) { return helper() + FORCED; }
"""


class Project:
    """It compiles and links one file with the toolchain, as a build does its own."""

    def __init__(self, folder, toolchain):
        self.folder = write_tiny(folder, "{cpu: {target: llvm, toolchain: own}}")
        flags = f"cflags: [-isystem, '{folder}/current', -include, forced.h, '@more.txt'], "
        flags += "ldflags: [-Lfirst, -Llib, -lhelper]"
        self.settings = [f"toolchains.own={{{toolchain} {flags}}}"]
        for name in ("work", "first", "lib", "v1", "v2"):
            (folder / name).mkdir()
        for name in ("v1/board.h", "v2/board.h", "blob.bin"):
            (folder / name).write_text(f"/* {name} */\n")
        (folder / "current").symlink_to("v1")
        (folder / "forced.h").write_text("#define FORCED 1\n")
        (folder / "more.txt").write_text("-DMORE\n")
        (folder / "f.c").write_text(SOURCE)
        (folder / "helper.c").write_text("int helper(void) { return 1; }\n")
        commands = "gcc -fPIC -c helper.c && ar rcs lib/libreal.a helper.o"
        subprocess.run(commands, shell=True, cwd=folder, check=True)
        (folder / "lib/libhelper.a").write_text(f'INPUT("{folder}/lib/libreal.a")\n')

    def look(self):
        [job] = load_jobs(self.folder / "recipe.yaml", settings=self.settings)
        driver = Driver.for_job(job, self.folder / "work")
        return driver, Lookup(Cache(), job, driver)

    def build(self):
        driver, lookup = self.look()
        linker = Linker(driver)
        compiled = linker.compile(self.folder / "f.c", vendors_as="f")
        linker.link_shared([compiled], ["f"], driver.work / "f.so")
        assert not driver.reads.unrepeatable
        found = lookup.facts.found(driver.reads)
        self.record = Record(lookup.key.digest, lookup.facts.folder, False, found, ())
        assert not self.differences()

    def differences(self):
        lookup = self.look()[1]
        found = [what for what, _ in lookup.facts.differences(self.record)]
        return found + ["the key"] * (lookup.key.digest != self.record.key)

    def notices(self, name, text="\n"):
        path = self.folder / name
        old = path.read_bytes() if path.exists() else None
        path.write_bytes((old or b"") + text.encode())
        if old is None:
            path.chmod(0o755)
        found = self.differences()
        path.unlink() if old is None else path.write_bytes(old)
        return found


@pytest.mark.parametrize("compiler", ["gcc", "clang", None])
def test_files_that_flags_lead_to_are_inputs(tmp_path, compiler):
    project = Project(tmp_path, f"cc: {require_program(compiler)}," if compiler else "")
    if compiler is None:  # zig reads no linker scripts named .a
        (tmp_path / "lib/libhelper.a").unlink()
        (tmp_path / "lib/libreal.a").rename(tmp_path / "lib/libhelper.a")
    project.build()
    names = ["forced.h", "more.txt", "optional.h", "lib/libhelper.a", "first/libhelper.so"]
    for name in [*names, "blob.bin"] + ["lib/libreal.a"] * bool(compiler):
        assert project.notices(name) == [f"the file {name}"]
    assert project.notices("lib/libother.a") == []
    (tmp_path / "current").unlink()
    (tmp_path / "current").symlink_to("v2")
    assert project.differences() == ["the file current/board.h"]


def test_precompiled_headers_are_inputs(tmp_path):
    project = Project(tmp_path, f"cc: {require_program('gcc')},")
    project.build()
    assert "the file current/board.h.gch" in project.notices("current/board.h.gch")
    flags = ["-std=c11", "-O2", "-fwrapv", "-fPIC", "-fvisibility=hidden", "-DMORE"]
    subprocess.run(["gcc", *flags, "forced.h"], cwd=tmp_path, check=True)
    assert project.differences() == ["the file forced.h.gch"]
    (tmp_path / "forced.h").write_text("#error the precompiled one is used\n")
    project.build()
    assert project.notices("forced.h.gch") == ["the file forced.h.gch"]


def test_a_wrapper_stands_for_what_it_runs_and_reads(tmp_path, monkeypatch):
    project = Project(tmp_path, "cc: bin/cc,")
    script(tmp_path / "bin/cc", 'exec "$(dirname "$0")/inner" $WRAPPED_FLAGS "$@"')
    script(tmp_path / "bin/inner", 'exec gcc "$@"')
    monkeypatch.setenv("PATH", str(tmp_path / "first"), prepend=":")
    project.build()
    assert any(name.endswith("/cc1") for name in project.record.found["paths"])
    assert any(name.endswith("/crti.o") for name in project.record.found["paths"])
    for name in ("bin/cc", "bin/inner"):
        assert project.notices(name) == [f"the file {name}"]
    # Programs that would now be found first on PATH.
    assert project.notices("first/as") == ["the program as"]
    assert project.notices("first/ld") == ["the program ld"]
    monkeypatch.setenv("WRAPPED_FLAGS", "-O0")
    assert project.differences() == ["the variable WRAPPED_FLAGS"]


def test_what_an_sdk_script_sets_is_in_the_key(tmp_path, monkeypatch):
    project = Project(tmp_path, "env_script: setup-*,")
    (tmp_path / "setup-board").write_text("export CC=gcc\n. ./more.sh\n")
    (tmp_path / "more.sh").write_text('export CFLAGS="-DBOARD=$board"\n')
    project.build()
    assert project.notices("setup-board") == ["the file setup-board"]
    assert project.notices("more.sh", "export ANYTHING=1\n") == ["the file more.sh", "the key"]
    monkeypatch.setenv("board", "2")
    assert project.differences() == ["the key"]


@pytest.mark.parametrize(("epoch", "date"), [("", b"Jan  1 1970"), ("1700000000", b"Nov 14 2023")])
def test_a_vendors_date_is_source_date_epoch(tmp_path, monkeypatch, epoch, date):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", epoch)
    driver = Project(tmp_path, "cc: gcc,").look()[0]
    (tmp_path / "date.c").write_text("const char date[] = __DATE__;\n")
    assert date in Linker(driver).compile(tmp_path / "date.c", vendors_as="date").read_bytes()


def test_a_hub_branch_stands_for_its_commit(tmp_path, monkeypatch):
    from huggingface_hub import constants

    repository = tmp_path / "hub/models--acme--net"
    (repository / "refs").mkdir(parents=True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    setting = "functions.scale.model=hf://acme/net/onnx/scale.onnx"
    [job] = load_jobs(write_tiny(tmp_path) / "recipe.yaml", settings=[setting])
    keys = set()
    for commit in ("a" * 40, "b" * 40):
        write_tiny(repository / "snapshots" / commit / "onnx")
        (repository / "refs/main").write_text(commit)
        pinned = hub.pinned(job)
        assert pinned.entries[0].source == replace(job.entries[0].source, revision=commit)
        keys.add(Lookup(Cache(), pinned, Driver.for_job(job, tmp_path)).key.digest)
    assert len(keys) == 2
