"""Toolchains as recipes, presets and their own files define them, and how one extends another."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvmpack import limits
from tvmpack.errors import InputError, suggest
from tvmpack.job import CpuTarget, Toolchain
from tvmpack.recipe import schema
from tvmpack.recipe.document import Document, Key, located
from tvmpack.recipe.targets import parse_target
from tvmpack.recipe.variables import expand
from tvmpack.triple import Triple

_PACKAGE = Path(__file__).parent.parent
# In a wheel the presets are inside the package; in a checkout they are beside it.
PRESETS = next(p for p in (_PACKAGE / "presets", _PACKAGE.parent / "toolchains") if p.is_dir())


def presets() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in PRESETS.glob("*.yaml")))


@dataclass(frozen=True)
class _Layer:
    """One mapping of settings. Variables are read key by key, so overridden ones may be unset."""

    document: Document
    at: Key
    data: Any

    def has(self, key: str) -> bool:
        return isinstance(self.data, dict) and self.data.get(key) is not None

    def text(self, key: str) -> Any:
        return expand(self.document, (*self.at, key), self.data[key])

    def parse(self, key: str, value: Any) -> Any:
        return getattr(schema.validate(schema.Toolchain, self.document, {key: value}, self.at), key)

    def value(self, key: str) -> Any:
        return self.parse(key, self.text(key))

    def path(self, text: str) -> Path:
        return located(self.document.path.absolute().parent, text)

    def command(self, key: str, triple: Triple) -> tuple[str, ...]:
        def filled(word: str) -> str:
            return word.replace("{triple}", triple.gnu_name).replace("{arch}", triple.architecture)

        given = self.text(key)
        if isinstance(given, str) and self._is_a_path(filled(given)):
            given = [given]  # a path with spaces
        words = self.parse(key, given)
        if len(words) == 1 and not self._is_a_path(filled(words[0])):
            words = self.parse(key, words[0])  # an SDK's $CC has flags, inside a list too
        # A variable that is empty leaves an empty word, which a compiler takes for a file's name.
        words = [filled(word) for word in words if word]
        if words and re.search(r"[/\\]", words[0]):
            words[0] = str(self.path(words[0]))
        return tuple(words)

    def _is_a_path(self, word: str) -> bool:
        """One that does not exist counts if it has no flags, so that a message names it whole."""
        first = word.split(" ")[0]
        missing = (
            "/" in first
            and not re.search(r"\s-|['\"]", word)
            and not os.path.isfile(self.path(first))
        )
        return missing or os.path.isfile(self.path(word))


@dataclass(frozen=True)
class Definition:
    name: str
    layers: tuple[_Layer, ...]  # each extends the next
    where: str

    @staticmethod
    def of_preset(name: str) -> Definition:
        return Definition(name, _extended(_file_layer(presets()[name]), None), "")

    @staticmethod
    def named(recipe: Document, key: Key, name: str) -> Definition:
        """The one that the value at `key` names."""
        layer = _find(recipe, key, name, _own_toolchains(recipe))
        where = recipe.where(key)
        if layer.at:
            chosen = next((k for k in ("cc", "env_script") if layer.has(k)), "extends")
            where = recipe.where((*layer.at, chosen))
        return Definition(name, _extended(layer, recipe), where)

    @property
    def names_a_compiler(self) -> bool:
        return bool(self._nearest("cc") or self._nearest("env_script"))

    def value(self, key: str) -> Any:
        layer = self._nearest(key)
        return layer.value(key) if layer else None

    def target(self) -> CpuTarget | None:
        layer = self._nearest("target")
        if layer is None:
            return None
        where = layer.document.where((*layer.at, "target"))
        return parse_target(layer.value("target"), None, (), where)

    def toolchain(self, triple: Triple) -> Toolchain:
        def command(key: str) -> tuple[str, ...]:
            layer = self._nearest(key)
            return layer.command(key, triple) if layer else ()

        def path(key: str) -> Path | None:
            layer = self._nearest(key)
            text = layer.value(key) if layer else None
            return layer.path(text) if layer and text else None

        def gathered(key: str) -> list[Any]:
            return [layer.value(key) for layer in self.layers[::-1] if layer.has(key)]

        return Toolchain(
            name=self.name,
            cc=command("cc"),
            cxx=command("cxx"),
            sysroot=path("sysroot"),
            cflags=tuple(word for words in gathered("cflags") for word in words if word),
            ldflags=tuple(word for words in gathered("ldflags") for word in words if word),
            env=tuple({k: v for env in gathered("env") for k, v in env.items()}.items()),
            env_script=path("env_script"),
            runner=command("runner"),
            where=self.where,
        )

    def _nearest(self, key: str) -> _Layer | None:
        return next((layer for layer in self.layers if layer.has(key)), None)


def _own_toolchains(recipe: Document) -> dict[str, Any]:
    return dict(recipe.data.get("toolchains") or {})


def _file_layer(path: Path) -> _Layer:
    document = Document(path)
    schema.validate(schema.Toolchain, document, document.data)
    return _Layer(document, (), document.data)


def _find(document: Document, key: Key, name: str, own: dict[str, Any]) -> _Layer:
    if name in own:
        return _Layer(document, ("toolchains", name), own[name])
    path = presets().get(name) or located(document.path.absolute().parent, name)
    if not os.path.isfile(path):
        remedy = suggest(name, [*own, *presets()], "toolchains")
        raise document.error(key, f'there is no toolchain "{name}"', remedy)
    return _file_layer(path)


def _extended(layer: _Layer, recipe: Document | None) -> tuple[_Layer, ...]:
    layers = [layer]
    while layer.has("extends"):
        key = (*layer.at, "extends")
        own = _own_toolchains(recipe) if recipe and layer.at else {}
        # A toolchain that is called "gcc" may extend the preset of that name.
        others = {k: v for k, v in own.items() if k != layer.at[-1] or k not in presets()}
        base = _find(layer.document, key, layer.value("extends"), others)
        if any(base.at == x.at and base.document.path.samefile(x.document.path) for x in layers):
            where = layer.document.where(key)
            raise InputError("toolchains extend each other in a circle", where=where)
        if len(layers) == limits.RECIPE_DEPTH:
            message = f"more than {limits.RECIPE_DEPTH} toolchains extend each other"
            raise InputError(message, where=layer.document.where(key))
        layers.append(layer := base)
    return tuple(layers)
