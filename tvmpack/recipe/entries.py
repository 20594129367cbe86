"""A recipe's functions and variants as entries, each with its source."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvmpack.errors import suggest
from tvmpack.job import (
    EntrySpec,
    HubSource,
    PythonSource,
    Source,
    model_source,
)
from tvmpack.recipe import schema
from tvmpack.recipe.document import Document, Key, located, path_mistake
from tvmpack.recipe.names import check_identifier


def parse_hub(text: str, revision: str | None = None) -> HubSource:
    """Raises ValueError."""
    found = re.fullmatch(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?/([^@]+)(?:@(.+))?", text)
    if found is None:
        raise ValueError(f'"{text}" is not of the form hf://owner/repo[@revision]/path.onnx')
    revisions = set(filter(None, [found[2], found[4], revision]))
    if len(revisions) > 1:
        raise ValueError(f'"{text}" is given two revisions')
    return HubSource(found[1], found[3], revisions.pop() if revisions else None)


class Entries:
    def __init__(self, document: Document, recipe: schema.Recipe, need_sources: bool) -> None:
        self.document, self.recipe, self.need_sources = document, recipe, need_sources
        self.folder = document.path.absolute().parent

    def resolved(self, precision: str) -> tuple[EntrySpec, ...]:
        """`precision` is the target's."""
        keys: dict[str, Key] = {name: ("functions", name) for name in self.recipe.functions}
        entries = []
        for function_name, function in self.recipe.functions.items():
            key: Key = ("functions", function_name)
            check_identifier(self.document, key, function_name)
            if not function.variants:
                entries.append(
                    self._entry(function_name, function_name, [(key, function)], precision)
                )
            for name, variant in function.variants.items():
                own: Key = (*key, "variants", name)
                check_identifier(self.document, own, name)
                if name in keys:
                    remedy = (
                        f"Rename one of them. The other is at {self.document.where(keys[name])}"
                    )
                    raise self.document.error(own, f'the entry "{name}" is defined twice', remedy)
                keys[name] = own
                layers = [(key, function), (own, variant)]
                entries.append(self._entry(name, function_name, layers, precision))
        return tuple(entries)

    def _entry(
        self, name: str, function: str, layers: Sequence[tuple[Key, schema.Variant]], precision: str
    ) -> EntrySpec:
        """Later layers override earlier ones, key by key."""
        merged: dict[str, dict[str, Any]] = {"args": {}, "inputs": {}, "dims": {}}
        places = {}
        for key, layer in layers:
            precision = layer.precision or precision
            for section, values in merged.items():
                for item, value in getattr(layer, section).items():
                    values[item] = value
                    places[f"{section}.{item}"] = self.document.where((*key, section, item))
        key, layer = next(((k, v) for k, v in layers[::-1] if v.model or v.python), layers[-1])
        if bool(layer.model) == bool(layer.python):
            raise self.document.error(
                key, f'"{name}" needs either "model" or "python", and not both'
            )
        key = (*key, "model" if layer.model else "python")
        places["source"] = self.document.where(key)
        # A function's revision is that of its own model, not of one that a variant brings.
        related = [v for _, v in layers if v is layer or not v.model]
        revision = next((v.revision for v in related[::-1] if v.revision), None)
        source = self._source(key, layer, revision, merged["args"])
        inputs = tuple((item, tuple(shape)) for item, shape in merged["inputs"].items())
        dims = tuple(merged["dims"].items())
        return EntrySpec(name, function, source, inputs, dims, precision, places)

    def _source(
        self, key: Key, layer: schema.Variant, revision: str | None, args: dict[str, Any]
    ) -> Source:
        if layer.model and args:
            raise self.document.error(
                key, '"args" belongs to "python", not to a model', 'Try "dims".'
            )
        if layer.model and layer.model.startswith("hf:"):
            try:
                return parse_hub(layer.model, revision)
            except ValueError as reason:
                raise self.document.error(key, str(reason)) from None
        if revision:
            raise self.document.error(key, '"revision" belongs to an hf:// model')
        if layer.model and re.match(r"\w+://", layer.model):
            remedy = "Download the file, or write hf://owner/repo/path for one on Hugging Face."
            raise self.document.error(key, "a model cannot be read from a URL", remedy)
        if layer.model:
            return model_source(self._existing(key, layer.model, "model"))
        file, _, name = (layer.python or "").rpartition(":")
        if not file or not name.isidentifier():
            raise self.document.error(key, '"python" must be file.py:callable')
        return PythonSource(self._existing(key, file, "Python file"), name, tuple(args.items()))

    def _existing(self, key: Key, text: str, what: str) -> Path:
        path = located(self.folder, text)
        if self.need_sources and not os.path.isfile(path):
            beside = path.parent.glob("*") if os.path.isdir(path.parent) else ()
            nearby = sorted(p.name for p in beside if p.suffix == path.suffix)
            remedy = suggest(path.name, nearby, "files there") if nearby else ""
            remedy = path_mistake(text) or remedy or "Relative paths start at the recipe's folder."
            raise self.document.error(key, f"the {what} {path} is not a file", remedy)
        return path
