"""A program as an input. A script stands also for the programs, files and variables it names."""

from __future__ import annotations

import os
import re
import shutil

from tvmpack.reads import Reads, tidy

_MAX_BYTES = 1 << 20
_MAX_DEPTH = 3
# Shells keep these up to date, so they say nothing of a build.
SHELL_VARIABLES = ("_", "PWD", "OLDPWD", "SHLVL")


def add_program(reads: Reads, name: str, search: str | None, depth: int = 0) -> None:
    """`search` is the PATH that it runs with."""
    if "/" not in name:
        reads.programs.add(name)
    found = shutil.which(name, path=search)
    if found is None:
        return
    path = tidy(os.path.abspath(found))
    if "/" in name:
        reads.add_path(path)
    if _start_of(path, 2) == b"#!":
        add_script(reads, path, search, depth)


def add_script(reads: Reads, path: str, search: str | None, depth: int = 0) -> None:
    reads.add_path(path)
    if depth >= _MAX_DEPTH:
        return
    # Without its comments, and the files that it writes to.
    text = re.sub(r"(?m)^\s*#.*|>+\s*\S+", "", os.fsdecode(_start_of(path, _MAX_BYTES)))
    folders = {os.path.dirname(path), os.path.dirname(os.path.realpath(path))}
    quoted = re.findall(r"""(?<=["'])/[^"'\n\0]+""", text)
    for word in {*re.findall(r"[\w./+-]+", text), *quoted}:
        if re.fullmatch(r"[A-Z][A-Z0-9_]+", word) and word not in (*SHELL_VARIABLES, "PATH"):
            reads.variables.add(word)
        elif "/" not in word and shutil.which(word, path=search):
            add_program(reads, word, search, depth + 1)
        # What follows "$HERE/" may be beside the script.
        ends = {word.lstrip("/"), word.partition("/")[2]}
        beside = [f"{folder}/{end}" for folder in folders for end in ends]
        for file in map(tidy, filter(os.path.isfile, [word] * (word[0] == "/") + beside)):
            if os.access(file, os.X_OK) and file != path:
                add_program(reads, file, search, depth + 1)
            else:
                reads.add_path(file)


def _start_of(path: str, count: int) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(count)
    except OSError:
        return b""
