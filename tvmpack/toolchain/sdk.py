"""Read a toolchain from an SDK's script, such as Yocto's environment-setup-*."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

from tvmpack.job import Toolchain

SECONDS_ALLOWED = 60
# The script's path is an argument, so nothing of the recipe is read as shell code.
_SOURCE = 'script=$1 env=$2; set --; . "$script" >&2 && exec "$env" -0'
_SYSROOTS = ("SDKTARGETSYSROOT", "OECORE_TARGET_SYSROOT", "STAGING_DIR")
# Inherited ones would pass for the SDK's. Yocto's script refuses to run with LD_LIBRARY_PATH.
_CLEARED = ("CC", "CXX", "CPPFLAGS", "CFLAGS", "LDFLAGS", "LD_LIBRARY_PATH", *_SYSROOTS)


class ScriptError(Exception):
    """Its arguments are the problem, and what the script printed."""


def with_script(toolchain: Toolchain, script: Path) -> tuple[Toolchain, dict[str, str]]:
    """The toolchain with the script's settings under the recipe's, and the script's environment."""
    variables = _source(script, dict(toolchain.env))
    sysroot = next((variables[name] for name in _SYSROOTS if variables.get(name)), "")
    folders = [sysroot, variables.get("OECORE_NATIVE_SYSROOT", ""), str(script.parent)]

    def words(name: str) -> tuple[str, ...]:
        try:
            return _split(variables.get(name, ""), folders)
        except ValueError as reason:
            raise ScriptError(f"sets a {name} that cannot be read: {reason}", "") from None

    if not (toolchain.cc or words("CC")):
        raise ScriptError("does not set CC", "")
    merged = replace(
        toolchain,
        cc=toolchain.cc or words("CC"),
        cxx=toolchain.cxx or words("CXX"),
        sysroot=toolchain.sysroot or (Path(sysroot) if sysroot else None),
        cflags=words("CPPFLAGS") + words("CFLAGS") + toolchain.cflags,
        ldflags=words("LDFLAGS") + toolchain.ldflags,
    )
    return merged, variables


def _source(script: Path, given: dict[str, str]) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _CLEARED}
    # Buildroot's script needs bash.
    shell, env = shutil.which("bash") or "/bin/sh", shutil.which("env") or "/usr/bin/env"
    try:
        result = subprocess.run(
            [shell, "-c", _SOURCE, "sh", script, env],
            cwd=script.parent,
            env={**inherited, **given},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=SECONDS_ALLOWED,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise ScriptError(f"did not finish in {SECONDS_ALLOWED} seconds", "") from None
    except OSError as error:
        raise ScriptError(f"cannot be run: {error.strerror}", "") from None
    if result.returncode or not result.stdout:
        printed = result.stderr.decode(errors="replace").strip()
        raise ScriptError(f"stopped with status {result.returncode}", printed[-2000:])
    pairs = (os.fsdecode(item).partition("=") for item in result.stdout.split(b"\0") if item)
    return {name: value for name, _, value in pairs}


def _split(text: str, folders: list[str]) -> tuple[str, ...]:
    """As a shell would, but for spaces in the SDK's own folders, which scripts do not quote."""
    for folder in filter(None, folders):
        text = text.replace(folder, folder.replace(" ", "\0"))
    return tuple(word.replace("\0", " ") for word in shlex.split(text))
