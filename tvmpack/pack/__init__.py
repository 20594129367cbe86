"""Make one file of a bundle, to ship it. The same bundle always gives the same bytes.

`contents` lists and checks what goes in, `bom` and `notices` describe it, and `tar` or `wheel`
writes it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from tvmpack import inspection, integrity, whole_file
from tvmpack.bundle import Bundle
from tvmpack.errors import InputError
from tvmpack.pack import tar, wheel
from tvmpack.pack.contents import Contents, gather

# The last second that a gzip header, and so every format here, can hold.
_LATEST_EPOCH = 2**32 - 1


@dataclass(frozen=True)
class Package:
    path: Path
    name: str
    version: str
    bytes: int
    sha256: str
    tag: str | None  # of a wheel
    notes: list[str]


def pack(
    location: str | os.PathLike[str],
    as_wheel: bool,
    output: str | None = None,
    name: str | None = None,
    version: str | None = None,
    added: Sequence[Path] = (),
) -> Package:
    """`output` is a folder, by default the current one, or for a tar also a file."""
    bundle = Bundle.open(location)
    report = inspection.inspect(bundle)
    members = gather(bundle, added)
    contents = Contents(
        bundle=bundle,
        report=report,
        name=_checked_name(name or report["name"]),
        given_version=version and _normal_version(version),
        members=members,
        epoch=_source_date_epoch(),
    )
    tag, notes = None, []
    if as_wheel:
        tag, notes = wheel.platform_tag(contents), wheel.notes(contents)
        path = _wheel_path(output, wheel.file_name(contents))
    else:
        path = _tar_path(output, f"{tar.folder_name(contents)}.tar")
    if path.resolve() in [m.source.resolve() for m in members if isinstance(m.source, Path)]:
        raise InputError(f"{path} is a part of the package", remedy="Choose another with -o.")
    with whole_file.writing(path) as file:
        if as_wheel:
            wheel.write(contents, file)
        else:
            tar.write(contents, file, path.name)
    written = integrity.identify(path)
    return Package(path.absolute(), contents.name, contents.version, *written, tag, notes)


def _tar_path(output: str | None, usual: str) -> Path:
    if output is None or output.endswith("/") or os.path.isdir(output):
        return Path(output or ".", usual)
    if not output.endswith(tar.ENDINGS):
        remedy = f"End a folder's name with /, or a file's with {', '.join(tar.ENDINGS)}."
        raise InputError(f"{output} is neither a folder nor the name of a tar", remedy=remedy)
    return Path(output)


def _wheel_path(output: str | None, usual: str) -> Path:
    path = Path(output or ".")
    if path.suffix == ".whl" and path.name != usual:
        remedy = "Give -o a folder. --name and --version change the name."
        raise InputError(f"pip goes by a wheel's name, which must be {usual}", remedy=remedy)
    return path if path.name == usual else path / usual


def _checked_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
        remedy = 'Give --name up to 100 letters, digits, ".", "_" and "-".'
        raise InputError(f'"{name}" cannot name a package', remedy=remedy)
    return name


def _normal_version(text: str) -> str:
    try:
        return str(Version(text))
    except InvalidVersion:
        remedy = "Write it as Python's packages do, such as 1.4.0, 2.0rc1 or 1.4+g3f2a1c."
        raise InputError(f'"{text}" is no version', remedy=remedy) from None


def _source_date_epoch() -> int | None:
    text = os.environ.get("SOURCE_DATE_EPOCH", "")
    if text and not (re.fullmatch(r"[0-9]{1,10}", text) and int(text) <= _LATEST_EPOCH):
        remedy = 'Set it to the seconds since 1970, as "git log -1 --format=%ct" prints them.'
        raise InputError(f'SOURCE_DATE_EPOCH is "{text}", which is no time', remedy=remedy)
    return int(text) if text else None
