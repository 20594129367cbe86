"""What a recipe's keys mean. Nothing is compiled here."""

import pickle
import textwrap

import pytest

from tvmpack import InputError
from tvmpack.job import HubSource, OnnxSource
from tvmpack.recipe import load_jobs
from tvmpack.triple import Triple

FUNCTION = "functions: {f: {model: m.onnx}}\n"


@pytest.fixture
def load(tmp_path):
    def jobs(text, file="recipe.yaml", **options):
        content = text if isinstance(text, bytes) else textwrap.dedent(text).encode()
        (tmp_path / file).write_bytes(content)
        return load_jobs(tmp_path / file, need_sources=False, **options)

    return jobs


def target(load, settings):
    return load(f"{FUNCTION}targets:\n  t: {settings}\n")[0].target


def toolchain(load, *lines):
    text = FUNCTION + "targets: {t: {target: llvm, toolchain: sdk}}\ntoolchains:\n  sdk:\n"
    return load(text + "".join(f"    {line}\n" for line in lines))[0].toolchain


def test_defaults(load, tmp_path):
    [job] = load(FUNCTION)
    assert (job.name, job.target_name, job.opt_level) == ("recipe", "native", 3)
    assert (job.target.triple, job.target.cpus) == (Triple.host(), ("native",))
    assert (job.out, job.toolchain.cc) == (tmp_path / "dist/native", ())
    assert job.files.all == [
        "librecipe.so", "recipe.h", "recipe.params", "f.graph.json",
        "recipe.plan.json", "recipeConfig.cmake", "recipe.pc", "manifest.json",
    ]  # fmt: skip
    [entry] = job.entries
    assert (entry.name, entry.function, entry.precision) == ("f", "f", "exact")
    assert entry.source == OnnxSource(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("stem", "name"),
    [
        ("my-model.v2", "my_model_v2"),
        ("3d", "model_3d"),
        ("tp_net", "model_tp_net"),
        ("caf\u00e9s", "cafes"),
        ("cafe\u0301s", "cafes"),
        ("模型", "model"),
    ],
)
def test_the_default_name_is_an_identifier(load, stem, name):
    assert load(FUNCTION, f"{stem}.yaml")[0].name == name


def test_out_starts_at_the_recipe_but_the_option_at_the_current_folder(load, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert load(FUNCTION + "out: 1.10")[0].out == tmp_path / "1.10/native"
    assert load(FUNCTION + "out: a", out="b")[0].out == tmp_path / "elsewhere/b/native"


def test_files_are_renamed(load):
    files = 'files: {library: "{name}_{target}.so", graph: "{entry}_graph.json", params: w.bin}'
    assert load(f"name: n\n{FUNCTION}{files}")[0].files.all == [
        "n_native.so", "n.h", "w.bin", "f_graph.json",
        "n.plan.json", "nConfig.cmake", "n.pc", "manifest.json",
    ]  # fmt: skip


def test_variants_merge_key_by_key(load):
    [job] = load("""
        functions:
          f:
            python: k.py:make
            args: {a: 1, b: [2, 3]}
            dims: {n: 1..32, m: 4}
            inputs: {x: [n, 3], y: [m]}
            precision: tf32
            variants:
              one: {args: {a: 5}, dims: {n: 1}, inputs: {y: [4]}, precision: exact}
              any:
          g: {model: m.onnx}
        targets:
          t: {target: llvm, precision: bf16}
    """)
    one, same, other = job.entries
    assert [(e.name, e.function, e.precision) for e in job.entries] == [
        ("one", "f", "exact"), ("any", "f", "tf32"), ("g", "g", "bf16"),
    ]  # fmt: skip
    assert dict(one.source.args) == {"a": 5, "b": [2, 3]}
    assert dict(one.dims) == {"n": (1, 1), "m": (4, 4)}
    assert dict(one.inputs) == {"x": ("n", 3), "y": (4,)}
    assert dict(same.source.args) == {"a": 1, "b": [2, 3]}
    assert dict(same.dims) == {"n": (1, 32), "m": (4, 4)}
    assert other.dims == ()
    assert {pickle.loads(pickle.dumps(job))} == {job}


@pytest.mark.parametrize("text", ["[n, 3, -1]", '[n, "3", null]', "n x 3 x ?", "(n, 3, None)"])
def test_spellings_of_a_shape(load, text):
    [job] = load(f"functions:\n f:\n  model: m.onnx\n  inputs:\n   gpu_0/x:0: {text}")
    assert job.entries[0].inputs == (("gpu_0/x:0", ("n", 3, None)),)


def test_anchors_and_extension_keys(load):
    [job] = load("""
        x-base: &base {model: m.onnx, dims: {n: 2}}
        functions:
          f: {<<: *base, dims: {n: 010}}
          no: *base
    """)
    assert [(e.name, e.dims) for e in job.entries] == [
        ("f", (("n", (10, 10)),)), ("no", (("n", (2, 2)),)),
    ]  # fmt: skip


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("  ", "\xa0\xa0").replace(": ", ":\t").encode(),
    ],
    ids=["crlf", "bom", "utf-16", "pasted"],
)
def test_files_as_editors_save_them(load, save):
    text = "# Café\nfunctions:\n  f:\n    model: m.onnx\n"
    assert load(save(text)) == load(text)


@pytest.mark.parametrize(
    ("settings", "revision"),
    [
        ("model: hf://o/r/a/m.onnx", None),
        ("model: hf://o/r@v1/a/m.onnx", "v1"),
        ("model: hf://o/r/a/m.onnx@refs/pr/1", "refs/pr/1"),
        ("model: hf://o/r/a/m.onnx, revision: 1.10", "1.10"),
        ("model: hf://o/r/a/m.onnx, revision: 0123e45", "0123e45"),
        ("model: hf://o/r/a/m.onnx, revision: a, variants: {v: {revision: b}}", "b"),
        ("revision: a, variants: {v: {model: hf://o/r/a/m.onnx}}", "a"),
        ("model: hf://p/q/m.onnx, revision: a, variants: {v: {model: hf://o/r/a/m.onnx}}", None),
    ],
)
def test_hub_addresses(load, settings, revision):
    [job] = load(f"functions: {{f: {{{settings}}}}}")
    assert job.entries[0].source == HubSource("o/r", "a/m.onnx", revision)


def test_variables(load, tmp_path, monkeypatch):
    for name, value in {"DIR": "models", "N": "8", "EMPTY": "", "CPUS": "a,b"}.items():
        monkeypatch.setenv(name, value)
    [job] = load("""
        name: ${EMPTY:-fallback}
        functions:
          f:
            python: ${DIR}/k.py:make
            args: {size: "${N}", label: "n${N}"}
            dims:
              n: 1..${N}
        targets:
          t:
            target: llvm
            cpus: ${CPUS}
            opt_level: ${NOT_SET_ANYWHERE:-1}
            precision: ${NOT_SET_ANYWHERE:-fp16}
    """)
    [entry] = job.entries
    assert (job.name, job.opt_level, job.target.cpus) == ("fallback", 1, ("a", "b"))
    assert (entry.precision, entry.dims) == ("fp16", (("n", (1, 8)),))
    assert entry.source.path == tmp_path / "models/k.py"
    assert dict(entry.source.args) == {"size": 8, "label": "n8"}


def test_variables_are_read_only_for_the_targets_being_built(load):
    text = """
        functions: {f: {model: m.onnx}}
        targets:
          here: {target: llvm}
          tuned: {target: llvm, opt_level: "${NOT_SET_ANYWHERE}"}
          board: {target: llvm, toolchain: sdk}
        toolchains:
          sdk:
            cc: ${NOT_SET_ANYWHERE}/gcc
    """
    assert [job.target_name for job in load(text, only=["here"])] == ["here"]
    for name, line in [("tuned", 5), ("board", 9)]:
        with pytest.raises(InputError, match="NOT_SET_ANYWHERE is not set") as caught:
            load(text, only=[name])
        assert f"recipe.yaml:{line} " in caught.value.where


@pytest.mark.parametrize(
    "text",
    [
        '"llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a72 -mattr=+neon,-sve"',
        '"llvm -device=arm_cpu --mtriple arm64-linux -mcpu cortex-a72 -mattr=neon -mattr=-sve"',
        '"llvm\xa0-mtriple=aarch64-linux-gnu\xa0-mcpu=cortex-a72 -mattr=+neon,-sve"',
        "{kind: llvm, mtriple: aarch64-poky-linux, mcpu: cortex-a72, mattr: [+neon, -sve]}",
        """'{"kind": "llvm", "mcpu": "cortex-a72", "mattr": "+neon,-sve"}'"""
        ", target_host: llvm -mtriple=aarch64-linux-gnu",
    ],
)
def test_spellings_of_a_target(load, text):
    parsed = target(load, f"{{target: {text}}}")
    assert parsed.triple == Triple("aarch64", "gnu")
    assert (parsed.cpus, parsed.features) == (("cortex-a72",), ("+neon", "-sve"))


def test_a_tag_names_a_target(load):
    parsed = target(load, "{target: raspberry-pi/4b-aarch64}")
    assert (parsed.triple, parsed.cpus) == (Triple("aarch64"), ("cortex-a72",))


def test_toolchain_presets_and_files(load, tmp_path):
    (tmp_path / "sdk").mkdir()
    (tmp_path / "sdk/arm.yaml").write_text("cc: bin/gcc -pipe\nsysroot: root\ncflags: [-O1]")
    names = {"a": "gcc", "b": "zig", "c": "sdk/arm.yaml"}
    targets = "".join(f"  {k}: {{target: llvm, toolchain: {v}}}\n" for k, v in names.items())
    gcc, zig, own = (job.toolchain for job in load(f"{FUNCTION}targets:\n{targets}"))
    assert (gcc.cc, zig.cc) == (("gcc",), ())
    assert own.cc == (str(tmp_path / "sdk/bin/gcc"), "-pipe")
    assert (own.sysroot, own.cflags) == (tmp_path / "sdk/root", ("-O1",))


@pytest.mark.parametrize("cc", ["${CC}", '["${CC}"]', "${NOT_SET_ANYWHERE:-gcc -m64 '-DA=b c'}"])
def test_an_sdks_variables_are_split_as_a_shell_would(load, monkeypatch, cc):
    for name, value in {"CC": "gcc -m64 '-DA=b c'", "CFLAGS": "-O1 -g", "EMPTY": ""}.items():
        monkeypatch.setenv(name, value)
    made = toolchain(load, f"cc: {cc}", "cflags: ${CFLAGS} -pipe", 'ldflags: ["${EMPTY}", -La b]')
    assert made.cc == ("gcc", "-m64", "-DA=b c")
    assert (made.cflags, made.ldflags) == (("-O1", "-g", "-pipe"), ("-La b",))


def test_a_compilers_path_may_have_spaces(load, tmp_path):
    (tmp_path / "my sdk").mkdir()
    (tmp_path / "my sdk/gcc").touch()
    assert toolchain(load, "cc: my sdk/gcc").cc == (str(tmp_path / "my sdk/gcc"),)
    assert toolchain(load, "cc: /bin/sh wrapper").cc == ("/bin/sh", "wrapper")


@pytest.mark.parametrize(
    ("options", "cpu", "features"),
    [
        ("-mtriple=armv7l-linux-gnueabihf -mfloat-abi=hard -mfpu=neon-vfpv4", "", "+neon +vfp4"),
        ("-target=arm-linux-gnueabihf -march=armv7-a+simd -mabi=aapcs-linux", "", "+neon"),
        ("-mtriple=aarch64-linux -march=armv8.2-a+fp16+dotprod", "", "+v8.2a +fullfp16 +dotprod"),
        ("-mtriple=aarch64-linux -mcpu=neoverse-v1+nosve -mtune=generic", "neoverse-v1", "-sve"),
        ("-mtriple=riscv64-linux -mabi=lp64d -march=rv64gcv_zba", "", "+m +a +f +d +c +v +zba"),
        ("-mtriple=riscv64-linux -march=rv64g", "", "+m +a +f +d -c"),
        ("-mtriple=x86_64-linux -march=x86-64-v3", "x86-64-v3", ""),
    ],
)
def test_the_options_of_gcc_and_clang(load, options, cpu, features):
    parsed = target(load, f"{{target: llvm {options}}}")
    assert (parsed.cpus, parsed.features) == ((cpu,), tuple(features.split()))


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ("target: llvm -mtriple=arm64-apple-darwin", ["libn.dylib"]),
        ("target: llvm, target_host: llvm -mtriple=x86_64-w64-mingw32", ["n.dll", "n.lib"]),
        ("target: llvm -mtriple=x86_64-w64-mingw32, library: static", ["libn.a"]),
    ],
)
def test_a_library_is_named_as_its_system_names_them(load, settings, names):
    [job] = load(f"name: n\n{FUNCTION}targets: {{t: {{{settings}}}}}")
    others = ["n.h", "n.params", "f.graph.json", "n.plan.json", "nConfig.cmake", "n.pc"]
    assert job.files.all == [*names, *others, "manifest.json"]


def test_a_targets_kind_of_library_beats_the_recipes(load):
    targets = "targets: {a: {target: llvm}, b: {target: llvm, library: shared}}"
    assert [job.static for job in load(f"library: static\n{FUNCTION}{targets}")] == [True, False]


def test_a_board_gives_what_the_target_leaves_out(load):
    def on_a_board(settings):
        parsed = target(load, f"{{toolchain: raspberry-pi-4, {settings}}}")
        return parsed.triple, parsed.cpus, parsed.glibc

    arm = Triple("aarch64")
    assert on_a_board("glibc: 2.30") == (arm, ("cortex-a72",), (2, 30))
    assert on_a_board("cpus: [generic, cortex-a76]") == (arm, ("generic", "cortex-a76"), None)
    assert on_a_board("target: llvm -mcpu=cortex-a53") == (arm, ("cortex-a53",), None)
    musl = Triple("aarch64", "musl")
    assert on_a_board("target: llvm -mtriple=aarch64-linux-musl") == (musl, ("cortex-a72",), None)


def test_toolchains_extend_each_other(load, tmp_path):
    (tmp_path / "sdk").mkdir()
    (tmp_path / "sdk/base.yaml").write_text(
        "extends: jetson-orin\nglibc: 2.31\ncc: bin/{triple}-gcc\nrunner: ./on-board -q\n"
        "sysroot: ${NOT_SET_ANYWHERE}\ncflags: -O1\nenv: {A: 1, B: 2}"
    )
    [job] = load("""
        functions: {f: {model: m.onnx}}
        targets: {t: {toolchain: mine}}
        toolchains:
          mine: {extends: sdk/base.yaml, sysroot: root, cflags: [-g], env: {B: true}}
    """)
    made = job.toolchain
    assert (job.target.triple, job.target.glibc) == (Triple("aarch64"), (2, 31))
    assert made.cc == (str(tmp_path / "sdk/bin/aarch64-linux-gnu-gcc"),)
    assert made.runner == (str(tmp_path / "sdk/on-board"), "-q")
    assert (made.sysroot, made.cflags) == (tmp_path / "root", ("-O1", "-g"))
    assert dict(made.env) == {"A": "1", "B": "true"}


def test_a_toolchain_may_extend_the_preset_of_its_own_name(load):
    targets = "targets: {t: {target: llvm, toolchain: gcc}}\n"
    [job] = load(FUNCTION + targets + "toolchains: {gcc: {extends: gcc, cflags: -g}}")
    assert (job.toolchain.cc, job.toolchain.cflags) == (("gcc",), ("-g",))


MODEL = "functions:\n  f:\n    model: m.onnx\n"
TARGET = FUNCTION + "targets:\n  t:\n"
CROSS = TARGET + "    target: llvm -mtriple="
OWN = FUNCTION + "targets: {t: {target: llvm, toolchain: a}}\ntoolchains:\n"
MISTAKES = [
    (CROSS + "aarch46-linux-gnu", 4, 'Did you mean "aarch64-linux-gnu"?'),
    (CROSS + "armv7a-linux-gnueabi", 4, "needs the hard-float ABI"),
    (CROSS + "x86_64-pc-windows-msvc", 4, "needs the gnu ABI"),
    (CROSS + "armv7a-linux-gnueabihf -mfloat-abi=softfp", 4, "whose float ABI is hard"),
    (CROSS + "riscv64-linux-gnu -mabi=lp64", 4, "whose ABI is lp64d"),
    (CROSS + "riscv64-linux-gnu -march=rv64imac", 4, "has no doubles"),
    (CROSS + "aarch64-linux-gnu -march=armv7-a", 4, "does not fit"),
    (CROSS + "aarch64-linux-gnu -mfpu=neon", 4, "is for 32-bit Arm"),
    (CROSS + "x86_64-linux-gnu -march=haswell -mcpu=znver3", 4, "different CPUs"),
    (CROSS + "x86_64-linux-gnu\n    toolchain: graviton3", 4, "its toolchain is for aarch64"),
    (CROSS + "x86_64-linux-musl\n    glibc: 2.28", 5, "means nothing"),
    (CROSS + "riscv64-linux-gnu\n    glibc: 2.17", 5, "The oldest is 2.27"),
    (CROSS + "x86_64-linux-gnu\n    glibc: new", 5, "not a version of glibc"),
    (TARGET + "    target: llvm\n    library: dynamic", 5, "'shared' or 'static'"),
    (OWN + "  a: {extends: pokey}", 4, 'Did you mean "poky"?'),
    (OWN + "  a: {extends: b}\n  b: {extends: a}", 5, "in a circle"),
    (OWN + "  a: {env: {A=B: c}}", 4, "cannot name an environment variable"),
    ("function: {}", 1, 'Did you mean "functions"?'),
    (MODEL + "    dimms: {n: 1}", 4, 'Did you mean "dims"?'),
    (MODEL + "    variants:\n      v: {arg: {}}", 5, 'Did you mean "args"?'),
    (MODEL + "    model: n.onnx", 4, "It is on line 3 too"),
    (MODEL + "  f: {model: n.onnx}", 4, 'the key "f" is given twice'),
    (MODEL + "  g:\n    model: m.onnx\n    variants: {f: {}}", 6, 'entry "f" is defined twice'),
    (MODEL + "    python: k.py:f", 2, 'either "model" or "python"'),
    (MODEL + "    args: {n: 1}", 3, '"args" belongs to "python"'),
    (MODEL + "    dims: {n: 32..1}", 4, "smaller end first"),
    (MODEL + "    dims: {n: 1-32}", 4, "a range such as 1..32"),
    (MODEL + "    dims: {n:1}", 4, "Put a space after the colon"),
    (MODEL + "    inputs: {x: [1, 2.5]}", 4, "an axis must be"),
    (MODEL + "    precision: fp8", 4, "'bf16'"),
    (MODEL + "\tdims: {}", 4, "tabs"),
    (MODEL + "name: my-lib", 4, 'Try "my_lib"'),
    (MODEL + "name: tp_lib", 4, "reserved"),
    (MODEL + "out: ${A:-${B}}", 4, "cannot read the variable"),
    (MODEL + r'out: "dist\0"', 4, "single quotes"),
    (MODEL + "files: {header: ../a.h}", 4, "no plain file name"),
    (MODEL + "files: {header: manifest.json}", 4, "two files"),
    (MODEL + "tuning: {}", 4, "it must be text"),
    ("```yaml\n" + MODEL + "```", 1, "Markdown"),
    ("functions:\n  f: m.onnx", 2, "must be a mapping"),
    ("functions: {}", 1, "must not be empty"),
    ("functions: {f: {python: k.py}}", 1, "file.py:callable"),
    ("functions: {f: {model: hf://o/m.onnx}}", 1, "hf://owner/repo"),
    ("functions: {f: {model: hf://o/r@a/m.onnx, revision: b}}", 1, "two revisions"),
    ("functions: {f: {model: https://example.org/m.onnx}}", 1, "Download the file"),
    ("functions: !!python/object/apply:os.getcwd []", 1, "no meaning in a recipe"),
    ("functions: &a {f: *a}", 1, "levels"),
    (TARGET + "    opt_level: 1", 3, '"targets.t.target" is missing'),
    (TARGET + "    target: llvm\n    opt_level: 4", 5, "0, 1, 2 or 3"),
    (TARGET + "    target: llvm\n    opt_level: true", 5, "0, 1, 2 or 3"),
    (TARGET + "    target: llvm\n    toolchain: gc", 5, 'Did you mean "gcc"?'),
    (TARGET + "    target: lvm", 4, "unknown target kind"),
    (TARGET + "    target: vulkan", 4, "Use llvm, cuda or opencl"),
    (TARGET + "    target: cuda", 4, "names no architecture"),
    (TARGET + "    target: cuda -arch=hopper", 4, "not a CUDA architecture"),
    (TARGET + "    target: cuda -arch=sm_90 -libs=cublass", 4, 'Did you mean "cublas"?'),
    (TARGET + "    target: cuda -arch=sm_90 -mtriple=aarch64-linux-gnu", 4, "target_host"),
    (TARGET + "    target: llvm\n    cuda_graph: true", 5, "means nothing"),
    (
        TARGET + "    target: cuda -arch=sm_90\n    target_host: llvm -mtriple=arm64-macos",
        4,
        "NVIDIA has no driver",
    ),
    (TARGET + "    target: llvm -mcup=znver3", 4, 'Did you mean "mcpu"?'),
    (TARGET + "    target: llvm -mtriple=x86_64-unknown-freebsd", 4, "must be Linux"),
    (TARGET + "    target: llvm -mcpu=znver3\n    cpus: [znver4]", 4, "both"),
    (FUNCTION + "targets:\n  ../t: {target: llvm}", 3, "cannot name a folder"),
    (FUNCTION + "toolchains:\n  sdk: {cflag: []}", 3, 'Did you mean "cflags"?'),
]


@pytest.mark.parametrize(("text", "line", "hint"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_is_named_with_its_line(load, text, line, hint):
    with pytest.raises(InputError) as caught:
        load(text)
    assert hint in str(caught.value)
    assert f"recipe.yaml:{line} " in caught.value.where


@pytest.mark.parametrize(
    ("content", "hint"),
    [(b"", '"functions" is missing'), (b"- a", "mapping"), (b"# caf\xe9\n", "UTF-8")],
)
def test_a_file_that_is_no_recipe(load, content, hint):
    with pytest.raises(InputError, match=hint):
        load(content)


def test_an_unknown_target_is_named(load):
    with pytest.raises(InputError, match='Did you mean "native"'):
        load(FUNCTION, only=["nativ"])
