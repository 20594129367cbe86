"""The bundled compiler: `zig cc`, which brings the headers and stubs of each target's libc."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from tvmpack.errors import ToolchainError
from tvmpack.machine import cache_folder, digest_of
from tvmpack.triple import Triple, Version, version_text

# Zig takes seconds to build its helper library, which few kernels need.
WITHOUT_HELPERS = "-rtlib=none"


def program() -> str:
    spec = importlib.util.find_spec("ziglang")
    if spec is None or spec.origin is None:
        raise ToolchainError("the bundled compiler is missing", remedy='Run "pip install ziglang".')
    return str(Path(spec.origin).with_name("zig"))


def version() -> str:
    """From its installer's folder if it can, since importlib.metadata is slow to import."""
    if len(found := [*Path(program()).parent.parent.glob("ziglang-*.dist-info")]) == 1:
        return f"zig {found[0].stem.partition('-')[2]}"
    from importlib import metadata

    return f"zig {metadata.version('ziglang')}"


def oldest_glibc(triple: Triple) -> Version:
    return (2, 27) if triple.architecture == "riscv64" else (2, 17)


def command(triple: Triple, glibc: Version | None = None, language: str = "cc") -> list[str]:
    system = {"macos": "macos.11.0", "windows": "windows-gnu"}.get(triple.system)
    if system is None:
        system = f"linux-{triple.abi}" + "eabihf" * (triple.architecture == "arm")
    if triple.uses_glibc:
        system += f".{version_text(glibc or oldest_glibc(triple))}"
    # Zig's own baseline has NEON, but the runtime must get as far as saying that it is missing.
    cpu = ["-mcpu=generic+v7a+vfp3d16-neon-d32"] if triple.architecture == "arm" else []
    return [program(), language, "-target", f"{triple.architecture}-{system}", *cpu]


def variables(work: Path, use_cache: bool = True) -> dict[str, str]:
    """The global cache holds the stubs of libc, which take seconds to make."""
    shared = _writable(Path(cache_folder(), "zig")) if use_cache else None
    return {
        "ZIG_GLOBAL_CACHE_DIR": str(shared or work / "zig"),
        "ZIG_LOCAL_CACHE_DIR": str(work / "zig"),
    }


def stubs_mark(cc: Sequence[str], environment: Mapping[str, str]) -> Path:
    """A file that says that the stubs for this command have been made. It is cleared with them."""
    return Path(environment["ZIG_GLOBAL_CACHE_DIR"], "o", digest_of(repr([version(), *cc])))


def _writable(folder: Path) -> Path | None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return folder if os.access(folder, os.W_OK) else None
