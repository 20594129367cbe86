"""What is past a limit is refused under a cap on memory and time; what is within one builds."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import oversized
import pytest
from oversized import FUNCTION, graph, listed
from support import assert_close, build, normal, reference

import tvmpack
from tvmpack import limits
from tvmpack.compiler.frontends import import_entry
from tvmpack.errors import CompileError, InputError
from tvmpack.recipe import load_jobs


@pytest.fixture(scope="module")
def capped():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:

        def call(*arguments):
            pool.submit(oversized.cap).result()
            return pool.submit(*arguments).result(timeout=600)

        yield call


def refusal(recipe):
    try:
        import_entry(load_jobs(recipe)[0].entries[0])
    except (InputError, CompileError) as error:
        return str(error)
    return "it was accepted"


@pytest.mark.parametrize("name", oversized.CASES)
def test_past_a_limit(name, capped, tmp_path):
    assert oversized.CASES[name][1] in capped(refusal, oversized.written(name, tmp_path))


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        (f"{FUNCTION}targets: {{{listed('t{}: {{target: llvm}}', 256)}}}", (256, 1)),
        (f"functions: {{f: {{model: m.onnx, variants: {{{listed('v{}', 4096)}}}}}}}", (1, 4096)),
    ],
    ids=["targets", "entries"],
)
def test_a_recipe_at_a_limit(tmp_path, text, counts):
    (tmp_path / "recipe.yaml").write_text(text)
    jobs = load_jobs(tmp_path / "recipe.yaml", need_sources=False)
    assert (len(jobs), len(jobs[0].entries)) == counts


def nested_loops(depth, level=0):
    if level == depth:
        return f"r{level} = Add(a{level}, one)"
    inner = level + 1
    return f"""r{level} = Loop(turns, , a{level}) <body = b (int64 i{level}, bool c{level},
        float[1] a{inner}) => (bool d{level}, float[1] r{inner}) {{
        d{level} = Identity(c{level})  {nested_loops(depth, inner)} }}>"""


def test_what_would_grow_without_end_is_left_to_the_run(tmp_path):
    squares = " ".join(f"t{i} = Sub(s{i}, one)  s{i + 1} = Mul(t{i}, t{i})" for i in range(40))
    one = np.float32([1])
    models = {
        "squares": graph(f"s0 = Shape(x) {squares} y = Cast <to = 1> (s40)", "float[n] x", one=[1]),
        "loops": graph(
            f"{nested_loops(2)}  y = Add(r0, x)", "float[2] x", turns=500, a0=one, one=one
        ),
    }
    library = tvmpack.load(build(tmp_path, models)["native"])
    x = normal(2)
    assert_close(library["squares"](x), reference(models["squares"], {"x": x})[0])
    assert_close(library["loops"](x), x + 250_001)


def test_constants_beyond_the_room_for_them_are_not_computed(tmp_path, monkeypatch):
    recipe = oversized.written("doubled constants", tmp_path)
    steps = "a = ConstantOfShape(s)  b = Neg(a)  c = Neg(b)  y = Neg(c)"
    (tmp_path / "m.onnx").write_bytes(graph(steps, s=[10_000]).SerializeToString())
    [entry] = load_jobs(recipe)[0].entries
    assert len(import_entry(entry).steps) == 1
    monkeypatch.setattr(limits, "SPARE_BYTES", 80_000)
    assert len(import_entry(entry).steps) == 3


def test_the_nodes_of_unrolled_loops_count(tmp_path, monkeypatch):
    recipe, one = oversized.written("doubled constants", tmp_path), np.float32([1])
    loops = graph(f"{nested_loops(1)}  y = Add(r0, x)", turns=50, a0=one, one=one)
    (tmp_path / "m.onnx").write_bytes(loops.SerializeToString())
    monkeypatch.setattr(limits, "NODES", 100)
    assert "unrolls to more than 100 nodes" in refusal(recipe)
