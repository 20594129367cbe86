"""Commands and compilers' flags, as people write them. Mistakes raise ValueError."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator
from typing import Any

_BEFORE_A_PATH = r"-[ILB]|-i(?:system|quote|dirafter|nclude|sysroot)|--sysroot=?"
_QUOTED_OR_ESCAPED = re.compile(r"""'[^']*'?|"(?:\\.|[^"\\])*"?|(\\)[\w.]|\\.""", re.DOTALL)


def shell_words(text: str) -> list[str]:
    """A backslash before a letter stays, since it escapes nothing and belongs to a path."""
    # Flags that are pasted from a web page have no-break spaces between.
    text = text.replace("\xa0", " ")
    return shlex.split(_QUOTED_OR_ESCAPED.sub(lambda found: (found[1] or "") + found[0], text))


def compiler_flags(value: Any) -> Any:
    """From one string, or from a list."""
    words = shell_words(value) if isinstance(value, str) else value
    if not isinstance(words, list) or not all(
        isinstance(word, str | int | float) for word in words
    ):
        return words
    if any(isinstance(word, bool) for word in words):
        raise ValueError("true and false need quotes there")
    words = list(map(str, words))
    words = words if isinstance(value, str) else list(_apart(words))
    for word, following in zip(words, [*words[1:], ""], strict=False):
        _check(word, following)
    return [_with_path(before, word) for before, word in zip(["", *words], words, strict=False)]


def _apart(items: list[str]) -> Iterator[str]:
    """An item may be several flags, unless it is for an option such as -Xcompiler to pass on."""
    for before, item in zip(["", *items], items, strict=False):
        is_several = re.match(rf"(?:{_BEFORE_A_PATH}|-[DUl]) |-\S+( +--?[A-Za-z]\S*)+$", item)
        is_passed_on = re.fullmatch(r"-X\w+|--\w+-options", before) or re.match(r"-X\w+=", item)
        if not is_several or is_passed_on or re.search("[\"']", item):
            yield item
        elif re.search(r" --?[A-Za-z]", item):
            yield from shell_words(item)
        else:
            yield from item.split(maxsplit=1)


def _check(word: str, following: str) -> None:
    if re.fullmatch("-W[lpa]", word):
        raise ValueError(f'inside […] a comma ends a flag, so write "{word},{following}" in quotes')
    if re.match("[\u2010-\u2015\u2212]", word):
        raise ValueError(f'"{word}" starts with a typographic dash, in place of "-"')
    if re.fullmatch("-[^=]+,", word) and following.startswith("-"):
        raise ValueError(f'"{word}" ends in a comma: part flags by spaces, or list them in […]')


def _with_path(before: str, word: str) -> str:
    """No shell will read the flag, so ~ is expanded here."""
    if re.fullmatch(_BEFORE_A_PATH, before):
        option = ""
    elif found := re.match(_BEFORE_A_PATH, word):
        option = found[0]
    else:
        return os.path.expanduser(word) if word.startswith("~/") else word
    return option + os.path.expanduser(word.removeprefix(option).replace("\\", "/"))
