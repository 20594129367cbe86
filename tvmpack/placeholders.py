"""The placeholders in an offload's C, such as {in0}, {out0.shape[1]} and {attrs.alpha}."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from tvmpack.errors import InputError, suggest

TENSOR = r"(?:in|out)(?:0|[1-9][0-9]{0,3})"
TENSOR_FIELDS = ("size", "bytes", "rank", "shape")
# In an OpenCL device's memory a tensor is a cl_mem, with these to say where in it.
OFFSET_FIELDS = ("offset", "byte_offset")
NAMES = ("context", "workspace", "stream", "attrs")

# Braces around anything but one name are C's own, as are those in its literals and comments.
_TOKEN = re.compile(
    r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|/\*.*?\*/|//(?:\\\n|[^\n])*"""
    r"""|\{([A-Za-z_][\w.\[\]-]*)\}|(["']|/\*).*""",
    re.DOTALL,
)
_PARTS = re.compile(r"(\w+)(?:\.([\w.]+))?(?:\[(-?[0-9]{1,4})\])?")


@dataclass(frozen=True)
class Placeholder:
    """{name.field[index]}"""

    text: str
    name: str
    field: str = ""
    index: int | None = None

    @property
    def is_tensor(self) -> bool:
        return bool(re.fullmatch(TENSOR, self.name))


def _parsed(text: str) -> Placeholder:
    parts = _PARTS.fullmatch(text)
    if parts is None:
        return Placeholder(text, text)
    return Placeholder(text, parts[1], parts[2] or "", int(parts[3]) if parts[3] else None)


def find(code: str) -> list[Placeholder]:
    return [_parsed(token[1]) for token in _TOKEN.finditer(code) if token[1]]


def fill(code: str, value: Callable[[Placeholder], str]) -> str:
    return _TOKEN.sub(lambda token: value(_parsed(token[1])) if token[1] else token[0], code)


def check(
    code: str, where: str, names: Collection[str], in_rule: bool, in_buffers: bool = False
) -> None:
    """`names` are the plain ones that exist here. A rule also has tensors and attributes."""
    tensor_fields = TENSOR_FIELDS + OFFSET_FIELDS * in_buffers
    if in_buffers and "workspace" in names:
        names = [*names, "workspace.byte_offset"]
    # The C that follows it in the file would become a part of it.
    if unclosed := [token[2] for token in _TOKEN.finditer(code) if token[2]]:
        raise InputError(f"an offload's C opens {unclosed[0]} and does not close it", where=where)
    if code.rstrip().endswith("\\"):
        raise InputError("an offload's C cannot end in a backslash", where=where)
    if re.search(r"\breturn\b", _TOKEN.sub(" ", code)):
        remedy = 'It would skip the calls after it. Use "if", or "status: true" to fail.'
        raise InputError('an offload\'s C cannot "return"', where=where, remedy=remedy)
    known = list(names)
    if in_rule:
        fields = ["", *(f".{field}" for field in tensor_fields), ".shape[0]"]
        known += [tensor + field for tensor in ("in0", "in1", "out0") for field in fields]
        known.append("attrs.NAME")
    for found in find(code):
        if found.is_tensor:
            whole = found.index is None and found.field in ("", *tensor_fields)
            exists = in_rule and (whole or found.field == "shape")
        else:
            exists = found.text in names or (
                in_rule and found.name == "attrs" and bool(found.field)
            )
        if not exists:
            remedy = suggest(f"{{{found.text}}}", [f"{{{k}}}" for k in known], "placeholders here")
            if found.text == "stream":
                remedy = 'Only the rules of an offload with "memory: device" have a stream.'
            elif found.field in OFFSET_FIELDS and not in_buffers:
                remedy = 'Only calls with "memory: device" on OpenCL have offsets.'
            elif found.name == "workspace" and "workspace" not in names and in_rule:
                remedy = 'Give its size in bytes with the rule\'s "workspace".'
            raise InputError(f"unknown placeholder {{{found.text}}}", where=where, remedy=remedy)
    if in_buffers:
        _require_offsets(find(code), where)


def _require_offsets(used: list[Placeholder], where: str) -> None:
    """Many tensors share a buffer, so a call without the offset would get another's values."""
    placed = {found.name for found in used if found.field in OFFSET_FIELDS}
    for name in (found.text for found in used if found.is_tensor or found.name == "workspace"):
        if "." not in name and name not in placed:
            remedy = f"Pass {{{name}.byte_offset}} too"
            remedy += "." if name == "workspace" else f", or {{{name}.offset}} in elements."
            message = f"on OpenCL {{{name}}} is a cl_mem that other tensors share"
            raise InputError(message, where=where, remedy=remedy)
