"""ONNX's own node tests, through the real pipeline: each case is right, or refused by name."""

import re

import node_cases
import support
from microsoft_cases import CASES as MICROSOFT_CASES

from tvmpack.compiler.frontends.onnx.operators import CONVERTERS

MANUAL = (support.ROOT / "docs" / "operators.md").read_text()


def test_every_case_is_right_or_refused(tmp_path):
    check_node_cases(tmp_path, lambda functions: support.build(tmp_path, functions)["native"])


def check_node_cases(tmp_path, build):
    cases = node_cases.all_cases()
    outcomes = node_cases.through_tvmpack(cases, tmp_path, build)
    failed = [f"{n}: {o.reason}" for n, o in outcomes.items() if o.ending in ("wrong", "crashed")]
    assert not failed, "\n".join(failed)
    if not node_cases.IS_LISTED_RELEASE:
        assert sum(outcome.ending == "passed" for outcome in outcomes.values()) >= 1100
        return
    remedy = "If that is meant, run benchmarks/conformance.py --update."
    assert node_cases.refusals(outcomes) == node_cases.listed_refusals(), remedy
    for row in node_cases.table_rows("tvmpack", cases, outcomes):
        assert row in MANUAL, remedy
    seen = {op for case in cases if outcomes[case.name].ending == "passed" for op in case.operators}
    assert seen == set(CONVERTERS) - {case.operator for case in MICROSOFT_CASES.values()}


def test_the_manual_lists_exactly_the_operators_that_there_are():
    table = MANUAL.partition("| family | operators |")[2].partition("\n\n")[0]
    listed = set()
    for row in table.splitlines()[2:]:
        _, family, names, _ = row.split("|")
        domain = "com.microsoft." if family.strip() == "com.microsoft" else ""
        listed |= {domain + name for name in re.findall(r"`(\w+)`", names)}
    assert listed == set(CONVERTERS)
    assert f"{len(listed)} ONNX operators" in (support.ROOT / "README.md").read_text()
