"""A function as a PyTorch operator, which torch.compile keeps in its graph."""

import numpy as np
import pytest
import support
import torch

import tvmpack

W = support.normal(4, 3)
TWO_RESULTS = """g (float[n,4] x, float[m,3] z) => (float[n,3] y, float[k,3] joined) {
    y = MatMul(x, w)  joined = Concat<axis=0>(y, z, z) }"""


@pytest.fixture(scope="module")
def operator(tmp_path_factory):
    variants = {"f_any": {}, "f_two": {"dims": {"n": 2}}}
    functions = {"f": {"model": support.model(TWO_RESULTS, w=W), "variants": variants}}
    folder = tmp_path_factory.mktemp("operator")
    bundle = support.build(folder, functions, targets={"cpu": {"target": "llvm"}})["cpu"]
    return tvmpack.load(bundle)["f"].torch_op()


def test_one_compilation_serves_all_sizes(operator):
    def around(x, z):
        y, joined = operator(x * 2, z)
        return y + 1, joined.reshape(joined.shape[0] * 3)

    compiled = torch.compile(around, backend="aot_eager", fullgraph=True, dynamic=True)
    for turn, (n, m) in enumerate([(5, 7), (9, 6), (40, 11), (2, 5)]):
        x, z = support.normal(n, 4), support.normal(m, 3)
        # Only the size that has a variant of its own may need another graph.
        with torch.compiler.set_stance("fail_on_recompile" if turn in (1, 2) else "default"):
            y, joined = compiled(torch.from_numpy(x), torch.from_numpy(z))
        support.assert_close(y.numpy(), 2 * x @ W + 1)
        support.assert_close(joined.numpy(), np.concatenate([2 * x @ W, z, z]).ravel())


def test_pytorch_finds_the_operator_and_its_shape_rule_consistent(operator):
    torch.library.opcheck(operator, (torch.randn(4, 6).T, torch.randn(5, 3)))


def test_inputs_that_fit_no_variant_are_named_while_tracing(operator):
    with (
        torch._subclasses.FakeTensorMode(),
        pytest.raises(tvmpack.ArgumentError, match=r"no variant of f fits .*\[3, 5\]"),
    ):
        operator(torch.empty(3, 5), torch.empty(2, 3))
