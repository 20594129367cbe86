"""Run a target's C compiler, whether it is the bundled one, the user's or an SDK's."""

from __future__ import annotations

import glob
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from tvmpack.errors import ToolchainError
from tvmpack.job import CpuTarget, Job, Toolchain
from tvmpack.reads import Reads, tidy
from tvmpack.reads.commands import CommandReads
from tvmpack.reads.scripts import add_script
from tvmpack.toolchain import bundled, sdk

Arguments = Sequence[str | Path]

_CPU_FLAG = re.compile(r"-m(arch=|cpu=|fpu=|avx|s?sse[34]|fma|bmi|lzcnt|popcnt|movbe|f16c|xop|tbm)")
# Some compilers were built with a default that is not the oldest.
_OLDEST_CPU = {
    "x86_64": ["-march=x86-64"],
    "aarch64": ["-march=armv8-a"],
    "arm": ["-march=armv7-a", "-mfpu=vfpv3-d16"],
    "riscv64": ["-march=rv64gc"],
}


class CommandError(ToolchainError):
    """A compiler or linker ran, and failed."""

    printed = ""


class Driver:
    """Making one finds the toolchain's parts, and raises ToolchainError for one that is missing.

    `toolchain` is then complete: it has the compiler, sysroot and flags of an SDK's script.
    """

    def __init__(
        self,
        name: str,
        target: CpuTarget,
        toolchain: Toolchain,
        folder: Path,
        work: Path,
        use_cache: bool = True,
        has_vendor_code: bool = False,
    ) -> None:
        self._has_vendor_code = has_vendor_code
        self.name, self.target, self.toolchain = name, target, toolchain
        self.folder, self.work, self.triple = folder, work, target.triple
        self.reads = Reads()  # by all the commands that it runs
        variables = dict(os.environ)
        if toolchain.env_script:
            self.toolchain, variables = self._read_script(toolchain.env_script)
        # So that a vendor's __DATE__ does not change the bundle from day to day.
        variables["SOURCE_DATE_EPOCH"] = variables.get("SOURCE_DATE_EPOCH") or "0"
        self.environment = {**variables, **dict(toolchain.env)}
        self.is_bundled = not self.toolchain.cc
        self.environment.update(bundled.variables(work, use_cache))
        sysroot = self.toolchain.sysroot
        if sysroot and not sysroot.is_dir():
            raise self.error(f"its sysroot {sysroot} is not a folder", "Correct the path.")
        # Some compilers would quietly use their own C library instead.
        if sysroot and not any((sysroot / name).is_dir() for name in ("usr", "lib", "include")):
            remedy = "Name the folder that stands for the device's /."
            raise self.error(f"its sysroot {sysroot} has no usr, lib or include", remedy)
        self.cc = self._command("cc")

    @staticmethod
    def for_job(job: Job, work: Path, use_cache: bool = True) -> Driver:
        name, has_vendor_code = job.target_name, bool(job.offloads)
        return Driver(name, job.target, job.toolchain, job.folder, work, use_cache, has_vendor_code)

    @property
    def is_customised(self) -> bool:
        """Whether it is anything but the bundled compiler as it comes."""
        toolchain = self.toolchain
        return any([toolchain.cc, toolchain.cxx, toolchain.sysroot, toolchain.env, self.flags])

    @property
    def flags(self) -> list[str]:
        """All that the user or the SDK has added."""
        return [*self.toolchain.cc[1:], *self.toolchain.cflags, *self.toolchain.ldflags]

    @property
    def for_any_cpu(self) -> tuple[list[str], tuple[str, ...]]:
        """`cc` and `cflags` for our own C, which must run far enough to check the CPU."""
        cflags = [word for word in self.toolchain.cflags if not _CPU_FLAG.match(word)]
        cc = [word for word in self.cc if self.is_bundled or not _CPU_FLAG.match(word)]
        if self.triple.system == "linux" and self.triple.abi != "android" and not self.is_bundled:
            cflags += _OLDEST_CPU[self.triple.architecture]
        return cc, tuple(cflags)

    @property
    def cxx(self) -> list[str]:
        return self._command("cxx")

    @property
    def fallback(self) -> str:
        """Ends a remedy."""
        if self.is_bundled or self.triple.abi == "android":
            return "."
        return ', or remove "toolchain" to use the bundled compiler.'

    def version(self) -> str:
        if self.is_bundled:
            return bundled.version()
        line = self.run("its compiler gives no version", ["--version"]).partition("\n")[0]
        return line.strip()

    def link(self, problem: str, arguments: Arguments, program: Sequence[str] = ()) -> None:
        if self.is_bundled and self.succeeds([*arguments, bundled.WITHOUT_HELPERS], program):
            return
        self.run(problem, arguments, program)

    def succeeds(self, arguments: Arguments, program: Sequence[str] = ()) -> bool:
        try:
            self.run("", arguments, program)
        except ToolchainError:
            return False
        return True

    def run(self, problem: str, arguments: Arguments, program: Sequence[str] = ()) -> str:
        """What the C compiler, or else `program`, prints. `problem` describes its failure."""
        command = [*(program or self.cc), *map(str, arguments)]
        noting = CommandReads(
            self.reads, command, self.folder, self.work, self.environment.get("PATH")
        )
        telling = noting.flags(self.is_bundled)
        result = self._execute([*command, *telling])
        if result.returncode and telling:
            # Without them, its messages are not buried.
            result = self._execute(command)
            if not result.returncode:
                self.reads.unrepeatable.add(f"{command[0]} does not take {' '.join(telling[:2])}")
        noting.note(result.stdout)
        if result.returncode:
            detail = "\n".join([shlex.join(command), *result.stdout.splitlines()[:20]])
            remedy = f"Correct the toolchain's compiler, sysroot or flags{self.fallback}"
            if not self.is_customised:
                remedy = "Try --no-cache. If that fails too, please report it."
            known = self.error(problem, remedy, detail)
            failure = CommandError(known.message, where=known.where, detail=detail, remedy=remedy)
            failure.printed = result.stdout
            raise failure
        return result.stdout

    def error(self, problem: str, remedy: str, detail: str = "") -> ToolchainError:
        message = f'target "{self.name}": {problem}'
        where = self.toolchain.where or self.target.where
        return ToolchainError(message, where=where, detail=detail, remedy=remedy)

    def _execute(self, command: Sequence[str]) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                command,
                cwd=self.folder,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                check=False,
            )
        except OSError as error:
            remedy = f"Check that it is a program for this machine{self.fallback}"
            raise self.error(f"{command[0]} cannot be run: {error.strerror}", remedy) from None

    def _command(self, key: str) -> list[str]:
        given: tuple[str, ...] = getattr(self.toolchain, key)
        if given:
            command = [self._find(given[0]), *given[1:]]
        elif not self.is_bundled:
            return self.cc  # gcc and Clang know C++ by a file's name
        elif self.triple.abi == "android":
            remedy = 'Add "toolchain: android-ndk", and set ANDROID_NDK_HOME.'
            raise self.error("the bundled compiler does not have Android's C library", remedy)
        else:
            # The oldest glibc serves any floor, but the user's own libraries may need a newer one.
            glibc = self.target.glibc if self.toolchain.ldflags or self._has_vendor_code else None
            command = bundled.command(self.triple, glibc, "c++" if key == "cxx" else "cc")
        sysroot = self.toolchain.sysroot
        return [*command, f"--sysroot={sysroot}"] if sysroot else command

    def _find(self, program: str) -> str:
        found = shutil.which(program, path=self.environment.get("PATH"))
        if found:
            return os.path.abspath(found)
        if os.path.isfile(program) and os.path.isabs(program):
            raise self.error(f'its compiler "{program}" is not executable', "Run chmod +x on it.")
        remedy = f"Install it, correct its path{self.fallback}"
        raise self.error(f'its compiler "{program}" is not found', remedy)

    def _read_script(self, pattern: Path) -> tuple[Toolchain, dict[str, str]]:
        """The file's name may have wildcards, since it holds the name of the SDK's CPU."""
        names = sorted(glob.glob(pattern.name, root_dir=pattern.parent))
        scripts = [pattern] if pattern.is_file() else [pattern.parent / name for name in names]
        if not scripts or not scripts[0].is_file():
            remedy = "Install the SDK, or correct the path."
            raise self.error(f"its env_script {pattern} is not a file", remedy)
        if len(scripts) > 1:
            problem = f"its env_script {pattern} matches {len(scripts)} files"
            raise self.error(problem, 'Name one of them in "env_script".', "\n".join(names))
        add_script(self.reads, tidy(str(scripts[0])), os.environ.get("PATH"))
        try:
            return sdk.with_script(self.toolchain, scripts[0])
        except sdk.ScriptError as error:
            problem, printed = error.args
            remedy = "Check that it works in a shell. An SDK that was moved must be relocated."
            raise self.error(f"its env_script {scripts[0]} {problem}", remedy, printed) from None
