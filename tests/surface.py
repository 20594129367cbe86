"""What users' scripts and programs rely on, as one fact a line.

`data/surface.txt` has the facts that are released. A removal or a change loses one of them, and an
addition loses none. At a release, `python tests/surface.py` adds the new ones; it removes nothing.
"""

import contextlib
import dataclasses
import enum
import inspect
import json
import os
import re
import tempfile
from pathlib import Path

import numpy as np
import onnx
import support
import typer
from shipping import command
from support import ROOT, model, normal

import tvmpack
from tvmpack import offload
from tvmpack.cli.app import app
from tvmpack.loader.opencl import OpenclLibrary
from tvmpack.loader.opencl_tensors import OpenclTensor

RELEASED = ROOT / "tests/data/surface.txt"

# Each name is that of its JSON in the facts. They run in this order, in the project's folder.
COMMANDS = {
    "schema": "schema",
    "init": "init scale.onnx -o other.yaml",
    "list": "list recipe.yaml",
    "build": "build recipe.yaml --explain",
    "check": "check recipe.yaml",
    "run": "run dist/here scale --inputs in.npz --outputs out.npz --record run.recording",
    "verify": "verify recipe.yaml --inputs in.npz",
    "verify-wrong": "verify recipe.yaml --inputs wrong.npz",
    "verify-layers": "verify recipe.yaml --inputs wrong.npz --layers",
    "verify-half": "verify recipe.yaml --inputs half.npz",
    "bench": "bench dist/here scale --seconds 0.001 --profile",
    "bench-over-budget": "bench dist/here scale --seconds 0.001 --baseline bench.json --max-size 1",
    "bench-against": "bench dist/here one --seconds 0.01 --against onnxruntime --model scale.onnx",
    "tune": "tune recipe.yaml --entry one --budget 1s --set tuning=demo.tuning",
    "inspect": "inspect dist/here --check --html page.html",
    "pack": "pack dist/here --format wheel",
    "program": "program dist/here -o demo-run",
    "export": "export recipe.yaml --out tree",
    "toolchains": "toolchains raspberry-pi-4",
    "cache": "cache --max-age 10000",
    "bad-recipe": "list absent.yaml",
    "bad-model": "check other.yaml --set functions.predict.model=text.onnx",
    "bad-toolchain": "check recipe.yaml --set toolchains.t.cc=none --set targets.here.toolchain=t",
    "bad-bundle": "run absent scale",
}

# The members that the manual names.
MEMBERS = {
    "Bundle": "path manifest files",
    "Library": "signatures threads arena_bytes bundle tracing sync close __getitem__ __enter__",
    "Function": "__call__ resolve torch_op watch",
    "Signature": "name function inputs outputs",
    "TensorInfo": "name dtype shape depends_on_data",
    "OpenclLibrary": "device_name queue empty to_device",
    "OpenclTensor": "numpy __dlpack__",
    "TvmpackError": "exit_code message where detail remedy",
}
OWN_NAMES = ("here", "one", "some", "find", "half")
# What these keys hold depends on the timings, or on the machine.
UNSTEADY = ("winners", "rejected", "reverted", "limits", "bound", "share_of_limit")
# Callers index arrays of these, so that they cannot grow.
FIXED_STRUCTS = ("tvmpack_tensor_info", "DLTensor")


def write_project(folder):
    """Variants, a size from the data, 16 bits, and an offload that is wrong for large numbers."""
    scale = model(
        "g (float[n,4] x) => (float[n,4] y) { [mix] p = MatMul(x, w) [skip] y = Add(p, x) }",
        w=normal(4, 4),
    )
    find = model("g (int32[3] v) => (int64[1,k] at) { s = Add(v, v)  at = NonZero(s) }")
    half = model("g (float16[2,4] h) => (float16[2,4] y) { y = Exp(h) }")
    text = model("g (float[2] x) => (string[2] y) { y = Cast<to=8>(x) }")
    onnx.save(text, folder / "text.onnx")
    call = "for (int i = 0; i < {out0.size}; i++) {out0}[i] = {in0}[i] + fminf({in1}[i], 100);"
    rule = {"match": "add", "dtypes": ["float32"], "call": call}
    variants = {"one": {"dims": {"n": 1}}, "some": {"dims": {"n": "1..8"}}}
    support.write_recipe(
        folder,
        {"scale": {"model": scale, "variants": variants}, "find": find, "half": half},
        name="demo",
        targets={"here": {"target": "llvm", "offload": ["adder"]}},
        offloads={"adder": {"headers": ["math.h"], "rules": [rule]}},
    )
    np.savez(folder / "in.npz", x=normal(1, 4))
    np.savez(folder / "half.npz", h=normal(2, 4).astype("float16"))
    np.savez(folder / "wrong.npz", x=np.full((1, 4), 1000, "float32"))


def facts(folder):
    write_project(folder)
    with inside(folder):
        found = {*command_line(), *outputs(), *variables()}
        found |= {*python_api("dist/here"), *c_api(Path("dist/here/demo.h").read_text())}
    return found


@contextlib.contextmanager
def inside(folder):
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def lost(released, current):
    """A key whose value was null is a fact without a type, and any type keeps that."""
    keys = {fact.rpartition(": ")[0] for fact in current}
    return sorted(set(released) - current - keys)


def command_line():
    group = typer.main.get_command(app)
    for name, each in {"": group, **group.commands}.items():
        head = f"tvmpack {name}".strip()
        arguments = [p for p in each.params if p.param_type_name == "argument"]
        options = [p for p in each.params if p not in arguments]
        needed = [p.opts[0] for p in options if p.required]
        yield f"{head}: needs {sum(p.required for p in arguments)} arguments and {needed}"
        for position, argument in enumerate(arguments):
            yield f"{head}: takes argument {position + 1}{' and more' * (argument.nargs < 0)}"
        for option in options:
            for spelling in (*option.opts, *option.secondary_opts):
                yield f"{head} {spelling}: {'is a flag' if option.is_flag else 'takes a value'}"
                if option.multiple:
                    yield f"{head} {spelling}: may be repeated"
                if option.default:
                    default = getattr(option.default, "value", option.default)
                    yield f"{head} {spelling}: is {default} by default"
                if isinstance(option.default, enum.Enum):
                    yield from (
                        f"{head} {spelling}: may be {c.value}" for c in type(option.default)
                    )


def outputs():
    for name, line in COMMANDS.items():
        code, printed, _ = command(*line.split(), "--json")
        yield f"exit code of {name}: {code}"
        if name == "schema":
            yield from recipe_keys("recipe", schema := json.loads(printed), schema["$defs"])
        elif printed:
            Path(f"{name}.json").write_text(printed)
            yield from json_keys(f"JSON of {name} ", json.loads(printed))
    yield from json_keys("JSON of an error ", json.loads(support.cli("list", "--json").stdout))
    for path in Path("dist/here").iterdir():
        yield f"a bundle has {path.name}"
    for name in ("manifest", "one.graph"):
        yield from json_keys(
            f"{name}.json ", json.loads(Path(f"dist/here/{name}.json").read_text())
        )
    for preset in (ROOT / "toolchains").glob("*.yaml"):
        yield f"preset {preset.stem}"


def json_keys(path, value):
    kinds = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
    yield path.strip() + ("" if value is None else f": {kinds.get(type(value), 'object')}")
    if isinstance(value, dict):
        for key, item in value.items():
            # The project's own names, and what its compiler chose, are no part of the format.
            own = key in OWN_NAMES or not re.fullmatch(r"[a-z_0-9]+", key)
            yield from json_keys(f"{path}.{'*' if own else key}", None if key in UNSTEADY else item)
    elif isinstance(value, list):
        for item in value:
            yield from json_keys(f"{path}[]", item)


def recipe_keys(path, schema, definitions):
    if "$ref" in schema:
        yield from recipe_keys(path, definitions[schema["$ref"].rpartition("/")[2]], definitions)
    for choice in schema.get("anyOf", ()):
        yield from recipe_keys(path, choice, definitions)
    kinds = schema.get("type", [])
    for kind in schema.get("enum") or ([kinds] if isinstance(kinds, str) else kinds):
        yield f"{path}: may be {json.dumps(kind) if 'enum' in schema else kind}"
    if isinstance(schema.get("default"), str | int):
        yield f"{path}: is {json.dumps(schema['default'])} by default"
    if "properties" in schema:
        yield f"{path}: needs {sorted(schema.get('required', []))}"
    inner = {f".{key}": value for key, value in schema.get("properties", {}).items()}
    inner |= {".*": schema.get("additionalProperties"), "[]": schema.get("items")}
    for step, value in inner.items():
        if isinstance(value, dict):
            yield from recipe_keys(path + step, value, definitions)


def variables():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    for path in Path(tvmpack.__file__).parent.rglob("*"):
        if path.suffix in (".py", ".c", ".h"):
            for name in re.findall(r'"(TVMPACK_[A-Z_]+)"', path.read_text()):
                if name in manual:
                    yield f"variable {name}"


def python_api(bundle):
    for name in tvmpack.__all__:
        yield from python_member(f"tvmpack.{name}", getattr(tvmpack, name))
    for name, value in vars(offload).items():
        if getattr(value, "__module__", None) == offload.__name__ and not name.startswith("_"):
            yield from python_member(f"tvmpack.offload.{name}", value)
            for member, method in vars(value).items():
                if inspect.isfunction(method) and not member.startswith("_"):
                    yield from python_member(f"tvmpack.offload.{name}.{member}", method)
    yield f"Python: plugins' entry points are in {offload.ENTRY_POINTS}"
    with tvmpack.load(bundle) as library:
        signature = library.signatures["one"]
        owners = {
            "Bundle": library.bundle,
            "Library": library,
            "Function": library["scale"],
            "Signature": signature,
            "TensorInfo": signature.inputs[0],
            "OpenclLibrary": OpenclLibrary,
            "OpenclTensor": OpenclTensor,
            "TvmpackError": tvmpack.TvmpackError(""),
        }
        for owner, names in MEMBERS.items():
            for name in names.split():
                if hasattr(owners[owner], name):
                    yield from python_member(f"{owner}.{name}", getattr(owners[owner], name))


def python_member(name, value):
    head = f"Python {name}"
    yield head
    if isinstance(value, type) and issubclass(value, Exception):
        yield from (f"{head}: is a {base.__name__}" for base in value.__mro__[1:-3])
        if hasattr(value, "exit_code"):
            yield f"{head}: has exit code {value.exit_code}"
    elif inspect.isroutine(value) or (isinstance(value, type) and dataclasses.is_dataclass(value)):
        parameters = [p for p in inspect.signature(value).parameters.values() if p.name != "self"]
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        yield f"{head}: needs {[p.name for p in named if p.default is p.empty]}"
        for position, p in enumerate(parameters):
            place = f"argument {position + 1}" if p.kind < p.VAR_POSITIONAL else p.kind.description
            default = "" if p.default is p.empty else f"={p.default!r}"
            yield f"{head}: takes {p.name * (p in named)}{default} as {place}".replace("  ", " ")


def c_api(header):
    opencl = Path(tvmpack.__file__).with_name("runtime") / "opencl/api.h.in"
    text = header + opencl.read_text().replace("@name@", "demo")
    text = " ".join(re.sub(r"/\*.*?\*/|^#[^\n]*", "", text, flags=re.DOTALL | re.MULTILINE).split())
    for constant in re.findall(r"\w+ = \d+", text):
        yield f"C {constant}"
    for body, name in re.findall(r"typedef struct (?:\w+ )?\{(.*?)\} (\w+);", text):
        fields = [field.strip() for field in body.split(";")[:-1]]
        yield from (f"C {name}: field {n + 1} is {field}" for n, field in enumerate(fields))
        if name in FIXED_STRUCTS:
            yield f"C {name}: has {len(fields)} fields"
    for head, parameters in re.findall(r"(?<=[;{}] )(\w[\w *]*(?:\(\*\w+\))?)\(([^()]*)\);", text):
        types = [re.sub(r"(?<=[ *])\w+$", "", p.strip()).strip() for p in parameters.split(",")]
        yield f"C {head}({', '.join(types)})"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        known = set(RELEASED.read_text().splitlines()) | facts(Path(scratch))
    typed = {fact.rpartition(": ")[0] for fact in known}
    RELEASED.write_text("".join(f"{fact}\n" for fact in sorted(known - typed)))
