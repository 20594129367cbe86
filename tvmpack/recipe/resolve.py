"""Resolve a recipe into one `Job` for each target."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvmpack.errors import InputError, suggest
from tvmpack.job import (
    EntrySpec,
    Files,
    HubSource,
    Job,
    OnnxSource,
    PythonSource,
    Source,
    Toolchain,
)
from tvmpack.recipe import schema
from tvmpack.recipe.document import Document, Key
from tvmpack.recipe.targets import parse_target
from tvmpack.recipe.variables import expand

_IDENTIFIER = r"[A-Za-z_][A-Za-z0-9_]{0,99}"
_FILE_NAME = r"\w[\w.+@ =-]{0,150}"
_PACKAGE = Path(__file__).parent.parent
# In a wheel the presets are inside the package; in a checkout they are beside it.
PRESETS = next(p for p in (_PACKAGE / "presets", _PACKAGE.parent / "toolchains") if p.is_dir())


def load_jobs(
    recipe: str | os.PathLike[str],
    only: Sequence[str] = (),
    out: str | os.PathLike[str] | None = None,
    *,
    need_sources: bool = True,
) -> list[Job]:
    """Without `need_sources`, models may be missing: a Makefile may be about to make them."""
    return _Resolver(Document(Path(recipe)), only, need_sources).jobs(out)


def default_name(stem: str) -> str:
    # Without accents, since macOS spells "é" in a file's name with two characters.
    letters = [c for c in unicodedata.normalize("NFKD", stem) if not unicodedata.combining(c)]
    name = re.sub(r"[^A-Za-z0-9]+", "_", "".join(letters)).strip("_")[:90] or "model"
    return f"model_{name}" if name[0].isdigit() or _is_reserved(name) else name


def _is_reserved(name: str) -> bool:
    """Names whose API would clash with the runtime's or the C library's, as `shm_open` does."""
    return name in ("tp", "tvmpack", "shm", "sem", "mq", "iconv") or name.startswith(("tp_", "_"))


def parse_hub(text: str, revision: str | None = None) -> HubSource:
    """Raises ValueError."""
    found = re.fullmatch(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?/([^@]+)(?:@(.+))?", text)
    if found is None:
        raise ValueError(f'"{text}" is not of the form hf://owner/repo[@revision]/path.onnx')
    revisions = set(filter(None, [found[2], found[4], revision]))
    if len(revisions) > 1:
        raise ValueError(f'"{text}" is given two revisions')
    return HubSource(found[1], found[3], revisions.pop() if revisions else None)


def _path(folder: Path, text: str) -> Path:
    path = folder / os.path.expanduser(text)
    return path if os.path.exists(path) else folder / os.path.expanduser(text.replace("\\", "/"))


def _with_variables(document: Document, only: Sequence[str]) -> Any:
    """The recipe's data with the variables read that this build needs, but for toolchains'."""
    if not isinstance(document.data, dict):
        return document.data
    data = dict(document.data)
    for section in ("name", "out", "functions", "files"):
        if section in data:
            data[section] = expand(document, (section,), data[section])
    if isinstance(data.get("targets"), dict):
        data["targets"] = targets = dict(data["targets"])
        for name, settings in targets.items():
            if not only or name in only:
                targets[name] = expand(document, ("targets", name), settings)
            elif isinstance(settings, dict):
                # Its keys are still checked, but a choice that waits for a variable cannot be.
                waiting = [k for k in ("opt_level", "precision") if "${" in str(settings.get(k))]
                targets[name] = {k: v for k, v in settings.items() if k not in waiting}
    return data


def _read_toolchain(name: str, document: Document, at: Key, raw: Any, where: str) -> Toolchain:
    folder, values = document.path.absolute().parent, expand(document, at, raw)
    settings = schema.validate(schema.Toolchain, document, values, at)
    command = settings.cc
    if command and isinstance(values["cc"], str) and os.path.isfile(_path(folder, values["cc"])):
        command = [values["cc"]]  # a path with spaces
    elif len(command) == 1 and not os.path.exists(_path(folder, command[0])):
        # An SDK's $CC is a command with flags, inside a list too.
        command = schema.validate(schema.Toolchain, document, {"cc": command[0]}, at).cc
    if command and "/" in command[0]:
        command = [str(_path(folder, command[0])), *command[1:]]
    sysroot = _path(folder, settings.sysroot) if settings.sysroot else None
    # A variable that is empty leaves an empty word, which a compiler takes for a file's name.
    cc, cflags, ldflags = (
        tuple(filter(None, words)) for words in (command, settings.cflags, settings.ldflags)
    )
    return Toolchain(name, cc, sysroot, cflags, ldflags, where)


class _Resolver:
    def __init__(self, document: Document, only: Sequence[str], need_sources: bool) -> None:
        self.document, self.only, self.need_sources = document, only, need_sources
        self.folder = document.path.absolute().parent
        self.recipe = schema.validate(schema.Recipe, document, _with_variables(document, only))

    def jobs(self, out: str | os.PathLike[str] | None) -> list[Job]:
        recipe, only = self.recipe, self.only
        name = recipe.name or default_name(self.document.path.stem)
        self._check_identifier(("name",), name)
        if _is_reserved(name):
            raise self.document.error(
                ("name",), f'the name "{name}" is reserved', "Choose another."
            )
        for wanted in only:
            if wanted not in recipe.targets:
                remedy = suggest(wanted, recipe.targets, "targets")
                raise InputError(f'the recipe has no target "{wanted}"', remedy=remedy)
        root = _path(self.folder, recipe.out) if out is None else Path(out).absolute()
        return [self._job(name, key, root) for key in recipe.targets if not only or key in only]

    def _job(self, name: str, target_name: str, root: Path) -> Job:
        key, settings = ("targets", target_name), self.recipe.targets[target_name]
        if not re.fullmatch(_FILE_NAME, target_name):
            remedy = "Use letters, digits, dots, dashes and underscores."
            raise self.document.error(key, f'target "{target_name}" cannot name a folder', remedy)
        where = self.document.where((*key, "target"))
        target = parse_target(settings.target, settings.target_host, settings.cpus, where)
        entries = self._entries(settings.precision)
        return Job(
            name=name,
            target_name=target_name,
            target=target,
            toolchain=self._toolchain((*key, "toolchain"), settings.toolchain),
            opt_level=settings.opt_level,
            entries=entries,
            files=self._files(name, target_name, entries),
            folder=self.folder,
            out=root / target_name,
        )

    def _check_identifier(self, key: Key, name: str) -> None:
        if not re.fullmatch(_IDENTIFIER, name):
            remedy = f'It becomes part of C names. Try "{default_name(name)}".'
            raise self.document.error(key, f'"{name}" is not a C identifier', remedy)

    def _entries(self, precision: str) -> tuple[EntrySpec, ...]:
        keys: dict[str, Key] = {name: ("functions", name) for name in self.recipe.functions}
        entries = []
        for function_name, function in self.recipe.functions.items():
            key: Key = ("functions", function_name)
            self._check_identifier(key, function_name)
            if not function.variants:
                entries.append(
                    self._entry(function_name, function_name, [(key, function)], precision)
                )
            for name, variant in function.variants.items():
                own: Key = (*key, "variants", name)
                self._check_identifier(own, name)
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
            return OnnxSource(self._existing(key, layer.model, "model"))
        file, _, name = (layer.python or "").rpartition(":")
        if not file or not name.isidentifier():
            raise self.document.error(key, '"python" must be file.py:callable')
        return PythonSource(self._existing(key, file, "Python file"), name, tuple(args.items()))

    def _existing(self, key: Key, text: str, what: str) -> Path:
        path = _path(self.folder, text)
        if self.need_sources and not os.path.isfile(path):
            nearby = sorted(p.name for p in path.parent.glob("*") if p.suffix == path.suffix)
            remedy = suggest(path.name, nearby, "files there") if nearby else ""
            remedy = remedy or "Relative paths start at the recipe's folder."
            raise self.document.error(key, f"the {what} {path} is not a file", remedy)
        return path

    def _toolchain(self, key: Key, name: str | None) -> Toolchain:
        if not name:
            return Toolchain()
        presets = {path.stem: path for path in sorted(PRESETS.glob("*.yaml"))}
        if name in self.recipe.toolchains:
            at, raw = ("toolchains", name), self.document.data["toolchains"][name]
            return _read_toolchain(name, self.document, at, raw, self.document.where((*at, "cc")))
        if name not in presets and not os.path.isfile(_path(self.folder, name)):
            remedy = suggest(name, [*self.recipe.toolchains, *presets], "toolchains")
            raise self.document.error(key, f'there is no toolchain "{name}"', remedy)
        document = Document(presets.get(name) or _path(self.folder, name))
        return _read_toolchain(name, document, (), document.data, self.document.where(key))

    def _files(self, name: str, target: str, entries: Sequence[EntrySpec]) -> Files:
        def file_name(part: str, entry: str = "") -> str:
            text: str = getattr(self.recipe.files, part)
            text = text.replace("{name}", name).replace("{target}", target)
            text = text.replace("{entry}", entry) if entry else text
            if not re.fullmatch(_FILE_NAME, text):
                remedy = "Leave folders out. It may use {name}, {target} and, for graph, {entry}."
                raise self.document.error(
                    ("files", part), f'"{text}" is no plain file name', remedy
                )
            return text

        graphs = tuple((entry.name, file_name("graph", entry.name)) for entry in entries)
        files = Files(file_name("library"), file_name("header"), file_name("params"), graphs)
        seen: set[str] = set()
        for file in files.all:
            if file.lower() in seen:
                remedy = "Give each part its own name, and put {entry} into that of the graph."
                raise self.document.error(("files",), f'two files would be named "{file}"', remedy)
            seen.add(file.lower())
        return files
