"""Resolve a recipe into one `Job` for each target."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tvmpack import limits
from tvmpack.errors import InputError, TvmpackError, suggest
from tvmpack.job import (
    CpuTarget,
    GpuTarget,
    Job,
    Toolchain,
)
from tvmpack.recipe import schema
from tvmpack.recipe.document import Document, Key, located, path_mistake
from tvmpack.recipe.entries import Entries
from tvmpack.recipe.file_names import bundle_files, with_vendor_libraries
from tvmpack.recipe.gpu_targets import parse_gpu_target
from tvmpack.recipe.names import check_identifier, default_name, is_file_name, is_reserved
from tvmpack.recipe.offloads import check_offload_names, resolve_offloads
from tvmpack.recipe.overrides import override
from tvmpack.recipe.targets import parse_target, read_options
from tvmpack.recipe.toolchains import Definition
from tvmpack.recipe.variables import expand
from tvmpack.toolchain import bundled
from tvmpack.triple import Triple, Version, parse_version, version_text


def load_jobs(
    recipe: str | os.PathLike[str],
    only: Sequence[str] = (),
    out: str | os.PathLike[str] | None = None,
    *,
    need_sources: bool = True,
    settings: Sequence[str] = (),
    failures: dict[str, TvmpackError] | None = None,
) -> list[Job]:
    """Without `need_sources`, models may be missing: a Makefile may be about to make them.

    `settings` are those of --set. With `failures`, a mistake that leaves some target whole is put
    there under its own target's name, and not raised.
    """
    document = Document(Path(recipe))
    override(document, settings)
    _check_counts(document)
    if failures is None:
        return _Resolver(document, only, need_sources).jobs(out)
    return _each_target(document, only, need_sources, out, failures)


def _check_counts(document: Document) -> None:
    """Before anything is done for each target or entry."""

    def part(data: Any, key: str) -> dict[str, Any]:
        found = data.get(key) if isinstance(data, dict) else None
        return found if isinstance(found, dict) else {}

    functions = part(document.data, "functions").values()
    entries = [len(part(function, "variants")) or 1 for function in functions]
    own = [sum(len(part(f, key)) for key in ("args", "inputs", "dims")) for f in functions]
    inherited = sum(map(operator.mul, entries, own))
    for key, what, count, most in [
        ("targets", "targets", len(part(document.data, "targets")), limits.TARGETS),
        ("functions", "entries", sum(entries), limits.ENTRIES),
        ("functions", "values that variants inherit", inherited, limits.RECIPE_VALUES),
    ]:
        if count > most:
            message = f"the recipe has {count:,} {what}, and may have {most:,}"
            raise document.error((key,), message, "Divide it into several recipes.")


def _each_target(
    document: Document,
    only: Sequence[str],
    need_sources: bool,
    out: str | os.PathLike[str] | None,
    failures: dict[str, TvmpackError],
) -> list[Job]:
    try:
        return _Resolver(document, only, need_sources).jobs(out)
    except InputError as mistake:
        targets = document.data.get("targets") if isinstance(document.data, dict) else None
        if not isinstance(targets, dict) or not set(only) <= set(targets):
            raise
        jobs: list[Job] = []
        for name in [name for name in targets if not only or name in only]:
            try:
                jobs += _Resolver(document, [name], need_sources).jobs(out)
            except InputError as error:
                failures[name] = error
        if not jobs or not failures:
            raise mistake from None
        return jobs


def _with_variables(document: Document, only: Sequence[str]) -> Any:
    """The recipe's data with the variables read that this build needs, but for toolchains'."""
    if not isinstance(document.data, dict):
        return document.data
    data = dict(document.data)
    for section in ("name", "out", "library", "functions", "files", "tuning"):
        if section in data:
            data[section] = expand(document, (section,), data[section])
    if isinstance(data.get("targets"), dict):
        data["targets"] = targets = dict(data["targets"])
        for name, settings in targets.items():
            if not only or name in only:
                targets[name] = expand(document, ("targets", name), settings)
            elif isinstance(settings, dict):
                # Its keys are still checked, but a choice that waits for a variable cannot be.
                choices = ("opt_level", "precision", "library", "cuda_graph")
                waiting = [k for k in choices if "${" in str(settings.get(k))]
                targets[name] = {k: v for k, v in settings.items() if k not in waiting}
    return data


class _Resolver:
    def __init__(self, document: Document, only: Sequence[str], need_sources: bool) -> None:
        self.document, self.only, self.need_sources = document, only, need_sources
        self.folder = document.path.absolute().parent
        self.recipe = schema.validate(schema.Recipe, document, _with_variables(document, only))

    def jobs(self, out: str | os.PathLike[str] | None) -> list[Job]:
        recipe, only = self.recipe, self.only
        name = recipe.name or default_name(self.document.path.stem)
        check_identifier(self.document, ("name",), name)
        if is_reserved(name):
            raise self.document.error(
                ("name",), f'the name "{name}" is reserved', "Choose another."
            )
        for wanted in only:
            if wanted not in recipe.targets:
                remedy = suggest(wanted, recipe.targets, "targets")
                raise InputError(f'the recipe has no target "{wanted}"', remedy=remedy)
        check_offload_names(self.document, recipe)
        root = self._written(("out",), recipe.out) if out is None else Path(out).absolute()
        return [self._job(name, key, root) for key in recipe.targets if not only or key in only]

    def _job(self, name: str, target_name: str, root: Path) -> Job:
        key, settings = ("targets", target_name), self.recipe.targets[target_name]
        if not is_file_name(target_name):
            remedy = "Use letters, digits, dots, dashes and underscores."
            raise self.document.error(key, f'target "{target_name}" cannot name a folder', remedy)
        definition = None
        if settings.toolchain:
            definition = Definition.named(self.document, (*key, "toolchain"), settings.toolchain)
        target, gpu = self._target(key, settings, definition)
        static = (settings.library or self.recipe.library) == "static"
        kind = gpu.kind if gpu else "llvm"
        offloads = resolve_offloads(
            self.document, self.recipe, target_name, target.triple, kind, self.need_sources
        )
        uses_nvcc = any(source.path.suffix == ".cu" for o in offloads for source in o.sources)
        if uses_nvcc and not definition:
            # nvcc compiles host code with gcc, so that has the libraries which the code needs.
            is_native = target.triple == Triple.host()
            definition = Definition.of_preset("gcc" if is_native else "gcc-cross")
        toolchain = definition.toolchain(target.triple) if definition else Toolchain()
        target = replace(target, glibc=self._glibc(key, settings, definition, target.triple))
        plain = Entries(self.document, self.recipe, self.need_sources).resolved(settings.precision)
        entries = tuple(replace(entry, has_offloads=bool(offloads)) for entry in plain)
        files = bundle_files(
            self.document,
            self.recipe.files,
            name,
            target_name,
            entries,
            target.triple.system,
            static,
        )
        tuning = settings.tuning or self.recipe.tuning
        tuning_key = (*key, "tuning") if settings.tuning else ("tuning",)
        return Job(
            name=name,
            target_name=target_name,
            target=target,
            toolchain=toolchain,
            opt_level=settings.opt_level,
            entries=entries,
            files=with_vendor_libraries(files, offloads),
            folder=self.folder,
            out=root / target_name,
            static=static,
            gpu=gpu,
            offloads=offloads,
            tuning=self._written(tuning_key, tuning) if tuning else None,
        )

    def _target(
        self, key: Key, settings: schema.Target, toolchain: Definition | None
    ) -> tuple[CpuTarget, GpuTarget | None]:
        board = toolchain.target() if toolchain else None
        if settings.target is None and board is None:
            remedy = "Add it, as in target: llvm -mcpu=native."
            raise self.document.error(key, f'the key "targets.{key[1]}.target" is missing', remedy)
        text = "llvm" if settings.target is None else settings.target
        where = self.document.where((*key, "target"))
        options = read_options(text, where)
        for name, kind in (("cpus", "llvm"), ("archs", "cuda"), ("cuda_graph", "cuda")):
            if getattr(settings, name) and options["kind"] != kind:
                message = f'"{name}" means nothing for a target of the kind {options["kind"]}'
                raise self.document.error((*key, name), message, "Remove it.")
        if options["kind"] == "llvm":
            return parse_target(options, settings.target_host, settings.cpus, where, board), None
        text = settings.target_host or options.get("host") or "llvm"
        host = parse_target(text, None, (), self.document.where((*key, "target_host")), board)
        gpu = parse_gpu_target(options, settings.archs, settings.cuda_graph, host.triple, where)
        return host, gpu

    def _glibc(
        self, key: Key, settings: schema.Target, toolchain: Definition | None, triple: Triple
    ) -> Version | None:
        key, text = (*key, "glibc"), settings.glibc
        if text and not triple.uses_glibc:
            message = f'"glibc" means nothing for {triple}'
            raise self.document.error(key, message, "Remove it, or use a linux-gnu triple.")
        text = text or (toolchain.value("glibc") if toolchain and triple.uses_glibc else None)
        if not text:
            return None
        if not re.fullmatch(r"2\.[0-9]{1,3}", text):
            remedy = 'Write it as "ldd --version" shows it on the device, such as 2.28.'
            raise self.document.error(key, f'"{text}" is not a version of glibc', remedy)
        oldest = bundled.oldest_glibc(triple)
        if parse_version(text) < oldest:
            message = f"glibc {text} is too old for {triple.architecture}"
            remedy = f"The oldest is {version_text(oldest)}."
            raise self.document.error(key, message, remedy)
        return parse_version(text)

    def _written(self, key: Key, text: str) -> Path:
        """A path that need not exist yet, so a mistake in it would not show."""
        path = located(self.folder, text)
        if not os.path.exists(path) and (remedy := path_mistake(text)):
            raise self.document.error(key, f"cannot use the path {text!r}", remedy)
        return path
