"""The files that go into a package, each checked against its hash as it is read."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvmpack import integrity
from tvmpack.bundle import MANIFEST, Bundle
from tvmpack.errors import COPY_AGAIN, BundleError, InputError
from tvmpack.integrity import Identity

BOM = "bom.cdx.json"
NOTICES = "TVMPACK-NOTICES.txt"
# 1980 begins, which is the earliest time that a zip archive can hold.
DEFAULT_EPOCH = 315532800


@dataclass(frozen=True)
class Member:
    name: str
    source: Path | bytes
    identity: Identity
    executable: bool = False

    @staticmethod
    def of(name: str, content: bytes) -> Member:
        return Member(name, content, Identity(len(content), hashlib.sha256(content).hexdigest()))

    @property
    def mode(self) -> int:
        return 0o755 if self.executable else 0o644

    def chunks(self) -> Iterator[bytes]:
        """Raises at the end if they were not what the identity says."""
        if isinstance(self.source, bytes):
            yield self.source
            return
        digest, size = hashlib.sha256(), 0
        try:
            with self.source.open("rb") as file:
                while size <= self.identity.bytes and (chunk := file.read(1 << 20)):
                    digest.update(chunk)
                    size += len(chunk)
                    yield chunk
        except OSError as error:
            message = f"cannot read {self.source}: {error.strerror}"
            raise BundleError(message, remedy=COPY_AGAIN) from None
        if (size, digest.hexdigest()) != self.identity:
            raise BundleError(f"{self.source} differs from its hash", remedy=COPY_AGAIN)


@dataclass(frozen=True)
class Contents:
    bundle: Bundle
    report: dict[str, Any]  # from `inspect`
    name: str
    given_version: str | None
    members: Sequence[Member]
    epoch: int | None  # SOURCE_DATE_EPOCH

    @property
    def version(self) -> str:
        """By default it follows the files, since pip skips a version that it has installed."""
        sums = integrity.sums_text({member.name: member.identity.sha256 for member in self.members})
        return self.given_version or f"0+h{hashlib.sha256(sums.encode()).hexdigest()[:12]}"

    @property
    def time(self) -> int:
        return DEFAULT_EPOCH if self.epoch is None else self.epoch


def gather(bundle: Bundle, added: Sequence[Path]) -> list[Member]:
    """In the order of their names."""
    shared = {path.name for path in bundle.vendor_libraries}
    shared |= set() if bundle.is_static else {bundle.manifest["library"]}
    members = [_manifest(bundle)]
    for name, identity in integrity.recorded(bundle).items():
        members.append(Member(name, bundle.path / name, identity, executable=name in shared))
    members += map(_added, added)
    taken = {BOM.lower(), NOTICES.lower(), integrity.SUMS.lower()}
    for member in members:
        if member.name.lower() in taken:
            message = f'two files of the package would be named "{member.name}"'
            raise InputError(message, remedy="Rename one of them.")
        if re.search(r"[\\\x00-\x1f\ud800-\udfff]", member.name):
            message = f"a package cannot hold a file named {member.name!a}"
            raise InputError(message, remedy="Rename it.")
        taken.add(member.name.lower())
    return sorted(members, key=lambda member: member.name)


def _manifest(bundle: Bundle) -> Member:
    with suppress(OSError, ValueError):
        content = (bundle.path / MANIFEST).read_bytes()
        if json.loads(content) == bundle.manifest:
            return Member.of(MANIFEST, content)
    raise BundleError(f"{bundle.path} changed while it was being packed", remedy="Pack it again.")


def _added(path: Path) -> Member:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"--add takes files, and {path} is none")
        return Member(path.name, path, integrity.identify(path), bool(path.stat().st_mode & 0o100))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
