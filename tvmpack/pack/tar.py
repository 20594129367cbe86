"""A bundle as a tar of one folder, with its sums, its notices and its bill of materials."""

from __future__ import annotations

import gzip
import lzma
import re
import tarfile
from contextlib import AbstractContextManager, nullcontext
from io import BufferedIOBase
from typing import BinaryIO

from tvmpack import integrity
from tvmpack.pack.bom import bill_of_materials
from tvmpack.pack.contents import Contents, Member
from tvmpack.pack.notices import notices

ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.xz")


def folder_name(contents: Contents) -> str:
    target = re.sub(r"[^\w.+-]+", "_", contents.report["target"]["name"])
    return "-".join(filter(None, [contents.name, contents.given_version, target]))


def write(contents: Contents, file: BinaryIO, file_name: str) -> None:
    """The name's ending chooses the compression."""
    members = [*contents.members, notices(contents), bill_of_materials(contents)]
    sums = integrity.sums_text({member.name: member.identity.sha256 for member in members})
    members.append(Member.of(integrity.SUMS, sums.encode()))
    folder = folder_name(contents)
    with _compressing(file, file_name, contents.time) as stream:
        stream.write(_header(folder, contents.time, 0o755, None))
        for member in members:
            size = member.identity.bytes
            stream.write(_header(f"{folder}/{member.name}", contents.time, member.mode, size))
            stream.writelines(member.chunks())
            stream.write(bytes(-size % tarfile.BLOCKSIZE))
        stream.write(bytes(2 * tarfile.BLOCKSIZE))


def _header(name: str, time: int, mode: int, size: int | None) -> bytes:
    """Without a size it is a folder's. Its owner is 0, and has no name."""
    info = tarfile.TarInfo(name)
    info.type = tarfile.DIRTYPE if size is None else tarfile.REGTYPE
    info.mtime, info.mode, info.size = time, mode, size or 0
    return info.tobuf(tarfile.PAX_FORMAT, "utf-8")


def _compressing(
    file: BinaryIO, file_name: str, time: int
) -> AbstractContextManager[BinaryIO | BufferedIOBase]:
    # Weights hardly shrink, so higher levels only cost time.
    if file_name.endswith("gz"):
        return gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=time)
    if file_name.endswith("xz"):
        return lzma.LZMAFile(file, "wb", preset=1)
    return nullcontext(file)
