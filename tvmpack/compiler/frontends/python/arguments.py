"""A recipe's `args` as its callable means them. YAML leaves `no` and "8" as text."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tvmpack.errors import InputError, suggest
from tvmpack.job import EntrySpec, PythonSource

_TRUTHS = {
    "true": True, "yes": True, "on": True, "1": True,
    "false": False, "no": False, "off": False, "0": False,
}  # fmt: skip


class _SeemsFalse(str):
    """Text such as "no", which Python would take for true."""

    mistake: InputError

    def __bool__(self) -> bool:
        raise self.mistake


def for_call(spec: EntrySpec, source: PythonSource, function: Any) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    arguments = {}
    for name, value in source.args:
        where = spec.places.get(f"args.{name}", "")
        if name not in parameters and not takes_any:
            remedy = suggest(name, parameters, "arguments")
            message = f'{source.callable} has no argument "{name}"'
            raise InputError(message, where=where, remedy=remedy)
        if isinstance(value, str) and value == "None" and _means_none(function, name):
            value = None
        arguments[name] = _read(value, _declared_type(parameters, name), name, where)
    return arguments


def remedy_for_text(source: PythonSource) -> str:
    """For a callable that failed."""
    for name, value in source.args:
        if isinstance(value, str) and re.fullmatch(r"[-+]?[0-9][\w.]*", value):
            return f'Its argument {name} is the text "{value}". Write a number without quotes.'
    return ""


def _means_none(function: Any, name: str) -> bool:
    """YAML takes Python's spelling for text. It stays text for code that looks for that word."""
    parameter = inspect.signature(function).parameters.get(name)
    if parameter and parameter.annotation in (str, "str"):
        return False
    with suppress(OSError, TypeError):  # it has no source
        source = inspect.getsource(inspect.getmodule(function) or function)
        return not re.search(r"""(["'])none\1""", source, re.IGNORECASE)
    return not (parameter and isinstance(parameter.default, str) and parameter.default == "None")


def _declared_type(parameters: Mapping[str, inspect.Parameter], name: str) -> str:
    """The name of its annotation, or else of its default's type."""
    if name not in parameters:
        return ""
    annotation, default = parameters[name].annotation, parameters[name].default
    if annotation is inspect.Parameter.empty:
        return type(default).__name__
    return str(getattr(annotation, "__name__", annotation)).removesuffix(" | None")


def _read(value: Any, kind: str, name: str, where: str) -> Any:
    if isinstance(value, list):
        return [_read(item, "", name, where) for item in value]
    if isinstance(value, dict):
        return {key: _read(item, "", name, where) for key, item in value.items()}
    return _read_text(value, kind, name, where) if isinstance(value, str) else value


def _read_text(text: str, kind: str, name: str, where: str) -> Any:
    truth = _TRUTHS.get(text.lower())
    if kind == "bool" and (truth is not None or text.lower() in ("y", "n")):
        return truth or text.lower() == "y"
    with suppress(ValueError):
        if kind == "int":
            return int(text, 0 if re.match("[-+]?0[xob]", text) else 10)
        if kind == "float":
            return float(text)
    if (truth is not False and text != "None") or kind == "str":
        return text
    word = _SeemsFalse(text)
    word.mistake = InputError(
        f'the argument {name} is the text "{text}", which Python takes for true',
        where=where,
        remedy="Write false or null without quotes, or annotate the parameter as bool or str.",
    )
    return word
