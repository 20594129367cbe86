"""The names of a bundle's files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tvmpack.errors import InputError
from tvmpack.job import (
    EntrySpec,
    Files,
    Offload,
)
from tvmpack.recipe import schema
from tvmpack.recipe.document import Document
from tvmpack.recipe.names import is_file_name

_SHARED_NAMES = {"linux": "lib{name}.so", "macos": "lib{name}.dylib", "windows": "{name}.dll"}


def bundle_files(
    document: Document,
    given: schema.Files,
    name: str,
    target: str,
    entries: Sequence[EntrySpec],
    system: str,
    static: bool,
) -> Files:
    def file_name(part: str, entry: str = "") -> str:
        usual = "lib{name}.a" if static else _SHARED_NAMES[system]
        text: str | None = getattr(given, part)
        text = usual if text is None else text
        text = text.replace("{name}", name).replace("{target}", target)
        text = text.replace("{entry}", entry) if entry else text
        if not is_file_name(text):
            remedy = "Leave folders out. It may use {name}, {target} and, for graph, {entry}."
            raise document.error(("files", part), f'"{text}" is no plain file name', remedy)
        return text

    graphs = tuple((entry.name, file_name("graph", entry.name)) for entry in entries)
    imports = file_name("import_library") if system == "windows" and not static else None
    files = Files(
        library=file_name("library"),
        header=file_name("header"),
        params=file_name("params"),
        graphs=graphs,
        plan=f"{name}.plan.json",
        cmake=f"{name}Config.cmake",
        pkg_config=f"{name}.pc",
        import_library=imports,
    )
    seen: set[str] = set()
    for file in files.all:
        if file.lower() in seen:
            remedy = "Give each part its own name, and put {entry} into that of the graph."
            raise document.error(("files",), f'two files would be named "{file}"', remedy)
        seen.add(file.lower())
    return files


def with_vendor_libraries(files: Files, offloads: Sequence[Offload]) -> Files:
    taken, shipped = {name.lower() for name in files.all}, dict[str, Path]()
    for library in (library for offload in offloads for library in offload.libraries):
        if library.shipped and library.path:
            path = library.path.resolve()
            if shipped.setdefault(library.name, path) != path or library.name.lower() in taken:
                message = f'two files of the bundle would be named "{library.name}"'
                remedy = 'Change "name" or "files", or list only one of the libraries.'
                raise InputError(message, where=library.where, remedy=remedy)
    return replace(files, vendor_libraries=tuple(shipped))
