"""What the passes promise: which operators share a kernel, and how much memory a run needs."""

import json

import numpy as np
import pytest
import support
from classic_executor import GraphExecutor
from kernel_cases import CASES, case, separable
from support import normal

import tvmpack

BLOCK = case(
    """
    a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w)
    b = BatchNormalization(a, scale, bias, mean, variance)
    c = Relu(b)
    d = Conv(c, pointwise)
    e = Add(d, c)
    f = Relu(e)
    y = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(f)
    """,
    {"x": [1, 3, 18, 18]},
    w=normal(16, 3, 3, 3),
    pointwise=normal(16, 16, 1, 1),
    variance=np.abs(normal(16)) + 0.5,
    **{name: normal(16, seed=i) for i, name in enumerate(["scale", "bias", "mean"], 1)},
)
CHAIN = case(
    "t0 = Relu(x) " + " ".join(f"t{i + 1} = MatMul(t{i}, w)" for i in range(12)) + " y = Neg(t12)",
    {"x": [64, 32]},
    w=normal(32, 32, scale=0.2),
)
SHAPES = case(
    """
    s = Shape(x)  rows = Gather(s, zero)  twice = Mul(rows, two)
    new = Concat<axis=0>(twice, rest)  r = Reshape(x, new)
    k = Add(one, one)  y = Mul(r, k)
    """,
    {"x": ["n", 6]},
    [{"n": 5}],
    zero=[0],
    two=[2],
    rest=[-1],
    one=np.float32([1, 2, 3]),
)
FUSED = ["attention", "attention_symbolic", "layer_norm", "softmax", "gelu"]
# The tensor between its two convolutions is more than any CPU is taken to have of cache.
SEPARABLE = separable([1, 64, 72, 64], 24)
ALL = {"block": BLOCK, "chain": CHAIN, "shapes": SHAPES, "separable": SEPARABLE}
ALL |= {name: CASES[name] for name in [*FUSED, "inception"]}


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    targets = {f"level{n}": {"target": "llvm -mcpu=native", "opt_level": n} for n in (0, 3)}
    models = {name: each.model for name, each in ALL.items()}
    return support.build(tmp_path_factory.mktemp("passes"), models, targets=targets)


def graph(bundle, entry):
    return json.loads((bundle.path / f"{entry}.graph.json").read_text())


def operators_of_each_kernel(bundle, entry):
    nodes = filter(None, graph(bundle, entry)["metadata"]["source_nodes"])
    return [sorted(name.split("_")[0] for name in names) for names in nodes]


@pytest.mark.parametrize("level", ["level0", "level3"])
@pytest.mark.parametrize("name", ["block", "chain", "shapes", "separable"])
def test_results_are_right(bundles, level, name):
    (feed,) = ALL[name].feeds
    actual = tvmpack.load(bundles[level])[name](feed)
    support.assert_close(actual, *support.reference(ALL[name].model, feed))


def test_level_0_has_one_kernel_for_each_operator(bundles):
    expected = [[node.op_type] for node in BLOCK.model.graph.node]
    assert operators_of_each_kernel(bundles["level0"], "block") == expected


def test_batch_norm_residual_and_activation_join_their_convolution(bundles):
    kernels = operators_of_each_kernel(bundles["level3"], "block")
    assert ["BatchNormalization", "Conv", "Relu"] in kernels
    assert ["Add", "Conv", "Relu"] in kernels


def test_batch_norm_is_folded_into_the_weights(bundles):
    # The input, two sets of filters and one bias: no scale is left.
    assert len(graph(bundles["level3"], "block")["arg_nodes"]) == 4


@pytest.mark.parametrize("name", [*FUSED, "shapes"])
def test_it_is_one_kernel(bundles, name):
    assert len(bundles["level3"].manifest["entries"][name]["calls"]) == 1


def test_a_depthwise_convolution_joins_the_pointwise_one_after_it(bundles):
    assert ["Conv", "Conv", "Relu"] in operators_of_each_kernel(bundles["level3"], "separable")


def test_parts_of_a_concatenation_are_written_in_place(bundles):
    described = graph(bundles["level3"], "inception")
    storage = described["attrs"]["storage_id"][1]
    # Each writer but the first takes the whole from the one before it.
    chain = {
        node["inputs"][-1][0]: number
        for number, node in enumerate(described["nodes"])
        if node["inputs"] and storage[node["inputs"][-1][0]] == storage[number]
    }
    sources = described["metadata"]["source_nodes"]
    operators = [[name.split("_")[0] for name in sources[n]] for n in (min(chain), *chain.values())]
    assert operators == [["Conv", "Relu"], ["Conv"], ["MaxPool"], ["Concat"]]


def test_the_graph_of_such_writers_runs_node_by_node(bundles):
    bundle, (feed,) = bundles["level3"], ALL["inception"].feeds
    library, params = (bundle.path / bundle.manifest[part] for part in ("library", "params"))
    text = (bundle.path / "inception.graph.json").read_text()
    (actual,) = GraphExecutor(text, library, params.read_bytes()).run(feed)
    support.assert_close(actual, *support.reference(ALL["inception"].model, feed))


def test_a_chain_of_layers_alternates_between_two_slots(bundles):
    described = graph(bundles["level3"], "chain")
    storage = described["attrs"]["storage_id"][1]
    assert len(storage) >= 14
    assert len(set(storage)) == len(described["arg_nodes"]) + 1 + 2
