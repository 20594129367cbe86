"""Build what is past each limit, under a cap on memory and time. Each must get its message."""

import argparse
import ctypes
import os
import resource
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from support import model

from tvmpack import limits

MEMORY, CPU_SECONDS = 2 << 30, 20
FUNCTION = "functions: {f: {model: m.onnx}}\n"
SET_CHILD_SUBREAPER = 36
LARGEST = 2**31 - 1


def listed(form, count):
    return ", ".join(form.format(i, i + 1) for i in range(count))


def aliases(first, form):
    lines = [f"x-{i + 1}: &a{i + 1} {form.format(', '.join([f'*a{i}'] * 9))}\n" for i in range(12)]
    return f"x-0: &a0 {first}\n" + "".join(lines)


def graph(body, inputs="float[4] x", **weights):
    return model(f"g ({inputs}) => (float[?] y) {{ {body} }}", 20, **weights)


def many_nodes():
    proto = graph("y = Neg(x)")
    node = onnx.GraphProto(node=proto.graph.node).SerializeToString()
    proto.graph.MergeFromString(node * limits.NODES)
    return proto


def functions(count, body):
    """`body` calls the function after its own. The last one calls none."""
    proto = graph("y = own.f0(x)")
    proto.opset_import.add(domain="own", version=1)
    for i in range(count + 1):
        text = body.format(f"own.f{i + 1}") if i < count else "b = Neg(a)"
        head = f'<domain: "own", opset_import: ["": 20, "own": 1]> f{i} (a) => (b)'
        proto.functions.append(onnx.parser.parse_function(f"{head} {{ {text} }}"))
    return proto


def nested_branches():
    proto = graph("y = If(x)")
    node = proto.graph.node[0]
    for _ in range(50):
        node = node.attribute.add(name="then_branch").g.node.add(op_type="If")
    return proto


def doubling():
    steps = " ".join(f"a{i + 1} = Concat <axis = 0> (a{i}, a{i})" for i in range(60))
    return graph(f"{steps}  y = Neg(a60)", a0=np.ones(4, "float32"))


def with_external_data(folder, count):
    proto = graph("y = Neg(x)")
    for i in range(count):
        weight = proto.graph.initializer.add(name=f"w{i}", data_location=onnx.TensorProto.EXTERNAL)
        weight.external_data.add(key="location", value="w.bin")
    onnx.save(proto, folder / "m.onnx")


def repeated_data(folder):
    with_external_data(folder, 10_000)
    (folder / "w.bin").write_bytes(bytes(1 << 20))


def endless_data(folder):
    with_external_data(folder, 1)
    os.mkfifo(folder / "w.bin")


def huge_file(folder):
    with (folder / "m.onnx").open("wb") as file:
        file.truncate(limits.ONNX_BYTES + 1)


def zip_bomb(folder):
    with zipfile.ZipFile(folder / "m.pt2", "w") as file:
        file.writestr("m/models/model.json", "{}")
        file.filelist[0].file_size = 1 << 40
    return FUNCTION.replace(".onnx", ".pt2")


# Each gives a recipe's text or a model, or writes its own files into the folder.
CASES = {
    "recipe's size": (lambda _: "#" * (limits.RECIPE_BYTES + 1), "larger than the 1 MB"),
    "values": (lambda _: "x-a: [" + "1," * 400_000 + "]", "200,000 values"),
    "aliases": (lambda _: aliases("[1]", "[{}]"), "200,000 values"),
    "merge keys": (lambda _: aliases("{}", "{{<<: [{}]}}"), "200,000 values"),
    "aliased text": (lambda _: aliases("a" * 10_000, "[{}]"), "8 MB of text"),
    "nesting": (lambda _: "[" * 500_000, "32 levels"),
    "blanks": (lambda _: "name" + " " * 200_000 + "x", "must be a mapping"),
    "targets": (lambda _: f"{FUNCTION}targets: {{{listed('t{}', 257)}}}", "257 targets"),
    "variants": (
        lambda _: f"functions: {{f: {{variants: {{{listed('v{}', 4097)}}}}}}}",
        "4,097 entries",
    ),
    "inherited values": (
        lambda _: "functions:\n f:\n  dims: {{{0}}}\n  variants: {{{0}}}".format(
            listed("v{}", 500)
        ),
        "250,000 values that variants inherit",
    ),
    "toolchains": (
        lambda _: (
            f"{FUNCTION}targets: {{t: {{target: llvm, toolchain: a0}}}}\n"
            f"toolchains: {{{listed('a{}: {{extends: a{}}}', 99)}}}"
        ),
        "more than 32 toolchains",
    ),
    "model's size": (huge_file, "larger than the 2 GB"),
    "nodes": (lambda _: many_nodes(), "more than 200,000 nodes"),
    "calls": (lambda _: functions(40, "t = {0}(a)  b = {0}(t)"), "more than 200,000 nodes"),
    "nested functions": (lambda _: functions(99, "b = {}(a)"), "nest 64 deep"),
    "recursion": (lambda _: functions(1, "b = own.f0(a)"), "call themselves"),
    "nested branches": (lambda _: nested_branches(), "nests its branches"),
    "input's size": (lambda _: graph("y = Neg(x)", f"float[{LARGEST}, {1 << 16}] x"), "256 TB"),
    "result's size": (lambda _: graph("y = ConstantOfShape(s)", s=[LARGEST] * 3), "256 TB"),
    "doubled constants": (lambda _: doubling(), "256 TB"),
    "axes": (lambda _: graph("y = Reshape(x, s)", s=[4] + [1] * 20_000), "more than 64 axes"),
    "parts": (lambda _: graph(f"y, z = Split <num_outputs = {LARGEST}> (x)"), "has 2 outputs"),
    "repeated external data": (repeated_data, "64 times over"),
    "endless external data": (endless_data, "not a regular file"),
    "compressed program": (zip_bomb, "64 times its size"),
}


def written(name, folder):
    """The case's recipe."""
    made = CASES[name][0](folder)
    if isinstance(made, onnx.ModelProto):
        (folder / "m.onnx").write_bytes(made.SerializeToString())
    elif not (folder / "m.onnx").exists():
        (folder / "m.onnx").touch()
    (folder / "recipe.yaml").write_text(made if isinstance(made, str) else FUNCTION)
    return folder / "recipe.yaml"


def cap():
    """This process, from now on."""
    _, most = resource.getrlimit(resource.RLIMIT_CPU)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + CPU_SECONDS, most))


def measured(command):
    """Its exit code and messages, its processes' CPU seconds, and the largest one's peak in KB."""
    # The compiler's process outlives the command by a moment, and must be waited for here.
    ctypes.CDLL(None).prctl(SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    ended = {}
    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=cap) as process:
        printed = process.stderr.read().decode()
        with suppress(ChildProcessError):
            while True:
                child, status, used = os.wait4(-1, 0)
                ended[child] = status, used
    seconds = sum(used.ru_utime + used.ru_stime for _, used in ended.values())
    peak = max(used.ru_maxrss for _, used in ended.values())
    return os.waitstatus_to_exitcode(ended[process.pid][0]), printed, seconds, peak


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--cases", nargs="+", choices=CASES, default=CASES, help="by default all")
    names = options.parse_args().cases
    print("| past the limit on | exit code | CPU seconds | peak MB |", "|" + " --- |" * 4, sep="\n")
    failures = []
    for name in names:
        _, hint = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "tvmpack", "build", written(name, Path(folder))]
            code, printed, seconds, peak = measured(command)
        print(f"| {name} | {code} | {seconds:.1f} | {peak >> 10} |", flush=True)
        if code not in (2, 3) or hint not in printed:
            failures.append(f"{name}: {printed}")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
