"""Recipes, and the two small languages inside them."""

import json
from pathlib import Path
from unittest import mock

from parsers.mutation import changed_json, changed_text
from tvmpack import placeholders, worker
from tvmpack.compiler.ir.expr import Buffer
from tvmpack.compiler.offload import code
from tvmpack.dims import Symbol
from tvmpack.emit import offload_source
from tvmpack.job import Snippet
from tvmpack.recipe import load_jobs
from tvmpack.recipe.document import Document
from tvmpack.recipe.gpu_targets import parse_gpu_target
from tvmpack.recipe.targets import parse_target, read_options
from tvmpack.triple import Triple

ROOT = Path(__file__).parent.parent.parent
# TVM looks tags up, in a process that takes a second to start.
WITHOUT_TVM = mock.patch.object(worker, "call", lambda *_: {"kind": "llvm", "mcpu": "generic"})


class _Text:
    words = ()

    def __init__(self, shared, scratch):
        self.scratch = scratch

    def mutate(self, content, random):
        return changed_text(content, random, self.words)


class Target(_Text):
    """An input is a target, and after a line's end its host."""

    words = (
        "llvm", "cuda", "opencl", " -mtriple=", " -mcpu=", " -mattr=", " -march=", " -mfpu=",
        " -mabi=", " -mfloat-abi=", " -arch=", " -libs=", " -host=", " -target ", "aarch64", "arm",
        "riscv64", "-linux-", "android", "musl", "eabihf", "native", "+", ",", "-", "=", "'", '"',
        "\n", "{", "[", "/",
    )  # fmt: skip

    def seeds(self):
        host = {"kind": "llvm", "mtriple": "aarch64-linux-android24", "mattr": ["+neon", "sve"]}
        texts = [
            "llvm -mcpu=native",
            "llvm -mtriple=x86_64-w64-mingw32 -march=x86-64-v3 -mattr=+avx2,-fma -keys=cpu",
            "llvm -mtriple aarch64-linux-musl -march=armv8.2-a+dotprod+nofp16 -mabi=lp64",
            "llvm -target=armv7l-linux-gnueabihf -mfpu=neon -mfloat-abi=hard -mcpu=cortex-a7+mp",
            "llvm -mtriple=riscv64-linux-gnu -march=rv64gcv_zba",
            "llvm\nllvm -mtriple=arm64-apple-darwin -mcpu=apple-m1",
            "cuda -arch=sm_90a,8.6 -libs=cublas,cudnn -max_num_threads=1024\nllvm",
            "raspberry-pi/4b-aarch64",
            json.dumps({"kind": "opencl", "host": host}),
            json.dumps({"kind": "cuda", "arch": ["sm_80"], "libs": ["cublas"]}),
            json.dumps(host | {"mcpu": "cortex-a72", "mabi": "lp64", "march": "armv8-a"}),
        ]
        return [text.encode() for text in texts]

    def mutate(self, content, random):
        is_json = content.startswith(b"{") and random.random() < 0.7
        return changed_json(content, random) if is_json else super().mutate(content, random)

    @WITHOUT_TVM
    def read(self, content):
        text, _, host = content.decode(errors="replace").partition("\n")
        options = read_options(text, "here")
        if options["kind"] == "llvm":
            target = parse_target(options, host or None, (), "here")
        else:
            target = parse_target(host or options.get("host") or "llvm", None, (), "here")
            hash(parse_gpu_target(options, (), False, target.triple, "here"))
        assert Triple.parse(str(target.triple)) == target.triple
        assert Triple.parse(target.triple.gnu_name) == target.triple
        # They go to LLVM and into C, as one word each.
        for name in [*filter(None, target.cpus), *(f[1:] for f in target.features)]:
            assert name.isascii() and name.isprintable() and name.split() == [name], name
            assert not set(name) & set("\"'\\,"), name


class Call(_Text):
    """An input is a rule's call, and after a form feed its workspace."""

    words = (
        "{in0}", "{in1.size}", "{out0.shape[1]}", "{out0.shape}", "{attrs.alpha}", "{workspace}",
        "{context}", "{stream}", "{m}", ".offset", ".byte_offset", ".bytes", ".rank", "[-1]", "{",
        "}", '"', "'", "/*", "*/", "//", "\\", "\n", "\f", "return", " * ", " / ", " + ", "(", ")",
    )  # fmt: skip

    def seeds(self):
        texts = [
            "add({in0}, {in1}, {out0}, {out0.size})",
            "gemm({context}, {m}, {in0.shape[-1]}, {attrs.alpha}, {workspace})\f4 * {out0.size}",
            'if (1) { puts("{in0}\\""); f(\'{\', (int[]){1}); /* {x} */ } // {y}\f{m} / 2 + 1',
            "cl({stream}, {in0}, {in0.offset}, {workspace}, {workspace.byte_offset})\f{in0.bytes}",
            "pad({in0.shape}, {in0.rank}, {attrs.pads}, {attrs.pads[1]})\f({m} - 1) * {m}",
        ]
        return [text.encode() for text in texts]

    def read(self, content):
        call, _, workspace = content.decode(errors="replace").partition("\f")
        assert placeholders.fill(call, lambda found: f"{{{found.text}}}") == call
        in_buffers = "offset" in call
        placeholders.check(call, "here", ["m", "context", "stream", "workspace"], True, in_buffers)
        placeholders.check(workspace, "here", ["m"], in_rule=True)
        rows = Symbol("m", 1, 64).dim
        tensors = {name: Buffer(name, "float32", (rows, 4)) for name in ("in0", "in1", "out0")}
        frame = code.Frame([tensors["in0"], tensors["in1"]], [tensors["out0"]], in_buffers)
        attrs = {"alpha": -0.5, "pads": (1, 2)}
        match = mock.NonCallableMock(attrs=attrs, axes={"m": rows}, tensors=tensors)

        def value(found):
            # A rule takes no operator that lacks one of its tensors, attributes or axes.
            lacks = (found.is_tensor and found.name not in tensors) or (
                found.name == "attrs" and found.field not in attrs
            )
            is_beyond = found.index not in (None, -2, -1, 0, 1) or "alpha[" in found.text
            return "0" if lacks or is_beyond else code._value(frame, match, found)

        snippet = Snippet("rule", call, "0", "here")
        offload_source.statement(snippet, placeholders.fill(call, value), "failed")
        frame.bytes_of(placeholders.fill(workspace or "0", value), "here")


class Recipe(_Text):
    words = (
        ": ", "\n", "  ", "- ", "[", "]", "{", "}", ", ", "&a ", "*a", "<<: ", "!!str ", "!!set ",
        "? ", "~", '"', "'", "|", "\t", "\r", "${X:-1}", "1x3", "..", "-1", "1e3", "true", "null",
        '"\\ud800"', "\ufeff", "---\n", "x-a: ", "variants: ", "extends: ", "inputs: ", "dims: ",
    )  # fmt: skip

    def seeds(self):
        paths = [p for p in sorted(ROOT.glob("configs/**/*.yaml")) if "dist" not in p.parts]
        texts = [path.read_bytes() for path in paths]
        as_json = (json.dumps(Document(path).data).encode() for path in paths)
        return [*texts, *as_json]

    def mutate(self, content, random):
        is_json = content.startswith(b"{")
        return changed_json(content, random) if is_json else super().mutate(content, random)

    @WITHOUT_TVM
    def read(self, content):
        (self.scratch / "recipe.yaml").write_bytes(content)
        for job in load_jobs(self.scratch / "recipe.yaml", need_sources=False, failures={}):
            for name in (job.target_name, *job.files.all):
                assert (job.out / name).parent == job.out and name != "..", name
                assert len(name.encode()) < 256, name
