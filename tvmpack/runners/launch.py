"""The command that starts a target's program: the user's runner, qemu-user, Wine or none."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tvmpack.errors import NoRunnerError
from tvmpack.machine import cache_folder
from tvmpack.toolchain.driver import Driver
from tvmpack.triple import Triple

_GLIBC_LOADERS = {
    "x86_64": "lib64/ld-linux-x86-64.so.2",
    "aarch64": "lib/ld-linux-aarch64.so.1",
    "arm": "lib/ld-linux-armhf.so.3",
    "riscv64": "lib/ld-linux-riscv64-lp64d.so.1",
}
_DEBIAN_NAMES = {"x86_64": "amd64", "aarch64": "arm64", "arm": "armhf", "riscv64": "riscv64"}
_OR_A_RUNNER = "or give --runner a command that reaches such a machine."


@dataclass(frozen=True)
class Launch:
    prefix: tuple[str, ...]  # empty for a program that this machine runs by itself
    environment: dict[str, str] = field(default_factory=dict)
    folder: Path | None = None


def emulator_for(triple: Triple) -> str | None:
    """The program that runs the target's programs here. None if they need none."""
    host = Triple.host()
    if triple.system == "macos" and host.system != "macos":
        message = f"a bundle for {triple} can only be linked on this machine, not run"
        raise NoRunnerError(message, remedy=f"Test it on a Mac, {_OR_A_RUNNER}")
    if triple.abi == "android":
        message = f"a bundle for {triple} runs only on Android"
        raise NoRunnerError(message, remedy="Give --runner a script around adb.")
    if triple.system == "windows":
        names, package = ["wine", "wine64"], "wine"
    elif triple.architecture != host.architecture:
        name = f"qemu-{triple.architecture}"
        names, package = [name, f"{name}-static"], "qemu-user"
    else:
        return None
    for name in filter(shutil.which, names):
        return name
    message = f"a bundle for {triple} needs {names[0]} to run on this machine, and it is not found"
    raise NoRunnerError(message, remedy=f"Install {package}, {_OR_A_RUNNER}")


def choose(driver: Driver, features: Sequence[str], runner: Sequence[str]) -> Launch:
    """`features` are those of the bundle's most demanding code."""
    triple, toolchain = driver.triple, driver.toolchain
    root = libc_root(driver)
    # As variables, so that they reach a qemu inside a script, and yield to its own options.
    defaults = {"WINEDEBUG": "-all"}
    if root:
        defaults["QEMU_LD_PREFIX"] = str(root)
    if cpu := _qemu_cpu(triple, features):
        defaults["QEMU_CPU"] = cpu
    if runner:
        return Launch(tuple(runner), {**defaults, **os.environ})
    if toolchain.runner:
        environment = {**defaults, **os.environ, **dict(toolchain.env)}
        return Launch(toolchain.runner, environment, driver.folder)

    emulator = emulator_for(triple)
    if triple.system == "windows":
        # Not the user's own ~/.wine, and with no offers to install .NET or a browser.
        os.makedirs(cache_folder(), exist_ok=True)
        defaults["WINEPREFIX"] = os.path.join(cache_folder(), "wine")
        defaults["WINEDLLOVERRIDES"] = "mscoree,mshtml,winemenubuilder.exe="
    elif triple.uses_glibc and root is None:
        package = f"libc6-{_DEBIAN_NAMES[triple.architecture]}-cross"
        raise NoRunnerError(
            f"a bundle for {triple} needs that machine's glibc to run here, and it is not found",
            remedy=f"Install {package}, set QEMU_LD_PREFIX to a sysroot, {_OR_A_RUNNER}",
        )
    environment = {**defaults, **os.environ}
    if root:
        environment["QEMU_LD_PREFIX"] = str(root)  # the user's may be for another architecture
    return Launch((emulator,) if emulator else (), environment)


def libc_root(driver: Driver) -> Path | None:
    """A folder of this machine under which the target's dynamic loader is installed."""
    triple = driver.triple
    if triple.system != "linux" or triple.abi == "android":
        return None
    loader = _GLIBC_LOADERS[triple.architecture]
    if triple.abi == "musl":
        loader = f"lib/ld-musl-{triple.architecture}{'hf' * (triple.architecture == 'arm')}.so.1"
    roots: list[str | Path | None] = ["/"]
    if triple.architecture != Triple.host().architecture:
        own = [driver.toolchain.sysroot, _compilers_sysroot(driver)]
        roots = [*own, os.environ.get("QEMU_LD_PREFIX"), f"/usr/{triple.gnu_name}", "/"]
    return next((Path(root) for root in roots if root and Path(root, loader).is_file()), None)


def _compilers_sysroot(driver: Driver) -> str | None:
    """The one that is built into a gcc, as in Buildroot's and Arm's own."""
    if driver.is_bundled or not driver.succeeds(["-print-sysroot"]):
        return None
    return driver.run("", ["-print-sysroot"]).strip()


def _qemu_cpu(triple: Triple, features: Sequence[str]) -> str | None:
    """Only on RISC-V does qemu's default CPU lack features. It gets the narrowest vectors that
    the code allows, since those are what wrong code fails on."""
    if triple.architecture != "riscv64" or "v" not in features:
        return None
    widths = [int(found[1]) for f in features if (found := re.fullmatch(r"zvl(\d+)b", f))]
    return f"rv64,v=true,vlen={max([128, *widths])},vext_spec=v1.0"
