"""Checks that the emulated GPU, a real one and OpenCL share: of fusion, and of tuning's options."""

import json

import numpy as np
import support
from cuda_cases import CASES, narrowed, sizes
from kernel_cases import attention

import tvmpack

BOUNDED = attention("n", "m", 2, 8, sizes("nm", (2, 1), (1, 17), (1, 129)))
FUSED = {
    "bounded": {"model": BOUNDED.model, "dims": {"m": "0..130"}},
    "half": narrowed(CASES["long_attention"], "float16")[0].model,
    "open": BOUNDED.model,
    "projections": CASES["projections"].model,
}


def check_fusion(bundle):
    library, entries = tvmpack.load(bundle), bundle.manifest["entries"]
    counts = {name: len(entry["calls"]) for name, entry in entries.items()}
    assert counts == {"bounded": 1, "half": 1, "open": 3, "projections": 4}
    masked = {name: x.copy() for name, x in BOUNDED.feeds[-1].items()}
    masked["mask"][..., 100:] = -np.inf
    # An infinite score of a masked key's sign, and an infinite value.
    extreme = {name: np.abs(x) for name, x in BOUNDED.feeds[1].items()}
    extreme["k"][0, 3, 1], extreme["v"][0, 5, 2] = -np.inf, np.inf
    for feed in (*BOUNDED.feeds, masked, extreme):
        support.assert_close(library["bounded"](feed), support.reference(BOUNDED.model, feed)[0])
    assert (
        library["bounded"](
            {n: x[..., :0] if n == "mask" else x[:, :0] for n, x in masked.items()}
        ).size
        == 0
    )
    half, twin = narrowed(CASES["long_attention"], "float16")
    wide = {name: x.astype("float32") for name, x in half.feeds[0].items()}
    result = library["half"](half.feeds[0]).astype("float32")
    support.assert_close(result, support.reference(twin, wide)[0], 3e-3)


def tune(folder, *options, env=None):
    """The recipe's one target. No candidate may be wrong, and the records must build."""
    settings = ["--set", "tuning=records.tuning", "--json"]
    result = support.cli("tune", "recipe.yaml", *settings, *options, cwd=folder, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "rejected" not in result.stderr, result.stderr
    (outcome,) = json.loads(result.stdout)["targets"].values()
    assert outcome["candidates"] > 0
    return outcome
