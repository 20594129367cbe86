"""Read or write a file whole or not at all. It imports little, for a build with nothing to do."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from tvmpack.errors import InputError


def read(path: str | os.PathLike[str], most: int) -> bytes:
    """It may be a pipe or a device, which has no size to look at. It raises OSError."""
    with open(path, "rb") as file:
        content = file.read(most + 1)
    if len(content) > most:
        raise OSError(errno.EFBIG, f"it is larger than {most >> 20} MB")
    return content


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[str]:
    """The name of a new file, which takes the place of `path` if the block succeeds."""
    folder, name = os.path.split(os.path.abspath(path))
    with suppress(FileExistsError):  # opening the file says better what is wrong
        os.makedirs(folder, exist_ok=True)
    partial = f"{folder}/.{os.fsdecode(os.fsencode(name)[:64])}.{os.urandom(8).hex()}.partial"
    try:
        yield partial
        os.replace(partial, path)
    finally:
        with suppress(OSError):
            os.unlink(partial)


def write(path: str | os.PathLike[str], content: bytes) -> None:
    """For a file of our own. It raises OSError."""
    with replacing(path) as partial, open(partial, "xb") as file:
        file.write(content)


@contextmanager
def writing(path: str | os.PathLike[str], mode: int = 0o666) -> Iterator[BinaryIO]:
    """For a file that the user names, which may be a link. It raises InputError."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            # A pipe or a device, which must not be replaced.
            with open(path, "wb") as file:
                yield file
            return
        with (
            replacing(os.path.realpath(path)) as partial,
            open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file,
        ):
            yield file
    except OSError as error:
        remedy = "Check the folder's permissions and free space, or choose another file."
        raise InputError(f"cannot write {path}: {error.strerror or error}", remedy=remedy) from None
