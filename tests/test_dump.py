"""`build --dump` writes each stage, and leaves the bundle as it would be."""

import layer_cases as cases
import pytest
from support import cli, contents, model, normal, write_recipe

LOOP = model(
    """g (float[4] x, int64 n) => (float[4] y) {
        [turns] y = Loop(n, , x) <body = b (int64 i, bool c, float[4] s) => (bool d, float[4] t) {
            d = Identity(c)
            [grow] t = Mul(s, w)
        }>
    }""",
    w=normal(4),
)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """It is built without a dump first, so that the cache has everything. An old dump is there."""
    folder = tmp_path_factory.mktemp("dump")
    targets = {
        "cpu": cases.CPU,
        "cl": {**cases.OPENCL, "offload": ["faulty"]},
    }
    functions = {"net": cases.POISONED, "loop": LOOP}
    write_recipe(
        folder, functions, targets=targets, toolchains=cases.TOOLCHAINS, offloads=cases.OFFLOADS
    )
    (folder / "stages/cl/graphs/gone").mkdir(parents=True)
    (folder / "stages/cl/dump.json").write_text('{"format_version": 1}')
    for arguments in (["--out", "plain"], ["--dump", "stages"]):
        done = cli("build", "recipe.yaml", *arguments, cwd=folder)
        assert done.returncode == 0 and "ends early" not in done.stderr, done.stderr
    return folder


def test_the_bundles_are_the_same(project):
    assert contents(project / "dist") == contents(project / "plain")


def test_the_graph_after_each_pass(project):
    graphs = {p.stem[3:]: p.read_text() for p in sorted(project.glob("stages/cpu/graphs/net/*"))}
    assert list(graphs)[:4] == ["imported", "choose_layouts", "inline_moves", "fuse_producers"]
    assert "[i0 < 4, i1 < 8] = sum(k0 < 8: %x[i0, k0] * %w[k0, i1])" in graphs["imported"]
    assert "# size (Abs)\n%b: float32[4, 8]" in graphs["imported"]
    assert "# first (MatMul), size (Abs)\n" in graphs["fuse_producers"]
    assert "packed as panels" in graphs["pack_weights"]
    assert "= offload faulty(%a)" in (project / "stages/cl/graphs/net/01-offload.txt").read_text()
    body = next(project.glob("stages/cpu/graphs/loop/*-body0-fuse_producers.txt")).read_text()
    assert "    for turns.steps - 1 < " in body and "        # grow (Mul)" in body


def test_each_kernel(project):
    (tir,) = project.glob("stages/cpu/kernels/*/matmul_abs_0.tir.py")
    assert "@T.prim_func" in tir.read_text()
    symbol = "recipe_kernel0_matmul_abs_0"
    assert f"@{symbol}(" in tir.with_name("matmul_abs_0.ll").read_text()
    assert f"{symbol}:" in tir.with_name("matmul_abs_0.s").read_text()
    library = (project / "dist/cl/librecipe.so").read_bytes()
    sources = list(project.glob("stages/cl/kernels/*.cl"))
    assert {"prelude.cl"} < {path.name for path in sources}
    assert all(path.stem.encode() in library for path in sources if path.stem != "prelude")


def test_only_a_dump_is_replaced(project):
    assert not (project / "stages/cl/graphs/gone").exists()
    arguments = ["build", "recipe.yaml", "--only", "cl", "--dump"]
    for folder, message in [("plain", "is not a dump"), ("dist", "is where a bundle goes")]:
        done = cli(*arguments, folder, cwd=project)
        assert done.returncode == 2 and message in done.stderr
