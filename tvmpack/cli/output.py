"""Results go to stdout; progress and messages go to stderr, plain when it is no terminal."""

from __future__ import annotations

import io
import json
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from itertools import zip_longest
from typing import Any, TextIO

from tvmpack.errors import TvmpackError

# Controls, the marks that turn the direction of text, line separators, and halves of characters.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


_UNLIMITED = 1000  # columns, where there is no terminal


def printable(text: str) -> str:
    """Names come from models, and must not be able to steer the terminal."""
    return _UNPRINTABLE.sub(lambda m: ascii(m[0])[1:-1], text)


def one_line(text: str) -> str:
    """Nor may a name pass for a line of ours."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def note(text: str) -> None:
    """Its later lines are indented, so that none passes for a message of its own."""
    text = re.sub(r"\n(?!  )", "\n  ", printable(text))
    # One write, so that the lines of targets that build at once do not mix.
    print(f"{text}\n", end="", file=sys.stderr, flush=True)


def print_lines(*lines: str) -> None:
    print("\n".join(map(one_line, lines)))


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2))


def print_error(error: TvmpackError) -> None:
    # It may stand before or after the command, and errors outlive the parser's context.
    if "--debug" in sys.argv:
        trace = error.trace or "".join(traceback.format_exception(error))
        print(printable(trace), file=sys.stderr)
    note(f"error: {error}")


def distinct(failures: dict[str, TvmpackError]) -> list[TvmpackError]:
    """A mistake in a model fails every target in the same way, and is worth saying once."""
    return list({str(error): error for error in failures.values()}.values())


def shortened(path: str | os.PathLike[str]) -> str:
    return min(os.path.relpath(path), os.fspath(path), key=len)


class _Recording(io.StringIO):
    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream = stream

    def isatty(self) -> bool:
        return self._stream.isatty()

    def write(self, text: str) -> int:
        self._stream.write(text)
        return super().write(text)


def recorded() -> AbstractContextManager[io.StringIO]:
    """Keeps a copy of what is printed to stdout."""
    return redirect_stdout(_Recording(sys.stdout))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """A heading that starts with ">" aligns its column to the right."""
    lines = [[heading.lstrip(">") for heading in headings]]
    lines += [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip_longest(*lines, fillvalue="")]
    is_simple = all(c.isascii() and c.isprintable() and c == c.rstrip() for v in lines for c in v)
    if is_simple and not sys.stdout.isatty() and sum(widths) + 2 * len(widths) < _UNLIMITED:
        # Rich would print the same, and takes as long to import as a cached model to copy.
        for line in lines:
            cells = zip_longest(line, headings, widths, fillvalue="")
            print(*(f"{c:{'>' if '>' in h else '<'}{w}}" for c, h, w in cells), sep="  ")
        return
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for heading, text in zip(headings, lines[0], strict=True):
        table.add_column(text, justify="right" if ">" in heading else "left", overflow="fold")
    for line in lines[1:]:
        table.add_row(*line)
    width = None if sys.stdout.isatty() else _UNLIMITED
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def size_text(count: int) -> str:
    if count < 1000:
        return f"{count} B"
    return f"{count / 1e3:.1f} kB" if count < 1e6 else f"{count / 1e6:.1f} MB"


def shapes_text(shapes: dict[str, list[int]]) -> str:
    return ", ".join(f"{name}{shape}" for name, shape in shapes.items())


@contextmanager
def progress() -> Iterator[Callable[[str, str], None]]:
    """Gives a function that takes a target's name and its current step."""
    if not sys.stderr.isatty():
        yield lambda target, step: note(f"{target}: {step}")
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=Console(stderr=True), transient=True) as display:
        tasks: dict[str, TaskID] = {}

        def update(target: str, step: str) -> None:
            if target not in tasks:
                tasks[target] = display.add_task("", total=1)
            text = one_line(f"{target}: {step}")
            display.update(tasks[target], description=text, completed=step == "done")

        yield update
