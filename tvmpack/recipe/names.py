"""What a library, an entry or a file may be called."""

from __future__ import annotations

import re
import unicodedata

from tvmpack import limits
from tvmpack.recipe.document import Document, Key

_IDENTIFIER = r"[A-Za-z_][A-Za-z0-9_]{0,99}"


def default_name(stem: str) -> str:
    # Without accents, since macOS spells "é" in a file's name with two characters.
    letters = [c for c in unicodedata.normalize("NFKD", stem) if not unicodedata.combining(c)]
    name = re.sub(r"[^A-Za-z0-9]+", "_", "".join(letters)).strip("_")[:90] or "model"
    return f"model_{name}" if name[0].isdigit() or is_reserved(name) else name


def is_reserved(name: str) -> bool:
    """Names whose API would clash with the runtime's or the C library's, as `shm_open` does."""
    return name in ("tp", "tvmpack", "shm", "sem", "mq", "iconv") or name.startswith(("tp_", "_"))


def is_file_name(text: str) -> bool:
    plain = re.fullmatch(r"\w[\w.+@ =-]{0,150}", text)
    return bool(plain) and len(text.encode()) <= limits.FILE_NAME_BYTES


def check_identifier(document: Document, key: Key, name: str) -> None:
    if not re.fullmatch(_IDENTIFIER, name):
        remedy = f'It becomes part of C names. Try "{default_name(name)}".'
        raise document.error(key, f'"{name}" is not a C identifier', remedy)
