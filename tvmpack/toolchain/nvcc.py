"""nvcc, for an offload's .cu files. Their host code needs it: NVRTC compiles only device code."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tvmpack.errors import ToolchainError
from tvmpack.job import GpuTarget
from tvmpack.toolchain import audit
from tvmpack.toolchain.driver import CommandError, Driver


@dataclass(frozen=True)
class Nvcc:
    driver: Driver
    command: list[str]
    includes: list[str]
    runtime: list[str]  # the flags that link the CUDA runtime statically

    def compile(self, source: Path, flags: Sequence[str], gpu: GpuTarget, name: str) -> Path:
        """Machine code for each architecture, and PTX for later ones, as our own kernels have."""
        compiled, newest = self.driver.work / f"{name}.o", max(gpu.architectures)
        arguments = ["-std=c++17", "-O2", "-Xcompiler=-fPIC,-fvisibility=hidden"]
        arguments += [f"-gencode=arch=compute_{n},code=sm_{n}" for n in gpu.architectures]
        arguments += [f"-gencode=arch=compute_{newest},code=compute_{newest}", *flags]
        self.driver.run("nvcc failed", [*arguments, "-c", source, "-o", compiled], self.command)
        audit.check_objects(self.driver, [compiled])
        return compiled


def find(driver: Driver, where: str) -> Nvcc:
    """Where the compiler of our own kernels looks for it."""
    choice = os.environ.get("TVMPACK_CUDA_COMPILER", "")
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), None, "/usr/local/cuda"]
    found = [shutil.which("nvcc", path=f"{home}/bin" if home else None) for home in homes]
    program = shutil.which(choice) if choice else next(filter(None, found), None)
    if program is None:
        remedy = "Install the CUDA toolkit, and put its nvcc on PATH or set CUDA_HOME."
        if choice:
            remedy = f'TVMPACK_CUDA_COMPILER is "{choice}": unset it, or set it to an nvcc.'
        raise ToolchainError(
            "a .cu source needs nvcc, and none is found", where=where, remedy=remedy
        )
    command = [os.path.abspath(program)]
    if not driver.is_bundled:
        host, *flags = driver.cxx
        command += ["-ccbin", host, *(f"-Xcompiler={flag}" for flag in flags if "," not in flag)]
    try:
        # It prints the folders that its profile names, without reading the file.
        settings = driver.run("", ["--dryrun", "-c", "unit.cu"], command)
    except CommandError as error:
        remedy = "It needs a g++ that it supports."
        raise ToolchainError(
            "nvcc fails", where=where, detail=error.detail, remedy=remedy
        ) from None

    def folders(variable: str, flag: str) -> list[str]:
        line = re.search(rf"^#\$ {variable}=(.*)", settings, re.MULTILINE)
        words = shlex.split(line[1]) if line else []
        return [word.removeprefix(flag) for word in words if word.startswith(flag)]

    libraries = folders("LIBRARIES", "-L")
    # PyPI's toolkit has lib where its profile says lib64.
    libraries += [folder.removesuffix("64") for folder in libraries]
    archives = (Path(folder, "libcudart_static.a") for folder in libraries)
    runtime = next((str(path) for path in archives if path.is_file()), "-lcudart_static")
    return Nvcc(driver, command, folders("INCLUDES", "-I"), [runtime, "-lrt"])
