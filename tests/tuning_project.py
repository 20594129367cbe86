"""A project whose kernel has a known best option, and options that go wrong in every way."""

import json

from shipping import command

# The user's Python runs in the compiler's process, so it can give our schedule a choice of its own.
KERNELS = """
import os
from tvm import te, tirx
from tvmpack.compiler import c_printer, codegen
from tvmpack.compiler.choices import Choices
from tvmpack.compiler.schedules.cpu import schedule

def planted(body, machine, choices):
    function, scratch = schedule(body, machine, Choices())
    way = choices.pick("way", "slow", WAYS)
    if way == "unwritable":
        raise ValueError("no such schedule")
    if way == "fatal":
        os._exit(1)
    if way in ("crash", "hang"):
        call = tirx.call_extern("int32", "abort" if way == "crash" else "pause")
        return function.with_body(tirx.SeqStmt([function.body, tirx.Evaluate(call)])), scratch
    times = {"slow": 40, "middling": 10, "quick": 1, "lazy": 0}[way]
    turn, (zero, count) = tirx.Var("turn", "int32"), (tirx.const(n, "int32") for n in (0, times))
    loop = tirx.For(turn, zero, count, tirx.ForKind.SERIAL, function.body)
    return function.with_body(loop), scratch

def product(ways, columns):
    global WAYS
    WAYS, codegen.schedule, c_printer.schedule = ways, planted, planted
    rows, k = te.var("rows", "int64"), te.reduce_axis((0, 72))
    a, b = te.placeholder((rows, 72), name="a"), te.placeholder((72, columns), name="b")
    return [a, b, te.compute((rows, columns), lambda i, j: te.sum(a[i, k] * b[k, j], k), name="c")]
"""
RECIPE = """
name: planted
functions:
  product: {{python: "kernels.py:product", args: {{ways: {ways}, columns: {columns}}}}}
targets:
  cpu: {{target: "{target}"}}
tuning: planted.tuning
"""


def write_project(folder, ways=("middling", "quick"), target="llvm"):
    """Other `ways` get another shape, since the cache of kernels knows nothing of them."""
    folder.mkdir(exist_ok=True)
    (folder / "kernels.py").write_text(KERNELS)
    recipe = RECIPE.format(ways=list(ways), columns=8 * (len(ways) + 1), target=target)
    (folder / "recipe.yaml").write_text(recipe)
    return folder


def tuned(folder, *options, budget="2s"):
    """What the command says of the target, and its messages."""
    arguments = ["--budget", budget, "--threads", 1, "--json", *options]
    code, printed, messages = command("tune", folder / "recipe.yaml", *arguments)
    assert code == 0, messages
    return json.loads(printed)["targets"]["cpu"], messages


def recorded(folder):
    """The choices on each line."""
    lines = (folder / "planted.tuning").read_text().splitlines()
    return [line.partition("#")[0].split()[6:] for line in lines if line.startswith("v1 ")]
