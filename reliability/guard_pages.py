"""Run each kernel with every tensor, weight and scratch block between guard pages.

Each call is made with its blocks at the ends of their pages and at the starts, and with its work
cut in different ways. The results must be the same bits each time, and close to ONNX Runtime's.
"""

import os
import random
import shlex
from contextlib import contextmanager, nullcontext, suppress
from unittest import mock

import harness
import numpy as np
import support
from guarded_models import GROUPS, resized
from onnx.reference import ReferenceEvaluator

import tvmpack
from tvmpack import dims
from tvmpack.dtypes import itemsize
from tvmpack.emit import c_text, source
from tvmpack.runners import open_library

TARGETS = {
    "native": "llvm -mcpu=native",
    "sse": "llvm -mcpu=x86-64",
    "avx512": "llvm -mcpu=sapphirerapids",
    "avxvnni": "llvm -mcpu=alderlake",
    "cortex-a53": "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a53",
    "neoverse-v1": "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-v1",
    "armv7": "llvm -mtriple=armv7a-linux-gnueabihf -mattr=+neon",
    "riscv": "llvm -mtriple=riscv64-linux-gnu -mattr=+v",
}
# A recipe's Python runs in the compiler's process, which this makes choose at random.
RANDOM_CHOICES = """
import random
from tvm import te
from tvmpack.compiler.choices import Choices, spelling

pick, chance = Choices.pick, random.Random({seed})

def pick_at_random(self, name, default, options):
    options = [default, *options]
    self.wanted = {{name: spelling(chance.choice(options)), **self.wanted}}
    return pick(self, name, default, options)

Choices.pick = pick_at_random

def copy():
    x = te.placeholder((1,), name="x")
    return [x, te.compute((1,), lambda i: x[i])]
"""


@contextmanager
def guarding():
    """Libraries that are built within it call their kernels through c/guarded.c."""
    launch, source_text = source._Writer._launch, source.source_text

    def guarded_launch(writer, call, pointers, symbols):
        text = launch(writer, call, pointers, symbols)
        if writer.program.kernels[call.kernel].foreign:
            return text
        assert text.startswith("tp_launch(")
        sizes = [*(dims.product(t.shape) * itemsize(t.dtype) for t in call.tensors), call.scratch]
        listed = c_text.array("int64_t", (c_text.size(size, symbols) for size in sizes))
        outputs = writer.program.kernels[call.kernel].outputs
        return f"guarded{text[2:-1]}, {len(call.tensors)}, {outputs}, {listed})"

    def guarded_text(*arguments, **options):
        return source_text(*arguments, **options) + f'#include "{harness.C_FOLDER}/guarded.c"\n'

    with (
        mock.patch.object(source._Writer, "_launch", guarded_launch),
        mock.patch.object(source, "source_text", guarded_text),
    ):
        yield


def build(folder, cases, target, choices=None):
    """`choices` is a seed, or None for the schedules' own."""
    functions = {name: case.settings for name, case in cases.items()}
    if choices is not None:
        (folder / "choices.py").write_text(RANDOM_CHOICES.format(seed=choices))
        functions = {"choose": {"python": "choices.py:copy"}, **functions}
    flags = ["-O0", "-fno-sanitize=undefined", "-include", str(harness.C_FOLDER / "guarded.h")]
    keys = {"targets": {"t": {"target": target, "toolchain": "guarded"}}}
    recipe = support.write_recipe(
        folder, functions, toolchains={"guarded": {"cflags": flags}}, **keys
    )
    # The cache knows nothing of these changes, and must not keep them.
    with guarding():
        return tvmpack.build(recipe, cache=False)["t"]


def results(bundle, calls, parts, runner):
    """For each call, its outputs, or the error of a call that the model does not allow."""
    found = []
    environment = mock.patch.dict(os.environ, GUARD_PARTS=str(parts))
    with environment, open_library(bundle, 1, runner) as library:
        for name, feed in calls:
            try:
                found.append(support.as_list(library[name](feed)))
            except tvmpack.TvmpackError as error:
                found.append(error)
    return found


def judge(case, feed, outcomes):
    is_own = any(feed is own for own in case.feeds)
    for outcome in outcomes:
        assert not isinstance(outcome, tvmpack.BundleError), outcome.message
    if isinstance(outcomes[0], tvmpack.ArgumentError):
        assert not is_own, outcomes[0].message
        return
    assert len({tuple(y.tobytes() for y in outputs) for outputs in outcomes}) == 1, "results vary"
    expected = []
    if case.tolerance is not None and all(np.size(x) for x in feed.values()):
        # Sizes that we allow may be more than the reference does.
        with nullcontext() if is_own else suppress(Exception):
            model = case.settings["model"]
            expected = (
                ReferenceEvaluator(model).run(None, feed)
                if case.by_numpy
                else support.reference(model, feed)
            )
    for ours, theirs in zip(outcomes[0], expected, strict=False):
        support.assert_close(ours, theirs, case.tolerance)


def check(bundle, cases, seed, sizes, runner=()):
    """With `sizes` more for each case that has open dimensions. Returns the count of calls."""
    chance = random.Random(seed)
    calls = [
        (name, feed)
        for name, case in cases.items()
        for feed in [*case.feeds, *resized(case, chance, sizes)]
    ]
    cuts = [1, chance.choice([2, 4, 6, 16]), chance.choice([3, 5, 7, 13])]
    wrong = []
    found = [results(bundle, calls, parts, runner) for parts in cuts]
    for (name, feed), *outcomes in zip(calls, *found, strict=True):
        try:
            judge(cases[name], feed, outcomes)
        except AssertionError as error:
            wrong.append(f"{name} {[np.shape(x) for x in feed.values()]}: {str(error)[:300]}")
    assert not wrong, "\n".join(wrong[:40])
    return len(calls) * len(cuts)


def run(folder, groups, targets, choices, seed, sizes, runner):
    for target in targets:
        for group in groups:
            cases = GROUPS[group](random.Random(seed))
            for kind in choices:
                bundle = build(folder, cases, TARGETS[target], seed if kind == "random" else None)
                calls = check(bundle, cases, seed, sizes, shlex.split(runner))
                counts = f"{len(cases)} models, {bundle.manifest['kernels']} kernels, {calls} calls"
                yield f"{target}, {group}, {kind} choices: {counts}"


if __name__ == "__main__":
    lists = {"groups": list(GROUPS), "choices": ["default", "random"]}
    targets = harness.Some(["native", "sse"], list(TARGETS))
    harness.main(__doc__, run, **lists, targets=targets, seed=1, sizes=12, runner="")
