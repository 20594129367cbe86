"""YAML's syntax as recipes use it, and what to tell someone who has got it wrong."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

import yaml

from tvmpack import limits

PLAIN = "!plain"  # the tag of a scalar that has neither quotes nor a tag
MERGE = "tag:yaml.org,2002:merge"
# A merge nests the text, but not the data.
_MOST_NESTING = 3 * limits.RECIPE_DEPTH


class TooLarge(yaml.MarkedYAMLError):
    pass


class _Loader(yaml.SafeLoader):
    _depth = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """PyYAML would give the types of YAML 1.1."""
        if kind is yaml.ScalarNode and implicit[0]:
            return MERGE if value == "<<" else PLAIN
        return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]

    def fetch_key(self) -> None:
        """A "?" that no key follows is an open dimension, as in [?, 3]."""
        reader: Any = self
        ahead = 1
        while reader.peek(ahead) == " ":
            ahead += 1
        if reader.peek(ahead) not in ",]}#\n\0":
            super().fetch_key()
            return
        start = reader.get_mark()
        reader.forward()
        reader.allow_simple_key = False
        reader.tokens.append(yaml.ScalarToken("?", True, start, reader.get_mark()))

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > _MOST_NESTING:
            raise TooLarge(problem_mark=self.get_mark())
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


def _count_values(text: str) -> None:
    """With libyaml, since PyYAML's own parser needs seconds to get as far as the limit."""
    if len(text) <= limits.RECIPE_VALUES or not yaml.__with_libyaml__:
        return
    # For each open collection: 1 in a list, and a half in a mapping, where keys are no values.
    weights, values = [1.0], 0.0
    with suppress(yaml.reader.ReaderError, yaml.scanner.ScannerError, yaml.parser.ParserError):
        for event in yaml.parse(text, yaml.CSafeLoader):
            values += weights[-1] * isinstance(event, yaml.NodeEvent)
            if isinstance(event, yaml.CollectionStartEvent):
                weights.append(0.5 if isinstance(event, yaml.MappingStartEvent) else 1)
            elif isinstance(event, yaml.CollectionEndEvent):
                weights.pop()
            if values > limits.RECIPE_VALUES or len(weights) > _MOST_NESTING:
                mark: Any = event.start_mark
                raise TooLarge(problem_mark=mark)


def compose(text: str) -> yaml.Node | None:
    """Raises MarkedYAMLError."""
    _count_values(text)
    try:
        loader = _Loader(text)
    except yaml.reader.ReaderError as error:
        mark: Any = yaml.Mark("", 0, text.count("\n", 0, error.position), 0, None, 0)
        problem = f"it has the control character U+{error.character:04X}"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark) from None
    try:
        return loader.get_single_node()
    except (ValueError, OverflowError):  # of a number in an escape or a directive
        mark = loader.get_mark()
        raise yaml.MarkedYAMLError(problem="an escape is too large", problem_mark=mark) from None


def remedy(problem: str, line: str) -> str:
    """`line` is the text at which PyYAML had the problem."""
    if line.lstrip().startswith("```"):
        return "Remove the lines with ```, which belong to Markdown."
    if "control character" in problem:
        return "Remove it."
    if "escape" in problem:
        return "Between double quotes, \\ starts an escape. Write paths with /, or in '…'."
    if "undefined alias" in problem:
        return "Define it with & on an earlier line, or put quotes around a value that has a *."
    if "duplicate anchor" in problem:
        return "Give each anchor a name of its own."
    if "another document" in problem:
        return 'A recipe is one document. Remove the "---" between its parts.'
    if "\t" in line:
        return "YAML does not allow tabs there: use spaces."
    if unseen := re.search("[\u200b-\u200f\u2060\ufeff]", line):
        return f"The line has the invisible character U+{ord(unseen[0]):04X}. Remove it."
    if re.search(r"\$\{|\?|\{name\}|\{entry\}", line):
        return 'Put quotes around a value with braces or "?" in it.'
    if re.search(r"[:\[,] *[*%@`]", line):
        return "Put quotes around a value that starts with *, % or @."
    return "Check the indentation and the brackets, here and on the line before."
