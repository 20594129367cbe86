"""Results as JUnit XML, which CI systems show as tests."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from tvmpack import whole_file
from tvmpack.errors import TvmpackError

if TYPE_CHECKING:
    from tvmpack.verify.entries import Comparison, Verdict

_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Case(NamedTuple):
    suite: str
    name: str
    outcome: Literal["passed", "failure", "error", "skipped"]
    message: str


def write(path: Path, command: str, cases: Sequence[Case]) -> None:
    root = Element("testsuites", {"name": f"tvmpack {command}", **_counts(cases)})
    for name in dict.fromkeys(case.suite for case in cases):
        members = [case for case in cases if case.suite == name]
        suite = SubElement(root, "testsuite", {"name": _legal(name), **_counts(members)})
        seen: dict[str, int] = {}
        for case in members:
            # GitLab shows only the first of the cases that share a name.
            seen[case.name] = count = seen.get(case.name, 0) + 1
            label = _legal(case.name) + f" #{count}" * (count > 1)
            element = SubElement(suite, "testcase", classname=_legal(name), name=label)
            text = _legal(case.message)
            if case.outcome == "passed":
                SubElement(element, "system-out").text = text
            else:
                SubElement(element, case.outcome, message=text.partition("\n")[0]).text = text
    ElementTree.indent(root)
    with whole_file.writing(path) as file:
        file.write(ElementTree.tostring(root, "utf-8", xml_declaration=True) + b"\n")


@contextmanager
def reporting_errors(path: Path | None, command: str) -> Iterator[None]:
    """A command that stops early still leaves a report, and never that of an earlier run."""
    try:
        yield
    except Exception as error:
        if path:
            text = str(error) if isinstance(error, TvmpackError) else repr(error)
            write(path, command, [Case("tvmpack", command, "error", text)])
        raise


def verdict_cases(verdict: Verdict, fatal: Sequence[TvmpackError]) -> list[Case]:
    """`fatal` are the targets' errors that fail the command. The other targets were skipped."""
    cases = [_comparison_case(comparison) for comparison in verdict.comparisons]
    for item in verdict.not_checked:
        error = None if item.entry else verdict.errors.get(item.target)
        name = item.entry or "all entries"
        if error in fatal:
            cases.append(Case(item.target, name, "error", str(error)))
        else:
            cases.append(Case(item.target, name, "skipped", item.reason))
    for wrong in verdict.wrong_rules:
        text = f"its call is wrong where it computes {', '.join(wrong.nodes)}\n{wrong.where}"
        cases.append(Case(wrong.target, f"{wrong.entry}: {wrong.rule}", "failure", text))
    return cases


def _comparison_case(comparison: Comparison) -> Case:
    shapes = ", ".join(f"{name}{shape}" for name, shape in comparison.inputs.items())
    name = f"{comparison.entry}: {comparison.output} for {shapes or 'no inputs'}"
    if comparison.error is None:
        text = f"its shape, type or finite values differ from those of {comparison.reference}"
    else:
        text = f"error {comparison.error:.1e} against {comparison.reference}"
        text += f"; the limit is {comparison.tolerance:g}"
    return Case(comparison.target, name, "passed" if comparison.passed else "failure", text)


def _counts(cases: Sequence[Case]) -> dict[str, str]:
    outcomes = [case.outcome for case in cases]
    counts = {key: sum(o == outcome for o in outcomes) for key, outcome in _COUNTS.items()}
    return {key: str(count) for key, count in {"tests": len(cases), **counts}.items()}


def _legal(text: str) -> str:
    """XML cannot hold most control characters, even escaped."""
    return _NOT_IN_XML.sub(lambda match: ascii(match[0])[1:-1], text)
