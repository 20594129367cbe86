"""Every failure that a user can meet, each with its exit code."""

from __future__ import annotations

import difflib
import errno
from collections.abc import Iterable, Sequence
from typing import Any

# The remedy for any damage to a bundle.
COPY_AGAIN = "Copy or build the bundle again."


class TvmpackError(Exception):
    """Says what went wrong, where, and what to do about it."""

    exit_code = 70

    def __init__(
        self, message: str, *, where: str = "", detail: str = "", remedy: str = "", trace: str = ""
    ) -> None:
        super().__init__(message)
        self.message = message
        self.where = where
        self.detail = detail
        self.remedy = remedy
        # A traceback from another process, shown only with --debug.
        self.trace = trace

    def __str__(self) -> str:
        notes = [part for part in (self.where, self.detail, self.remedy) if part]
        indented = [f"  {line}" for part in notes for line in part.splitlines()]
        return "\n".join([self.message, *indented])

    def to_json(self) -> dict[str, Any]:
        return {
            "exit_code": self.exit_code,
            "message": self.message,
            "where": self.where,
            "detail": self.detail,
            "remedy": self.remedy,
        }


class InputError(TvmpackError):
    """A bad recipe, command line or input file."""

    exit_code = 2


class ArgumentError(InputError, ValueError):
    """A call's tensors do not fit the entry."""


class SystemRefusal(InputError):
    """What the system may say of any file, through no bug of ours."""

    @staticmethod
    def covers(error: OSError) -> bool:
        names = "EACCES EDQUOT EFBIG EIO ELOOP EMFILE ENAMETOOLONG ENOSPC EROFS"
        return errno.errorcode.get(error.errno or 0) in names.split()

    @staticmethod
    def of(error: OSError) -> SystemRefusal:
        what = f"cannot use {error.filename}" if error.filename else "cannot read or write"
        remedy = "Check the paths, their permissions, the free space, and this process's limits."
        return SystemRefusal(f"{what}: {error.strerror}", remedy=remedy)


class CompileError(TvmpackError):
    """The model is readable, but cannot be compiled."""

    exit_code = 3


class ToolchainError(TvmpackError):
    """The C compiler or linker is missing, unsuitable or failed."""

    exit_code = 4


class BundleError(TvmpackError):
    """A bundle cannot be loaded or run."""

    exit_code = 5


class RunnerError(BundleError):
    """The command that should run a bundle is missing, or failed."""


class NoRunnerError(BundleError):
    """This machine has no means to run a bundle, and none was given."""


class InternalError(TvmpackError):
    """A bug in tvmpack."""


def suggest(name: str, valid: Iterable[str], kind: str) -> str:
    """A remedy for an unknown name: the nearest valid one, else all of them."""
    names = list(valid)
    if not names:
        return f"There are no {kind}."
    by_folded = {candidate.casefold(): candidate for candidate in names}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.5)
    if nearest:
        return f'Did you mean "{by_folded[nearest[0]]}"?'
    shown = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
    return f"The {kind} are: {shown}."


def first_few(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
