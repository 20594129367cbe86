"""What a device must have to load a library. The audit finds it, and the manifest says it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Needs:
    libraries: tuple[str, ...]
    float_abi: str
    page_size: int
    glibc: str | None
    macos: str | None
