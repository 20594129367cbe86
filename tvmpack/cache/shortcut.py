"""Answer a repeated build that has nothing to do, before the command line is even parsed.

Reading a recipe takes several times as long as this. A finished build leaves a note of every path
that it looked at. If the command, the environment and all those paths are as they were, then so
is the result. Any doubt leads to the ordinary build.
"""

from __future__ import annotations

import json
import os
import sys
import time
from typing import Any

from tvmpack import machine, whole_file
from tvmpack.cache import LAYOUT
from tvmpack.errors import InputError
from tvmpack.machine import Signature, cache_folder

# Shells and Make change these from one run to the next.
_VOLATILE = ("_", "OLDPWD", "SHLVL", "MAKEFLAGS", "MFLAGS")


def replay() -> bool:
    """True if the command is done, and its result printed."""
    try:
        note, now = _read(), time.time_ns()
        if note["context"] != _context(note["variables"]) or _changed(
            {**note["inputs"], **note["outputs"]}
        ):
            return False
        # A compiler leaves its outputs newer than its inputs, and Make relies on that.
        note["outputs"] = {p: machine.touch(p, now, found) for p, found in note["outputs"].items()}
        if not all(note["outputs"].values()):
            return False
        if note["depfile"]:
            with whole_file.writing(note["depfile"][0]) as depfile:
                depfile.write(os.fsencode(note["depfile"][1]))
        _write(note)
        print(note["stderr"], end="", file=sys.stderr)
        print(note["stdout"], end="", flush=True)
    except (OSError, ValueError, InputError):
        return False
    return True


def expected_changes() -> list[str] | None:
    """The inputs known to have changed, or None if the cache may well have the result.

    It is a guess, which decides only when the compiler's process starts, and what it imports first.
    """
    options = {word.partition("=")[0] for word in sys.argv}
    if options & {"--help", "--cluster", "--remote-cache"} or "TVMPACK_REMOTE_CACHE" in os.environ:
        return None
    if "--no-cache" in options or not os.path.isdir(f"{cache_folder()}/{LAYOUT}/jobs"):
        return []
    try:
        return _changed(_read()["inputs"]) or None
    except (OSError, ValueError):
        return None


def _read() -> Any:
    with open(_note(), "rb") as file:
        digest, _, content = file.read().partition(b"\n")
    if digest.decode() != machine.digest_of(content):
        raise ValueError("the note is damaged")
    return json.loads(content)


def _changed(signatures: dict[str, Signature]) -> list[str]:
    return [p for p, old in signatures.items() if machine.signature(p)[: len(old) or None] != old]


def leave_note(
    inputs: dict[str, Signature],
    outputs: dict[str, Signature],
    variables: list[str],
    depfile: tuple[str, str] | None,
    stdout: str,
    stderr: str,
) -> None:
    """An input's signature may be cut short. `variables` are those that the build read."""
    note = {"inputs": inputs, "outputs": outputs, "variables": variables, "depfile": depfile}
    _write({**note, "context": _context(variables), "stdout": stdout, "stderr": stderr})


def _write(note: dict[str, object]) -> None:
    content = json.dumps(note).encode()
    whole_file.write(_note(), machine.digest_of(content).encode() + b"\n" + content)


def _note() -> str:
    command = repr([__file__, sys.executable, os.getcwd(), sys.argv])
    return f"{cache_folder()}/{LAYOUT}/notes/{machine.digest_of(command)}"


def _context(variables: list[str]) -> str:
    environment = [(k, v) for k, v in os.environ.items() if k not in _VOLATILE or k in variables]
    terminal = sys.stdout.isatty() and os.get_terminal_size(sys.stdout.fileno()).columns
    return machine.digest_of(
        repr([sorted(environment), terminal, sys.version, sys.path, machine.cpu()])
    )
