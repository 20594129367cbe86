"""Finding, probing and auditing toolchains, with real compilers but no kernels."""

import json

import pytest
import sdks
from support import cli, require_program, write_recipe

from tvmpack import ToolchainError
from tvmpack.compiler.levels import cpu_levels
from tvmpack.recipe import load_jobs
from tvmpack.recipe.toolchains import Definition, presets
from tvmpack.toolchain import audit
from tvmpack.toolchain.driver import Driver
from tvmpack.toolchain.linker import Linker
from tvmpack.toolchain.probe import probe

X86, ARM64 = "x86_64-linux-gnu", "aarch64-linux-gnu"
ARM, RISCV = "arm-linux-gnueabihf", "riscv64-linux-gnu"
MAC, WINDOWS = "arm64-apple-darwin", "x86_64-w64-mingw32"
API = "int api(int x) { return x + 1; }\n"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a b, c/work").mkdir(parents=True)
    return tmp_path / "a b, c"


@pytest.fixture
def driver(folder):
    for triple in (X86, ARM64, ARM, RISCV):
        require_program(f"{triple}-gcc")

    def make(triple, glibc=None, **settings):
        targets = {"t": {"target": f"llvm -mtriple={triple}", "toolchain": "own", "glibc": glibc}}
        recipe = write_recipe(
            folder, {"f": "m.onnx"}, targets=targets, toolchains={"own": settings}
        )
        [job] = load_jobs(recipe, need_sources=False)
        return Driver.for_job(job, folder / "work")

    return make


def made_by(driver, text, name, *flags):
    source, result = driver.work / "by_hand.c", driver.work / name
    source.write_text(text)
    driver.link(
        "the test's own file did not link", ["-O2", "-s", "-fPIC", source, *flags, "-o", result]
    )
    return result


@pytest.mark.parametrize(
    ("triple", "settings", "hints"),
    [
        (ARM64, {"cc": f"{X86}-gcc"}, ["for aarch64, but", "builds for x86_64", f"to {ARM64}-gcc"]),
        (ARM, {"cc": f"{ARM64}-gcc"}, ["for arm, but", "builds for aarch64"]),
        (ARM64, {"cc": f"{ARM64}-gcc -mbig-endian"}, ["builds for big-endian aarch64"]),
        (X86, {"cc": f"{X86}-gcc", "cflags": "-mx32"}, ["with 32-bit pointers"]),
        (WINDOWS, {"cc": f"{X86}-gcc"}, ["for windows, but", "builds for linux"]),
        (
            ARM,
            {"cc": f"{ARM}-gcc -mfloat-abi=softfp"},
            ["the soft-float ABI", "-mfloat-abi=softfp"],
        ),
        (
            RISCV,
            {"cc": f"{RISCV}-gcc -mabi=lp64"},
            ["for the hard-float ABI", "the soft-float ABI"],
        ),
        (ARM64, {"cc": f"{ARM64}-gcc", "cxx": f"{X86}-g++"}, ['Set "cxx"']),
        (ARM64, {"cc": f"{ARM64}-gcc -mcpu=nothing"}, ["does not work", "-mcpu=nothing"]),
        (ARM64, {"cc": f"{ARM64}-gcc -nostdinc"}, ["cannot use its C library's headers"]),
        (ARM64, {"cc": f"{ARM64}-gcc", "sysroot": "work"}, ["has no usr, lib or include"]),
        (ARM64, {"cc": f"{ARM64}-gcc", "sysroot": f"/usr/{ARM}"}, ["sysroot", "is for arm"]),
        (ARM64, {"cc": f"{ARM64}-gcc", "glibc": "2.28"}, ["glibc 2.34 for pthread_create"]),
        ("aarch64-linux-musl", {"cc": f"{ARM64}-gcc"}, ["for musl, but", "uses glibc"]),
        ("aarch64-linux-android", {"cc": f"{ARM64}-gcc"}, ["Bionic, but", "uses glibc"]),
        ("aarch64-linux-android", {}, ["toolchain: android-ndk"]),
        (ARM64, {"cc": "/no such/gcc"}, ['"/no such/gcc" is not found']),
        (ARM64, {"cc": "./recipe.yaml"}, ["is not executable"]),
        (ARM64, {"cc": f"{ARM64}-gcc", "env": {"PATH": "/nowhere"}}, ["is not found"]),
        (ARM64, {"env_script": "environment-setup-*"}, ["is not a file"]),
    ],
)
def test_the_probe_names_the_trouble(driver, triple, settings, hints):
    with pytest.raises(ToolchainError) as caught:
        probe(Linker(driver(triple, **settings)), with_cxx="cxx" in settings)
    assert [hint for hint in hints if hint not in str(caught.value)] == [], caught.value
    assert "recipe.yaml:" in caught.value.where
    assert caught.value.remedy


@pytest.mark.parametrize(
    ("scripts", "hint"),
    [
        (["echo moved away; return 3"], "stopped with status 3(.|\n)*moved away"),
        (["exit 0"], "stopped with status 0"),
        (["export OTHER=1"], "does not set CC"),
        (["export CC='gcc \"'"], "CC that cannot be read"),
        (["export CC=gcc SDKTARGETSYSROOT=/nowhere"], "sysroot /nowhere is not a folder"),
        (["", ""], "matches 2 files"),
    ],
)
def test_an_sdks_script_that_does_not_work(driver, folder, monkeypatch, scripts, hint):
    monkeypatch.setenv("CC", "gcc")
    for number, text in enumerate(scripts):
        (folder / f"environment-setup-{number}").write_text(text)
    with pytest.raises(ToolchainError, match=hint):
        driver(X86, env_script="environment-setup-*")


def test_the_recipe_adds_to_an_sdks_script(driver, folder, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", "/nowhere")
    sdks.poky(folder / "sdk (x) [1]")
    script = "sdk (x) [1]/environment-setup-*"
    made = driver(ARM64, extends="poky", env_script=script, cflags="-DOWN")
    assert made.toolchain.sysroot == folder / "sdk (x) [1]/sysroots/cortexa57-poky-linux"
    assert made.toolchain.cflags[-2:] == ("-feliminate-unused-debug-types", "-DOWN")
    probe(Linker(made))


def test_the_compiler_gets_the_recipes_environment(driver, folder):
    sdks.script(folder / "bin/own-cc", f'[ "$LICENCE" = "a b" ] && exec {ARM64}-gcc "$@"')
    path = f"{folder}/bin:${{PATH}}"
    probe(Linker(driver(ARM64, cc="own-cc", env={"PATH": path, "LICENCE": "a b"})))
    with pytest.raises(ToolchainError, match="does not work"):
        probe(Linker(driver(ARM64, cc="own-cc", env={"PATH": path})))


@pytest.mark.parametrize(
    ("text", "flags", "hint"),
    [
        (API, "-Wl,-z,execstack", "executable stack"),
        (API, "-Wl,-z,max-page-size=4096", "pages of 4 KB, not 64 KB"),
        (API, "-Wl,--no-as-needed -lresolv", "needs libresolv.so.2, which is not"),
        (API + "int secret;", "", "it exports secret"),
        ("static " + API, "", "does not export api"),
        ("int nowhere(void); int api(void) { return nowhere(); }", "", "nothing defines nowhere"),
        ("float expf(float); float api(float x) { return expf(x); }", "", "nothing defines expf"),
        ("const char *api(void) { return __FILE__; }", "", "holds the build path"),
        (API + '__asm__(".text\\n.quad api");', "", "must be patched at load"),
    ],
)
def test_the_audit_refuses(driver, text, flags, hint):
    gcc = driver(ARM64, extends="gcc-cross")
    library = made_by(gcc, text, "libx.so", "-shared", *flags.split())
    with pytest.raises(ToolchainError, match=hint) as caught:
        audit.check_library(gcc, library, ["api"], [], "")
    assert ";" not in caught.value.message


def test_the_audit_reads_the_machine_and_float_abi_of_a_library(driver):
    gcc = driver(ARM, extends="gcc-cross")
    library = made_by(gcc, API, "libx.so", "-shared", "-nostdlib", "-mfloat-abi=soft")
    with pytest.raises(ToolchainError, match="is for the soft-float ABI"):
        audit.check_library(gcc, library, ["api"], [], "")
    with pytest.raises(ToolchainError, match="should be for riscv64, but is for arm"):
        audit.check_library(driver(RISCV), library, ["api"], [], "")


@pytest.mark.parametrize(("triple", "flag"), [(ARM, "-mfloat-abi=softfp"), (RISCV, "-mabi=lp64")])
def test_kernels_of_another_float_abi_are_not_linked(driver, folder, triple, flag):
    kernel = made_by(driver(triple, extends="gcc-cross"), API, "kernel.o", "-c", flag)
    [job] = load_jobs(folder / "recipe.yaml", need_sources=False)
    with pytest.raises(ToolchainError, match=r"kernel\.o is for the soft-float ABI"):
        Linker(driver(triple)).link(job, [], [kernel], ["api"], folder)


@pytest.mark.parametrize(("triple", "other"), [(MAC, "x86_64-apple-darwin"), (WINDOWS, MAC)])
def test_the_audit_reads_mach_o_and_pe(driver, triple, other):
    zig = driver(triple)
    export = "__declspec(dllexport) " * (triple == WINDOWS)
    flags = [] if triple == WINDOWS else ["-Wl,-install_name,x"]
    library = made_by(zig, f"{export}{API}{export}int secret = 1;", "x.library", "-shared", *flags)
    assert audit.check_library(zig, library, ["api", "secret"], [], "").libraries
    with pytest.raises(ToolchainError, match="it exports secret; it does not export absent"):
        audit.check_library(zig, library, ["api", "absent"], [], "")
    with pytest.raises(ToolchainError, match="it should be for"):
        audit.check_library(driver(other), library, ["api", "secret"], [], "")


def test_the_audit_finds_what_macos_would_look_up_at_load(driver):
    zig, text = driver(MAC), "int nowhere(void); int api(void) { return nowhere(); }"
    library = made_by(zig, text, "x.library", "-shared", "-Wl,-undefined,dynamic_lookup")
    with pytest.raises(ToolchainError, match="nothing defines nowhere"):
        audit.check_library(zig, library, ["api"], [], "")


@pytest.mark.parametrize("triple", [X86, "x86_64-linux-musl"])
def test_an_undefined_symbol_fails_the_link(driver, triple):
    linker = Linker(driver(triple))
    (linker.work / "x.c").write_text("int nowhere(void); int api(void) { return nowhere(); }")
    with pytest.raises(ToolchainError, match=r"did not link(.|\n)*nowhere"):
        compiled = linker.compile(linker.work / "x.c", hidden=False)
        linker.link_shared([compiled], ["api"], linker.work / "x.so")


@pytest.mark.parametrize("toolchain", ["gcc", "zig"])
def test_a_library_that_the_user_names_is_recorded(driver, folder, toolchain):
    gcc = driver(X86, extends="gcc")
    made_by(
        gcc, "int vendor(void) { return 1; }", "libImp.so", "-shared", "-Wl,-soname=libImp.so.2"
    )
    linker = Linker(driver(X86, extends=toolchain, ldflags=["-Lwork", "-lImp"]))
    (linker.work / "x.c").write_text("int vendor(void); int api(void) { return vendor(); }")
    compiled = linker.compile(linker.work / "x.c", hidden=False)
    assert "libImp.so.2" in linker.link_shared([compiled], ["api"], linker.work / "x.so").libraries


def test_a_sanitizer_passes_the_audit(driver):
    probe(Linker(driver(X86, extends="gcc", cflags="-fsanitize=address,undefined")))


def test_every_board_names_a_cpu_that_llvm_knows():
    targets = [Definition.of_preset(name).target() for name in presets()]
    assert sum(len(cpu_levels(target)) for target in targets if target) >= 10


def test_the_command_says_which_presets_work(folder):
    environment = {"POKY_SDK": str(sdks.poky(folder / "poky")), "BUILDROOT_SDK": str(folder)}
    names = ["poky", "buildroot", "raspberry-pi-4"]
    result = cli("toolchains", *names, "--json", env=environment)
    poky, buildroot, board = json.loads(result.stdout)["toolchains"]
    assert (poky["works"], poky["triples"]) == (True, [ARM64])
    assert not buildroot["works"]
    assert 'bin/aarch64-linux-gcc" is not found' in buildroot["problem"]
    assert board["works"]
    assert "cortex-a72" in board["target"]
    listed = cli("toolchains").stdout.splitlines()[1:]
    assert [line.split()[0] for line in listed] == list(presets())
    unknown = cli("toolchains", "pokey")
    assert (unknown.returncode, 'Did you mean "poky"?' in unknown.stderr) == (2, True)
