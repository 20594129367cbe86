"""Compile the generated C, and link it with the kernels."""

from __future__ import annotations

import importlib.util
import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from tvmpack.emit import RUNTIME_FOLDER
from tvmpack.errors import ToolchainError
from tvmpack.job import Job
from tvmpack.toolchain import elf

OLDEST_GLIBC = "2.17"
# The largest page that a target may have is 64 KB on AArch64, and 16 KB for Android on x86-64.
_PAGE_SIZES = {"x86_64": 16384, "aarch64": 65536, "arm": 65536, "riscv64": 65536}
# Zig takes seconds to build its helper library, which few kernels need: try without it first.
_LEAN = "-rtlib=none"
_PROBE = """#include <pthread.h>
#ifdef __GLIBC__
__attribute__((visibility("default"))) const char probe[] = "built against glibc";
#else
int probe;
#endif
"""


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("TVMPACK_CACHE") or Path(base) / "tvmpack").absolute()


class Linker:
    def __init__(self, job: Job, work: Path, use_cache: bool = True) -> None:
        self.job, self.work, self.toolchain = job, work, job.toolchain
        triple = job.target.triple
        self._environment = dict(os.environ)
        if self.toolchain.cc:
            self._command = list(self.toolchain.cc)
        else:
            floor = f".{OLDEST_GLIBC}" if triple.abi == "gnu" else ""
            floor = floor.replace("17", "27") if triple.architecture == "riscv64" else floor
            abi = triple.abi + "eabihf" * (triple.architecture == "arm")
            target = f"{triple.architecture}-linux-{abi}{floor}"
            self._command = [_bundled_compiler(), "cc", "-target", target]
            # The global cache holds the stubs of libc, which take seconds to make.
            shared = _writable(cache_folder() / "zig") if use_cache else None
            self._environment["ZIG_GLOBAL_CACHE_DIR"] = str(shared or work / "zig")
            self._environment["ZIG_LOCAL_CACHE_DIR"] = str(work / "zig")
        if self.toolchain.sysroot:
            self._command.append(f"--sysroot={self.toolchain.sysroot}")

    def check(self) -> None:
        """Before the slow work: does the compiler exist, and build for this target's machine?"""
        cc, sysroot = self.toolchain.cc, self.toolchain.sysroot
        flags = [*self.toolchain.cflags, *self.toolchain.ldflags]
        if not (cc or sysroot or flags):
            return
        bundled = 'or remove "toolchain" to use the bundled compiler.'
        if cc and not shutil.which(cc[0]):
            raise self._error(f'its compiler "{cc[0]}" is not found', f"Install it, {bundled}")
        if sysroot and not sysroot.is_dir():
            raise self._error(f"its sysroot {sysroot} is not a folder", "Correct the path.")
        probe, library = self.work / "probe.c", self.work / "probe.so"
        probe.write_text(_PROBE)
        self._run("its compiler cannot link", ["-shared", "-fPIC", probe, *flags, "-o", library])
        if not library.is_file():
            raise self._error("its compiler wrote no library", f'Check "cc", {bundled}')
        built, wanted = elf.architecture(library), self.job.target.triple.architecture
        if built != wanted:
            problem = f"it is for {wanted}, but its compiler builds for {built}"
            raise self._error(problem, f"Use {wanted}-linux-gnu-gcc, {bundled}")
        abi = self.job.target.triple.abi
        if (b"built against glibc" in library.read_bytes()) != (abi == "gnu"):
            uses = "does not use" if abi == "gnu" else "uses"
            problem = f"it is for linux-{abi}, but its compiler {uses} glibc"
            raise self._error(problem, f"Correct -mtriple, {bundled}")

    def warm_up(self) -> None:
        """Have the bundled compiler make its stubs of libc, while there is nothing to link yet."""
        if not self.toolchain.cc:
            probe = self.work / "warm.c"
            probe.write_text(_PROBE)
            self._succeeds(["-shared", "-s", "-O2", _LEAN, probe, "-o", probe.with_suffix(".so")])

    def link(
        self, source: Path, objects: Sequence[Path], exports: Sequence[str], library: Path
    ) -> list[str]:
        """Returns the shared libraries that the result needs."""
        script = self.work / "exports.map"
        script.write_text("{\nglobal:\n" + "".join(f"{s};\n" for s in exports) + "local: *;\n};\n")
        page = _PAGE_SIZES[self.job.target.triple.architecture]
        compiled = self.work / "library.o"
        flags = [
            "-std=c11",
            "-O2",
            "-fPIC",
            "-fwrapv",
            "-fvisibility=hidden",
            "-iquote",
            str(RUNTIME_FOLDER),
        ]
        self._run(
            "its C code did not compile",
            [*flags, *self.toolchain.cflags, "-c", source, "-o", compiled],
        )
        linker_flags = [
            f"-soname={library.name}",
            f"-z,max-page-size={page}",
            "-z,noexecstack",
            "--no-undefined",
            "--as-needed",
        ]
        arguments: list[str | Path] = ["-shared", "-s", "-O2", *self.toolchain.cflags]
        arguments += [compiled, *objects]
        # Not with -Wl, which would split the path at its commas.
        arguments += ["-Xlinker", f"--version-script={script}"]
        arguments += [f"-Wl,{flag}" for flag in linker_flags]
        arguments += [*self.toolchain.ldflags, "-lm", "-lpthread", "-ldl", "-o", library]
        if self.toolchain.cc or not self._succeeds([*arguments, _LEAN]):
            self._run("its library did not link", arguments)
        return elf.needed_libraries(library)

    def version(self) -> str:
        if not self.toolchain.cc:
            return f"zig {metadata.version('ziglang')}"
        line = self._run("its compiler gives no version", ["--version"]).partition("\n")[0]
        return line.strip()

    def _succeeds(self, arguments: Sequence[str | Path]) -> bool:
        try:
            self._run("", arguments)
        except ToolchainError:
            return False
        return True

    def _run(self, problem: str, arguments: Sequence[str | Path]) -> str:
        command = [*self._command, *map(str, arguments)]
        try:
            result = subprocess.run(
                command,
                cwd=self.job.folder,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                check=False,
            )
        except OSError as error:
            raise self._error(f"{command[0]} cannot be run: {error.strerror}", "") from None
        if result.returncode:
            detail = "\n".join([shlex.join(command), *result.stdout.splitlines()[:20]])
            raise self._error(problem, "The compiler's own words are above.", detail)
        return result.stdout

    def _error(self, problem: str, remedy: str, detail: str = "") -> ToolchainError:
        message = f'target "{self.job.target_name}": {problem}'
        return ToolchainError(message, where=self.toolchain.where, detail=detail, remedy=remedy)


def _bundled_compiler() -> str:
    spec = importlib.util.find_spec("ziglang")
    if spec is None or spec.origin is None:
        raise ToolchainError("the bundled compiler is missing", remedy='Run "pip install ziglang".')
    return str(Path(spec.origin).with_name("zig"))


def _writable(folder: Path) -> Path | None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return folder if os.access(folder, os.W_OK) else None
