"""Count how ONNX's node cases end in tvmpack and in ONNX Runtime, with the same harness."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

import onnx
import yaml

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import node_cases
import support
from node_cases import Case, Outcome
from support import onnxruntime


def through_onnx_runtime(case: Case) -> Outcome:
    """It refuses a case by not loading it, or by having no NumPy type for a tensor."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = onnxruntime.InferenceSession(case.model.SerializeToString(), options)
    except Exception as error:
        return Outcome("refused", str(error))
    try:
        results = session.run(None, case.inputs)
    except Exception as error:
        return Outcome("refused" if "numpy" in str(error).lower() else "crashed", str(error))
    return case.judge(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", action="store_true", help="rewrite the tests' list of refusals")
    parser.add_argument("--light", action="store_true", help="run ONNX's nine whole networks")
    options = parser.parse_args()
    update = options.update and not options.light
    cases = list(node_cases.light_cases()) if options.light else node_cases.all_cases()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        ours = node_cases.through_tvmpack(
            cases, folder, lambda functions: support.build(folder, functions)["native"]
        )
    if options.light:
        for name, outcome in ours.items():
            print(f"{name}: {outcome.ending} {outcome.reason}")
        sys.exit(any(outcome.ending != "passed" for outcome in ours.values()))
    theirs = {case.name: through_onnx_runtime(case) for case in cases}
    print(f"onnx {onnx.__version__}, ONNX Runtime {onnxruntime.__version__}\n")
    print("| runtime | cases | count | " + " | ".join(node_cases.ENDINGS) + " |")
    print("| --- " * 7 + "|")
    for runtime, outcomes in (("tvmpack", ours), ("ONNX Runtime", theirs)):
        print(*node_cases.table_rows(runtime, cases, outcomes), sep="\n")
    for runtime, outcomes in (("tvmpack", ours), ("ONNX Runtime", theirs)):
        for ending in ("wrong", "crashed"):
            if names := [name for name, outcome in outcomes.items() if outcome.ending == ending]:
                print(f"\n{runtime}, {ending}: {', '.join(names)}")
    if update:
        heading = (
            "# ONNX's node cases that are refused, by reason. See benchmarks/conformance.py.\n"
        )
        text = yaml.safe_dump(node_cases.refusals(ours), default_flow_style=None, width=90)
        node_cases.REFUSALS.write_text(heading + text)


if __name__ == "__main__":
    main()
