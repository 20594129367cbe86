"""Read ${VAR} and ${VAR:-default} from the environment."""

from __future__ import annotations

import os
import re
from typing import Any

from tvmpack.recipe.document import Document, Key, is_argument, typed

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^{}]*))?\}")


def expand(document: Document, key: Key, value: Any) -> Any:
    """`value`, which is at `key`, with its variables replaced."""
    if isinstance(value, dict):
        return {name: expand(document, (*key, name), item) for name, item in value.items()}
    if isinstance(value, list):
        return [expand(document, (*key, i), item) for i, item in enumerate(value)]
    if not isinstance(value, str):
        return value
    if "${" in _VARIABLE.sub("", value):
        remedy = "Write ${NAME} or ${NAME:-default}, and not one inside another."
        raise document.error(key, f'cannot read the variable in "{value}"', remedy)

    def lookup(found: re.Match[str]) -> str:
        name, default = found[1], found[2]
        if default is not None:
            return os.environ.get(name) or default
        if name not in os.environ:
            remedy = "Set it, or leave out the targets that need it with --only."
            if key[0] in ("name", "out", "functions", "files"):
                remedy = f"Set it, or give a default, as in ${{{name}:-value}}."
            raise document.error(key, f"the environment variable {name} is not set", remedy)
        return os.environ[name]

    text = _VARIABLE.sub(lookup, value)
    # No schema says that an argument is a number, so it is read as if it had been typed there.
    return typed(text, key) if text and is_argument(key) and _VARIABLE.fullmatch(value) else text
