"""Run the benchmarks, or those that are named, and print their tables as Markdown."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import bfloat_loops
import flow
import footprint
import inner_loops
import offload
import rebuild
import speed

BENCHMARKS = {
    "models": speed.whole_models,
    "bmm": speed.batch_matmul,
    "levels": speed.cpu_levels,
    "loops": inner_loops.share_of_peak,
    "bf16": bfloat_loops.gain,
    "flow": flow.algorithms,
    "offload": offload.call_cost,
    "start": footprint.start_up,
    "size": footprint.runtime_size,
    "build": footprint.build_time,
    "rebuild": rebuild.rebuilds,
    "cores": rebuild.cores,
    "same": rebuild.same_bytes,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(BENCHMARKS))
    names = list(dict.fromkeys(parser.parse_args().names or BENCHMARKS))
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            BENCHMARKS[name](Path(folder))


if __name__ == "__main__":
    main()
