"""Random graphs give ONNX Runtime's results, with and without fusion.

For a longer search: TVMPACK_TEST_BATCHES=50 pytest tests/test_random_graphs.py
"""

import os

import pytest
import support
from random_graphs import RandomGraph

import tvmpack

GRAPHS_PER_BATCH = 20


@pytest.mark.parametrize("batch", range(int(os.environ.get("TVMPACK_TEST_BATCHES", "3"))))
def test_random_graphs(batch, tmp_path):
    def build(models, opt_level):
        target = {"target": "llvm -mcpu=native", "opt_level": opt_level}
        return support.build(tmp_path, models, targets={"cpu": target})["cpu"]

    check_batch(batch, build)


def check_batch(batch, build):
    seeds = range(batch * GRAPHS_PER_BATCH, (batch + 1) * GRAPHS_PER_BATCH)
    graphs = {f"seed{seed}": RandomGraph(seed) for seed in seeds}
    models = {name: graph.model() for name, graph in graphs.items()}
    library = tvmpack.load(build(models, opt_level=0 if batch % 3 == 2 else 3), 3)
    wrong = []
    for name, graph in graphs.items():
        for size in (1, 6, 19):
            inputs = graph.inputs(size)
            expected = support.reference(models[name], inputs)
            try:
                for ours, theirs in zip(
                    support.as_list(library[name](inputs)), expected, strict=True
                ):
                    support.assert_close(ours, theirs, tolerance=1e-4)
            except AssertionError as error:
                wrong.append(f"{name} at size {size}: {str(error)[:300]}")
    assert not wrong, "\n".join(wrong)
