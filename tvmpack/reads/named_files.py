"""Native code opens files unseen, so any file that the user's code names counts as read."""

from __future__ import annotations

import ast
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

# How many folders' names may come before a file's, each in a string of its own.
_DEPTH = 2


def in_script(script: str, given: Collection[str]) -> Iterator[str]:
    """`given` are strings from outside it. A relative path starts at the current folder."""
    try:
        nodes = ast.walk(ast.parse(Path(script).read_bytes()))
    except (OSError, SyntaxError, ValueError):
        return
    texts = {*given, *strings_in([n.value for n in nodes if isinstance(n, ast.Constant)])}
    # The first slash may only join it to what comes before, as in f"{HERE}/weights.bin".
    names = {text.lstrip("/") for text in texts} - {"", "."}
    folder = os.path.dirname(script)
    paths = {os.path.join(folder, name) for name in names}
    paths |= texts if os.path.realpath(folder) != os.getcwd() else {*filter(os.path.isabs, texts)}
    for depth in range(_DEPTH + 1):
        yield from filter(os.path.isfile, paths)
        folders = [p for p in paths if depth < _DEPTH and p.strip("/") and os.path.isdir(p)]
        paths = {os.path.join(inner, name) for inner in folders for name in names}


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)
