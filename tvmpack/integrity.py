"""Whether a bundle's files are still those that were built."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tvmpack.bundle import MANIFEST, Bundle
from tvmpack.errors import COPY_AGAIN, BundleError

SUMS = "SHA256SUMS"


class Identity(NamedTuple):
    bytes: int
    sha256: str


class Fault(NamedTuple):
    file: str
    problem: str


def identify(path: Path) -> Identity:
    digest, size = hashlib.sha256(), 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
            size += len(chunk)
    return Identity(size, digest.hexdigest())


def recorded(bundle: Bundle) -> dict[str, Identity]:
    """What the manifest says of every other file."""
    files = bundle.manifest["files"]
    for name in dict.fromkeys([bundle.manifest["library"], bundle.manifest["params"], *files]):
        file = files.get(name)
        if not (
            isinstance(file, dict)
            and type(file.get("bytes")) is int
            and re.fullmatch(r"[0-9a-f]{64}", str(file.get("sha256")))
        ):
            raise BundleError(
                f"{bundle.path / MANIFEST} is damaged",
                detail=f"it has no size and hash for {name}",
                remedy=COPY_AGAIN,
            )
    return {name: Identity(file["bytes"], file["sha256"]) for name, file in files.items()}


def check(bundle: Bundle) -> tuple[list[str], list[Fault]]:
    """The files that were checked, and what is wrong with them.

    An unpacked tar has a list of sums too, which covers the manifest itself.
    """
    built = recorded(bundle)
    sums, faults = _read_sums(bundle.path / SUMS)
    names = list(dict.fromkeys([*built, *sums]))
    for name in names:
        if found := problem(bundle.path / name, built.get(name), sums.get(name)):
            faults.append(Fault(name, found))
    return names, faults


def sums_text(digests: dict[str, str]) -> str:
    """As sha256sum writes it, for names without a backslash or a line break."""
    return "".join(f"{digest}  {name}\n" for name, digest in sorted(digests.items()))


def _read_sums(path: Path) -> tuple[dict[str, str], list[Fault]]:
    sums, faults = {}, []
    try:
        for number, line in _lines(path):
            if match := re.fullmatch(r"([0-9a-f]{64}) [ *](?:\./)?([^/\0]+)", line):
                sums[match[2]] = match[1]
            else:
                faults.append(Fault(SUMS, f"line {number} is not a hash and a file's name"))
    except FileNotFoundError:
        pass
    except OSError as error:
        faults.append(Fault(SUMS, f"cannot be read: {error.strerror}"))
    return sums, faults


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    lines = path.read_text("utf-8", errors="replace").split("\n")
    return ((number, line) for number, line in enumerate(lines, 1) if line)


def problem(path: Path, built: Identity | None, summed: str | None = None) -> str | None:
    try:
        if not path.is_file():
            return "is missing"
        found = identify(path)
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    if built and found.bytes != built.bytes:
        return f"has {found.bytes} bytes, not {built.bytes}"
    if built and found != built:
        return "differs from its hash in the manifest"
    if summed and found.sha256 != summed:
        return f"differs from its hash in {SUMS}"
    return None
