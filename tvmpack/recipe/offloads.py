"""Resolve a recipe's offloads for one target."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tvmpack import placeholders
from tvmpack.dtypes import DTYPES
from tvmpack.emit.c_text import distinct, identifier
from tvmpack.errors import InputError, suggest
from tvmpack.job import Offload, PluginSource, Rule, Snippet, VendorFile, VendorLibrary
from tvmpack.recipe import schema
from tvmpack.recipe.document import Document, Key, located, path_mistake
from tvmpack.recipe.variables import expand
from tvmpack.toolchain import binaries
from tvmpack.triple import Triple

_IDENTIFIER = r"[A-Za-z_][A-Za-z0-9_]{0,99}"
_SOURCES = (".c", ".cc", ".cpp", ".cxx", ".cu")
# The labels of an offload's other C.
_LABELS = ("init", "shutdown", "context", "plugin")


def _chosen(recipe: schema.Recipe, target: str) -> list[str]:
    """A recipe without targets has nowhere to name its offloads, so it uses them all."""
    has_targets = "targets" in recipe.model_fields_set
    return list(dict.fromkeys(recipe.targets[target].offload if has_targets else recipe.offloads))


def check_offload_names(document: Document, recipe: schema.Recipe) -> None:
    """For all targets, whichever are built."""
    used = {name for target in recipe.targets for name in _chosen(recipe, target)}
    for target, settings in recipe.targets.items():
        for name in settings.offload:
            if name not in recipe.offloads and "${" not in name:
                remedy = suggest(name, recipe.offloads, "offloads")
                key: Key = ("targets", target, "offload")
                raise document.error(key, f'there is no offload "{name}"', remedy)
    for name, offload in recipe.offloads.items():
        if not re.fullmatch(_IDENTIFIER, name):
            remedy = "It becomes part of C names."
            raise document.error(("offloads", name), f'"{name}" is not a C identifier', remedy)
        if name not in used and not offload.optional and not _has_variable(document):
            remedy = f'Add "offload: [{name}]" to a target, or "optional: true" here.'
            raise document.error(("offloads", name), f'no target uses the offload "{name}"', remedy)
        for target in offload.targets:
            if target not in recipe.targets:
                remedy = suggest(target, recipe.targets, "targets")
                key = ("offloads", name, "targets", target)
                raise document.error(key, f'the recipe has no target "{target}"', remedy)


def _has_variable(document: Document) -> bool:
    """Whether the environment chooses some target's offloads."""
    targets = (document.data.get("targets") or {}).values()
    return any("${" in str((settings or {}).get("offload")) for settings in targets)


def resolve_offloads(
    document: Document,
    recipe: schema.Recipe,
    target: str,
    triple: Triple,
    kind: str,
    need_files: bool,
) -> tuple[Offload, ...]:
    return tuple(
        _Resolver(document, name, target, triple, need_files).offload(kind)
        for name in _chosen(recipe, target)
    )


class _Resolver:
    def __init__(
        self, document: Document, name: str, target: str, triple: Triple, need_files: bool
    ) -> None:
        self.document, self.name, self.need_files = document, name, need_files
        self.target, self.triple = target, triple
        self.key: Key = ("offloads", name)
        # Variables are read only in what this target uses.
        data = dict(document.data["offloads"][name] or {})
        own = (data.pop("targets", None) or {}).get(target) or {}
        self._own = {part for part, value in own.items() if value is not None}
        self._keys = {part: (*self.key, "targets", target, part) for part in self._own}
        data.update({part: own[part] for part in self._own})
        data = {part: expand(document, self._key(part), value) for part, value in data.items()}
        self.settings = schema.validate(schema.Offload, document, data, self.key)

    def _key(self, part: str) -> Key:
        return self._keys.get(part, (*self.key, part))

    def offload(self, kind: str) -> Offload:
        settings, error = self.settings, self.document.error
        self._in_buffers = kind == "opencl" and settings.memory == "device"
        if not settings.rules and not settings.plugin:
            remedy = 'Add "rules" or "plugin".'
            raise error(self.key, f'the offload "{self.name}" has no rules', remedy)
        if settings.memory == "device" and kind == "llvm":
            message = f'the offload "{self.name}" wants a GPU\'s memory, but the target '
            remedy = 'Use "memory: host", or a cuda or opencl target.'
            raise error(self._key("memory"), f'{message}"{self.target}" has no GPU', remedy)
        headers = [
            Snippet(f"{self.name}.headers.{key[-1]}", self._header(key, text), None, where)
            for key, text, where in self._items("headers")
        ]
        names = [rule.name or "_".join(rule.match).lower() for rule in settings.rules]
        labels = distinct(map(identifier, names), _LABELS)
        init = settings.init and self._hook("init", settings.init.call, settings.init.status)
        return Offload(
            name=self.name,
            on_device=settings.memory == "device",
            rules=tuple(map(self._rule, range(len(labels)), settings.rules, labels)),
            plugin=self._plugin(settings.plugin) if settings.plugin else None,
            headers=tuple(headers),
            include_dirs=tuple(self._folder(k, text) for k, text, _ in self._items("include_dirs")),
            cflags=tuple(filter(None, settings.cflags)),
            nvcc_flags=tuple(filter(None, settings.nvcc_flags)),
            sources=tuple(
                VendorFile(self._source(key, text, kind), where)
                for key, text, where in self._items("sources")
            ),
            libraries=tuple(
                self._library(*item, on_device=part == "device_libraries")
                for part in ("libraries", "device_libraries")
                for item in self._items(part)
            ),
            context=self._hook("context", settings.context),
            init=init or None,
            shutdown=self._hook("shutdown", settings.shutdown) if settings.shutdown else None,
            capture=self._capture(self._key("capture"), settings.capture),
            optional=settings.optional,
            where=self.document.where(self.key),
        )

    def _items(self, part: str) -> Iterator[tuple[Key, str, str]]:
        """Each of a list's paths, with its key and its line."""
        triple = self.triple
        values = {"target": self.target, "arch": triple.architecture, "triple": triple.gnu_name}
        for position, text in enumerate(getattr(self.settings, part)):
            for name, value in values.items():
                text = text.replace(f"{{{name}}}", value)
            key = (*self._key(part), position)
            if text:
                yield key, text, self.document.where(key)

    def _path(self, text: str) -> Path:
        return located(self.document.path.absolute().parent, text)

    def _file(self, key: Key, text: str, what: str, remedy: str = "") -> Path:
        path = self._path(text)
        if self.need_files and not os.path.isfile(path):
            remedy = f"Relative paths start at the recipe's folder. {remedy}".strip()
            message = f"the {what} {path} is not a file"
            raise self.document.error(key, message, path_mistake(text) or remedy)
        return path

    def _folder(self, key: Key, text: str) -> Path:
        path = self._path(text)
        if self.need_files and not os.path.isdir(path):
            remedy = path_mistake(text) or "Relative paths start at the recipe's folder."
            raise self.document.error(key, f"{path} is not a folder", remedy)
        return path

    def _header(self, key: Key, text: str) -> str:
        name = text.removeprefix("<").removesuffix(">")
        if not name.isprintable() or '"' in name:
            raise self.document.error(
                key, f"{text!r} cannot name a header", "Give its file's name."
            )
        return name

    def _source(self, key: Key, text: str, kind: str) -> Path:
        if not text.endswith(_SOURCES):
            remedy = 'Sources end in .c, .cc or .cu. Objects and archives go in "libraries".'
            raise self.document.error(key, f'"{text}" is not a source file', remedy)
        if text.endswith(".cu") and kind != "cuda":
            message = f'"{text}" is CUDA, but the target "{self.target}" '
            message += "is for OpenCL" if kind == "opencl" else "has no GPU"
            raise self.document.error(key, message, "Use a cuda target.")
        return self._file(key, text, "source")

    def _library(self, key: Key, text: str, where: str, on_device: bool) -> VendorLibrary:
        is_name = re.fullmatch(r"(?:-l)?(\w[\w.+-]*)", text)
        if on_device and is_name and not os.path.isfile(self._path(text)):
            is_file_name = re.search(r"\.so(\.|$)", text)
            return VendorLibrary(None, ":" * bool(is_file_name) + is_name[1], False, where)
        hint = 'A library that the device has goes in "device_libraries".' if is_name else ""
        path = self._file(key, text, "library", hint)
        if not os.path.isfile(path):
            return VendorLibrary(path, path.name, not on_device and ".so" in path.suffixes, where)
        try:
            binary = None if binaries.is_archive(path) else binaries.read(path)
        except (OSError, ValueError) as reason:
            remedy = "Name the library itself, and not a linker script."
            raise self.document.error(key, f"cannot read {path}: {reason}", remedy) from None
        if binary is None or not binary.is_library:
            return VendorLibrary(path, path.name, False, where)
        name = binary.soname or path.name
        if not re.fullmatch(r"\w[\w.+@=-]{0,150}", name):
            remedy = "Link it with -Wl,-soname and a plain file name."
            raise self.document.error(key, f"{path} goes by the name {name!r}", remedy)
        return VendorLibrary(path, name, not on_device, where)

    def _plugin(self, text: str) -> PluginSource:
        key = self._key("plugin")
        file, colon, name = text.rpartition(":")
        if colon and not name.isidentifier():
            raise self.document.error(key, '"plugin" must be file.py:Class or an entry point')
        path = self._file(key, file, "plugin") if colon else None
        return PluginSource(path, name, self.document.where(key))

    def _hook(self, part: str, text: str, status: bool | str = False) -> Snippet:
        where = self.document.where((*self._key(part), "call"))
        # An OpenCL library needs the context to start, which it finds from the queue.
        names = ["context"] + ["stream"] * (self._in_buffers and part == "init")
        placeholders.check(text, where, names, in_rule=False)
        return Snippet(f"{self.name}.{part}", text, _success(status), where)

    def _capture(self, key: Key, capture: bool) -> bool:
        if capture and self.settings.memory != "device":
            remedy = 'Remove it, or use "memory: device".'
            raise self.document.error(key, "host code cannot be captured in a CUDA graph", remedy)
        return capture

    def _rule(self, position: int, rule: schema.Rule, label: str) -> Rule:
        key = (*self.key, "rules", position)
        places = {part: self.document.where((*key, part)) for part in schema.Rule.model_fields}
        for part in ("dtypes", "ranks", "shapes", "constants"):
            _check_tensors(list(filter(None, getattr(rule, part))), places[part])
        for dtype in (dtype for allowed in rule.dtypes.values() for dtype in allowed):
            if dtype not in DTYPES:
                remedy = suggest(dtype, DTYPES, "types")
                raise InputError(f'unknown type "{dtype}"', where=places["dtypes"], remedy=remedy)
        patterns = (axis for pattern in rule.shapes.values() for axis in pattern)
        axes = [axis.removesuffix("...") for axis in patterns if isinstance(axis, str)]
        for axis in axes:
            if axis in placeholders.NAMES or re.fullmatch(placeholders.TENSOR, axis):
                message = f'"{axis}" is a placeholder already, so it cannot name an axis'
                raise InputError(message, where=places["shapes"], remedy="Choose another name.")
        names = [*filter(None, axes), "context"]
        names += ["stream"] * (self.settings.memory == "device")
        names += ["workspace"] * ("workspace" in rule.model_fields_set)
        placeholders.check(rule.call, places["call"], names, True, self._in_buffers)
        placeholders.check(rule.workspace, places["workspace"], axes, in_rule=True)
        capture = self.settings.capture if rule.capture is None else rule.capture
        return Rule(
            chain=tuple(rule.match),
            call=Snippet(f"{self.name}.{label}", rule.call, _success(rule.status), places["call"]),
            dtypes=tuple((tensor, tuple(allowed)) for tensor, allowed in rule.dtypes.items()),
            ranks=tuple((tensor, tuple(allowed)) for tensor, allowed in rule.ranks.items()),
            shapes=tuple((tensor, tuple(pattern)) for tensor, pattern in rule.shapes.items()),
            attrs=tuple(rule.attrs.items()),
            constants=tuple(rule.constants),
            broadcast=rule.broadcast,
            workspace=rule.workspace,
            capture=self._capture(
                (*key, "capture") if rule.capture else self._key("capture"), capture
            ),
            places=places,
        )


def _success(status: bool | str) -> str | None:
    return status if isinstance(status, str) else "0" if status else None


def _check_tensors(names: Sequence[str], where: str) -> None:
    for name in names:
        if not re.fullmatch(placeholders.TENSOR, name):
            remedy = "A rule's tensors are in0, in1, ... and out0, out1, ..."
            raise InputError(f'unknown tensor "{name}"', where=where, remedy=remedy)
