"""Compile the generated C, link it with the kernels, and have the result audited."""

from __future__ import annotations

import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from tvmpack.emit import RUNTIME_FOLDER
from tvmpack.emit.needs import Needs
from tvmpack.job import Job
from tvmpack.toolchain import archive, audit, binaries
from tvmpack.toolchain.driver import Arguments, Driver


class Linker:
    """For more in a library, pass `link` the results of `compile`, and libraries as flags."""

    def __init__(self, driver: Driver) -> None:
        self.driver, self.work, self.triple = driver, driver.work, driver.triple

    def compile(
        self,
        source: Path,
        flags: Arguments = (),
        hidden: bool = True,
        problem: str = "its C code did not compile",
        vendors_as: str = "",
    ) -> Path:
        """An object in the work folder, from C, or from C++ if the file's name says so.

        A vendor's code has `vendors_as`, its object's name. It must not find the runtime's headers.
        """
        is_c = source.suffix == ".c"
        compiled = self.work / f"{vendors_as or source.name}.o"
        driver = self.driver
        compiler, cflags = driver.cc if is_c else driver.cxx, driver.toolchain.cflags
        arguments: list[str | Path] = ["-std=c11" if is_c else "-std=c++17", "-O2", "-fwrapv"]
        if not vendors_as:
            compiler, cflags = driver.for_any_cpu
            arguments += ["-iquote", RUNTIME_FOLDER]
        arguments += [*flags, *cflags]
        # These come last, to beat an SDK's. Debug information holds paths, and only machine code
        # can be audited.
        if self.triple.system != "windows":
            arguments += ["-fPIC", f"-fvisibility={'hidden' if hidden else 'default'}"]
        # Zig records the object's own path for Windows unless it strips.
        arguments += [
            "-s" if self.driver.is_bundled else "-g0",
            "-fno-lto",
            "-c",
            source,
            "-o",
            compiled,
        ]
        driver.run(problem, arguments, compiler)
        audit.check_objects(self.driver, [compiled])
        return compiled

    def link(
        self,
        job: Job,
        compiled: Sequence[Path],
        kernels: Sequence[Path],
        exports: Sequence[str],
        folder: Path,
        libraries: Sequence[str] = (),
    ) -> Needs:
        """Writes the job's library into `folder`. `libraries` are flags or paths of more."""
        audit.check_objects(self.driver, kernels)
        for path in kernels:
            binaries.make_private(path, self.triple.system)
        objects, files = [*compiled, *kernels], job.files
        # Not beside the objects, whose names a recipe's could be.
        made = self.work / "linked"
        made.mkdir()
        if job.static:
            archive.separate_symbols(self.driver, job.name, objects)
            archive.write(self.driver, objects, made / files.library)
            # Only a link shows whether the objects are complete, and what they need.
            visible = sorted({*exports, *archive.symbols(self.driver, compiled)})
            needs = self.link_shared(objects, visible, self.work / "trial.library", libraries)
        else:
            flags = list(libraries)
            if files.import_library:
                flags += ["-Xlinker", "--out-implib", "-Xlinker", str(made / files.import_library)]
            needs = self.link_shared(objects, exports, made / files.library, flags)
        for name in filter(None, [files.library, files.import_library]):
            shutil.copy(made / name, folder / name)
        return needs

    def link_shared(
        self,
        objects: Sequence[Path],
        exports: Sequence[str],
        library: Path,
        flags: Sequence[str] = (),
        problem: str = "its library did not link",
    ) -> Needs:
        driver = self.driver
        arguments: list[str | Path] = ["-shared", "-O2", *driver.toolchain.cflags, *objects]
        # A sanitizer's reports name functions by their symbols.
        arguments += [] if audit.is_sanitized(driver.flags) else ["-s"]
        if self.triple.system == "linux":
            arguments.append("-Wl,--as-needed")
        # Ours come after the user's, so that those of an SDK cannot undo them.
        arguments += [*flags, *driver.toolchain.ldflags, *self._system_flags(exports, library)]
        # With fast maths, GCC links in code that makes the whole process flush denormals to zero.
        arguments += ["-O2", "-fno-fast-math", "-fno-unsafe-math-optimizations", "-o", library]
        driver.link(problem, arguments)
        command = shlex.join([*driver.cc, *map(str, arguments)])
        return audit.check_library(driver, library, exports, [*driver.flags, *flags], command)

    def _system_flags(self, exports: Sequence[str], library: Path) -> list[str | Path]:
        if self.triple.system == "macos":
            return [f"-Wl,-install_name,@rpath/{library.name}"]
        # Devices need not have libgcc_s.
        helpers = [] if self.driver.is_bundled else ["-static-libgcc"]
        if self.triple.system == "windows":
            listing = self.work / "exports.def"
            listing.write_text("EXPORTS\n" + "".join(f"{symbol}\n" for symbol in exports))
            timeless = [] if self.driver.is_bundled else ["-Wl,--no-insert-timestamp"]
            return [listing, *helpers, *timeless]
        script = self.work / "exports.map"
        script.write_text("{\nglobal:\n" + "".join(f"{s};\n" for s in exports) + "local: *;\n};\n")
        options = [
            f"-soname={library.name}",
            f"-z,max-page-size={audit.page_size(self.triple)}",
            "-z,noexecstack",
        ]
        # Clang leaves a sanitizer's functions for the program to bring.
        options += [] if audit.is_sanitized(self.driver.flags) else ["--no-undefined"]
        # Android has its threads in libc, and no libpthread.
        system = ["-lm", "-ldl"] if self.triple.abi == "android" else ["-lm", "-lpthread", "-ldl"]
        # Not with -Wl, which would split the path at its commas.
        exported = ["-Xlinker", f"--version-script={script}"]
        return [*exported, *(f"-Wl,{option}" for option in options), *helpers, *system]
