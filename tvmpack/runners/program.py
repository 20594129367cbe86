"""Build the small C program in runtime/program/ for one bundle's target."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path

from tvmpack import whole_file
from tvmpack.bundle import LINKED, Bundle, linked_mark
from tvmpack.emit import RUNTIME_FOLDER, c_text
from tvmpack.errors import BundleError, InputError, ToolchainError
from tvmpack.job import CpuTarget, Job, Toolchain
from tvmpack.runners import embedding
from tvmpack.runners.launch import libc_root
from tvmpack.toolchain import bundled
from tvmpack.toolchain.driver import Driver
from tvmpack.triple import parse_version

# In the order of `api` in runtime/program/library.c.
FUNCTIONS = (
    "open", "open_memory", "close", "error", "run", "sync", "signature", "resolve",
    "output_shape", "threads", "arena_size", "set_trace", "set_watch",
)  # fmt: skip


def write_program(bundle: Bundle, job: Job | None, path: Path | None) -> Path:
    """For use by hand. Without a path, or with a folder, it is named after the library."""
    with tempfile.TemporaryDirectory(prefix="tvmpack-") as work:
        driver = driver_for(bundle, job, Path(work))
        built = build_program(bundle, driver)
        path = path or bundle.path
        path = path / built.name if path.is_dir() else path
        if path.resolve() in [file.resolve() for file in bundle.files]:
            raise InputError(f"{path} is a part of the bundle", remedy="Choose another with -o.")
        with whole_file.writing(path, 0o777) as file:
            file.write(built.read_bytes())
        is_linked = bundle.is_static or _has_static_libc(bundle, driver)
        if is_linked and path.resolve().parent == bundle.path.resolve():
            with whole_file.writing(path.with_name(f".{path.name}{LINKED}")) as file:
                file.write(linked_mark(path, bundle.whole_library()))
    return path


def driver_for(bundle: Bundle, job: Job | None, work: Path) -> Driver:
    """The job's toolchain if there is a job. A bundle alone names none, so it gets the bundled."""
    triple = bundle.triple
    if job:
        if job.target.triple != triple:
            message = f"{bundle.path} is for {triple}, but its target is now {job.target.triple}"
            raise BundleError(message, remedy='The recipe has changed: run "tvmpack build".')
        return Driver.for_job(job, work)
    if triple.abi == "android":
        message = f"{bundle.path} is for Android, whose programs only the NDK can build"
        raise BundleError(message, remedy="Name the bundle's recipe with --recipe.")
    driver = Driver(bundle.path.name, CpuTarget(triple, ()), Toolchain(), work, work)
    # The objects of a static library may use what only its own glibc has.
    glibc = str(bundle.manifest.get("needs", {}).get("glibc"))
    if bundle.is_static and re.fullmatch(r"\d+(\.\d+)+", glibc):
        newest = max(parse_version(glibc), bundled.oldest_glibc(triple))
        driver.cc = bundled.command(triple, newest)
    return driver


def build_program(bundle: Bundle, driver: Driver, for_trials: bool = False) -> Path:
    """The program, in the driver's work folder."""
    manifest, triple, work = bundle.manifest, driver.triple, driver.work
    library = bundle.whole_library()
    can_watch = all(isinstance(e, dict) and "layers" in e for e in manifest["entries"].values())
    functions = FUNCTIONS if can_watch else FUNCTIONS[:-1]
    symbols = [f"{manifest['name']}_{function}" for function in functions]
    inputs: list[str | Path] = [RUNTIME_FOLDER / "program" / "main.c"]
    is_musl, static_libc = triple.abi == "musl", _has_static_libc(bundle, driver)
    if bundle.is_static:
        inputs += [_table_of_functions(symbols, work), _as_archive(library, work)]
    elif static_libc:
        inputs.append(embedding.write_assembly(library, symbols, work))
    texts = {"NAME": manifest["name"], "LIBRARY": library.name, "PARAMS": manifest["params"]}
    texts["TARGET"] = str(manifest["target"].get("name"))
    lines = [f"#define BUNDLE_{key} {c_text.string(text)}\n" for key, text in texts.items()]
    lines.append(f"#define BUNDLE_LINKED {int(bundle.is_static or static_libc)}\n")
    lines.append(f"#define BUNDLE_FUNCTIONS {len(functions)}\n")
    lines += ["#define BUNDLE_TRIALS\n"] * for_trials
    (work / "bundle.h").write_text("".join(lines))

    program = work / (f"{manifest['name']}-run" + ".exe" * (triple.system == "windows"))
    compiler, cflags = driver.for_any_cpu
    flags = ["-std=c11", "-O2", "-s", "-iquote", str(work), *cflags]
    libraries = [*driver.toolchain.ldflags, *_system_libraries(driver)]
    if static_libc:
        libraries.append("-static")
    elif is_musl and driver.is_bundled:
        libraries.append("-dynamic")
    try:
        problem = "the program that runs its bundle did not build"
        driver.link(problem, [*flags, *inputs, *libraries, "-o", program], compiler)
    except ToolchainError as error:
        if bundle.is_static and not driver.is_customised:
            error.remedy = "If your own toolchain built the bundle, name its recipe with --recipe."
        raise
    return program


def _has_static_libc(bundle: Bundle, driver: Driver) -> bool:
    """A static program needs no musl loader, which few machines have, but it cannot use dlopen."""
    return driver.triple.abi == "musl" and not libc_root(driver) and _needs_only_libc(bundle)


def _needs_only_libc(bundle: Bundle) -> bool:
    libraries = bundle.manifest.get("needs", {}).get("libraries", [])
    libraries = [*libraries, *(path.name for path in bundle.vendor_libraries)]
    only_libc = all(re.match(r"libc\.(so|musl-)", name) for name in libraries)
    return only_libc and not bundle.is_for_opencl


def _table_of_functions(symbols: list[str], work: Path) -> Path:
    source = work / "linked_functions.c"
    declarations = "".join(f"void {symbol}(void);\n" for symbol in symbols)
    table = f"void (*const linked_functions[])(void) = {{{', '.join(symbols)}}};\n"
    source.write_text(declarations + table)
    return source


def _as_archive(library: Path, work: Path) -> Path:
    """Compilers go by the ending of a name, which a recipe is free to choose."""
    link = work / "bundle.a"
    link.symlink_to(library)
    return link


def _system_libraries(driver: Driver) -> list[str]:
    if driver.triple.system == "windows":
        return ["-lshell32"]
    if driver.triple.system == "macos":
        return []
    return ["-lm", "-ldl"] + ["-lpthread"] * (driver.triple.abi != "android")
