"""Write a tree into a folder, without losing anything that tvmpack did not put there."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from tvmpack.errors import InputError
from tvmpack.integrity import identify

RECORD = ".tvmpack-export.json"
FORMAT_VERSION = 1
_NAMES_SHOWN = 10
_REMEDY = "Choose another folder with --out, or add --force to overwrite."


def check(folder: Path, force: bool) -> None:
    """What can be refused before there is a tree."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise InputError(f"{folder} is not a folder", remedy="Choose another with --out.")
    if force or not folder.exists() or not any(folder.iterdir()):
        return
    recorded = _recorded(folder)
    if recorded is None:
        message = f"{folder} exists, and is not a tree that tvmpack export wrote"
        raise InputError(message, remedy=_REMEDY)
    _refuse(folder, (n for n, old in recorded.items() if _digest(folder / n) not in (old, None)))


def write(folder: Path, files: Mapping[str, str | Path], force: bool) -> None:
    """Files of an earlier export that the tree no longer has are removed. All others stay."""
    folder.mkdir(parents=True, exist_ok=True)
    check(folder, force)
    recorded = _recorded(folder) or {}
    # All is written aside first, so that a full disk leaves the earlier tree whole.
    with tempfile.TemporaryDirectory(prefix=".tvmpack-", dir=folder) as temporary:
        staged = {name: Path(temporary, str(number)) for number, name in enumerate(files)}
        for name, content in files.items():
            if isinstance(content, Path):
                shutil.copyfile(content, staged[name])
            else:
                staged[name].write_text(content, "utf-8", "backslashreplace")
        digests = {name: _digest(path) for name, path in sorted(staged.items())}
        record = Path(temporary, RECORD)
        text = json.dumps({"format_version": FORMAT_VERSION, "files": digests}, indent=1)
        record.write_text(f"{text}\n")
        # One that stays as it is keeps its time, so make does not build it again.
        changing = [name for name in files if _digest(folder / name) != digests[name]]
        if not force:
            _refuse(folder, (n for n in changing if n not in recorded and _digest(folder / n)))
        _refuse_obstacles(folder, changing)
        for name in changing:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            staged[name].replace(folder / name)
        for name in recorded.keys() - files.keys():
            _remove(folder, name, recorded[name])
        record.replace(folder / RECORD)


def _refuse(folder: Path, changed: Iterable[str]) -> None:
    if names := sorted(changed):
        more = [f"and {len(names) - _NAMES_SHOWN} more"] * (len(names) > _NAMES_SHOWN)
        raise InputError(
            f"{folder} has files that were changed or added since it was exported",
            detail="\n".join([*names[:_NAMES_SHOWN], *more]),
            remedy=_REMEDY,
        )


def _refuse_obstacles(folder: Path, names: Iterable[str]) -> None:
    """A folder where a file must go, or the reverse. Even --force removes neither."""
    for name in names:
        path = folder / name
        parents = [folder / parent for parent in Path(name).parents]
        blocked = [p for p in parents if os.path.lexists(p) and not p.is_dir()]
        if blocked := blocked + [path] * (path.is_dir() and not path.is_symlink()):
            raise InputError(f"{blocked[0]} is in the way of {name}", remedy="Move it away.")


def _remove(folder: Path, name: str, digest: str) -> None:
    """One that the user changed is in nobody's way, so it stays."""
    if _digest(folder / name) == digest:
        (folder / name).unlink()
        with suppress(OSError):
            for parent in list(Path(name).parents)[:-1]:
                (folder / parent).rmdir()


def _recorded(folder: Path) -> dict[str, str] | None:
    """Each file's hash as it was written. None without a record that can be trusted."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
        version, files = record["format_version"], dict(record["files"])
        paths = list(map(PurePosixPath, files))
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
    leaves = any(p.is_absolute() or ".." in p.parts or "\0" in str(p) for p in paths)
    return None if leaves or version != FORMAT_VERSION else files


def _digest(path: Path) -> str | None:
    """None where there is nothing. A link or a folder is never what was written."""
    if path.is_symlink() or not path.is_file():
        return "no file" if os.path.lexists(path) else None
    return identify(path).sha256
