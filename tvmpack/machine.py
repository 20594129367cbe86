"""Quick looks at this machine. It imports little, since a build with nothing to do needs it."""

from __future__ import annotations

import hashlib
import os
import stat
import time

# What changes whenever a file's content does: its device, inode, size, and both its times.
Signature = list[int]

# Code that has changed since then may not be the code that this process runs.
IMPORTED = time.time_ns()

_CPU_LINES = ("vendor_id", "cpu family", "model", "stepping", "flags", "Features", "isa", "uarch")
# File systems count time in ticks. The coarsest have none shorter than two seconds.
_SECOND = 10**9


def signature(path: str | int) -> Signature:
    """Empty if there is nothing. It starts with whether it is a regular file."""
    try:
        s = os.stat(path)
    except (OSError, ValueError):
        return []
    return [stat.S_ISREG(s.st_mode), s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns]


def is_older(found: Signature, moment: int) -> bool:
    """Whether it was last changed before that time. Nothing can set the time that this uses."""
    return not found or found[-1] + 2 * _SECOND * (found[-1] % _SECOND == 0) < moment


def is_settled(found: Signature) -> bool:
    """Whether a change from now on would show in its times."""
    return is_older(found, time.time_ns() - _SECOND // 50)


def touch(path: str, moment: int, expected: Signature) -> Signature:
    """Sets its time and gives its new signature, if it is still the expected file."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if signature(descriptor) != expected:
            return []
        os.utime(descriptor, ns=(moment, moment))
        return signature(descriptor)
    finally:
        os.close(descriptor)


def digest_of(content: str | bytes) -> str:
    data = content.encode("utf-8", "surrogatepass") if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()


def cpu() -> str:
    """All that decides what "native" means."""
    try:
        with open("/proc/cpuinfo", errors="replace") as file:
            lines = file.read(1 << 14).partition("\n\n")[0].splitlines()
    except OSError:
        lines = []
    known = [line for line in lines if line.startswith((*_CPU_LINES, "CPU "))]
    return digest_of(repr(known or os.uname()))


def cache_folder() -> str:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.abspath(os.environ.get("TVMPACK_CACHE") or os.path.join(base, "tvmpack"))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))
