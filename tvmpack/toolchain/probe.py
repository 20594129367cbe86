"""Before the slow work: does the toolchain link, and for this target's machine and C library?"""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from tvmpack.toolchain import audit
from tvmpack.toolchain.driver import Driver
from tvmpack.toolchain.linker import Linker

# Without headers, which a compiler for the wrong ABI may fail to find.
_MACHINE = "double probe(double x) { return x + x; }\n"
# It starts a thread as the runtime does, so that it needs about the same glibc.
_LIBRARY = """#ifdef _WIN32
__declspec(dllexport) const char probe[] = "libc=gnu;";
#else
#include <pthread.h>
#define EXPORT __attribute__((visibility("default")))
#if defined(__APPLE__)
EXPORT const char probe[] = "libc=;";
#elif defined(__BIONIC__)
EXPORT const char probe[] = "libc=android;";
#elif defined(__UCLIBC__)
EXPORT const char probe[] = "libc=uclibc;";
#elif defined(__GLIBC__)
EXPORT const char probe[] = "libc=gnu;";
#else
EXPORT const char probe[] = "libc=musl;";
#endif
__attribute__((used)) static int start(pthread_t *thread, void *(*body)(void *)) {
    return pthread_create(thread, 0, body, 0);
}
#endif
"""
_LIBCS = {"gnu": "glibc", "android": "Android's Bionic", "uclibc": "uClibc"}


def probe(linker: Linker, with_cxx: bool = False) -> None:
    driver = linker.driver
    _check_sysroot(driver)
    _check_machine(driver, "cc", driver.cc, "machine.c")
    if with_cxx:
        _check_machine(driver, "cxx", driver.cxx, "machine.cc")
    source = driver.work / "probe.c"
    source.write_text(_LIBRARY)
    compiled = linker.compile(source, problem="its compiler cannot use its C library's headers")
    wanted = driver.triple.abi
    found = re.search(rb"libc=(\w*);", compiled.read_bytes())
    if found and (built := found[1].decode()) != wanted:
        names = _LIBCS.get(wanted, wanted), _LIBCS.get(built, built)
        problem = "it is for {}, but its compiler uses {}".format(*names)
        raise driver.error(problem, f'Correct -mtriple or "cc"{driver.fallback}')
    library = driver.work / "probe.library"
    linker.link_shared([compiled], ["probe"], library, problem="its compiler cannot link")


def _check_sysroot(driver: Driver) -> None:
    """A compiler that finds no fitting C library there may quietly use its own."""
    root = driver.toolchain.sysroot
    places = ("lib*/crti.o", "usr/lib*/crti.o", "usr/lib/*/crti.o", "usr/*/lib/crti.o")
    files = sorted(file for place in places for file in root.glob(place)) if root else []
    found = [audit.mismatch(driver.triple, audit.read(driver, file, "object")) for file in files]
    if found and found[0] and all(found):
        problem = f"it is for {found[0][0]}, but its sysroot {root} is for {found[0][1]}"
        raise driver.error(problem, "Name the sysroot of the device's SDK.")


def _check_machine(driver: Driver, key: str, compiler: Sequence[str], file: str) -> None:
    source, compiled = driver.work / file, driver.work / f"{file}.o"
    source.write_text(_MACHINE)
    arguments = [*driver.toolchain.cflags, "-fno-lto", "-c", str(source), "-o", str(compiled)]
    driver.run("its compiler does not work", arguments, compiler)
    differing = audit.mismatch(driver.triple, audit.read(driver, compiled, "object"))
    if differing is None:
        return
    remedy = f'Set "{key}" to {driver.triple.gnu_name}-{"gcc" if key == "cc" else "g++"}'
    if "clang" in Path(compiler[0]).name and driver.triple.system == "linux":
        remedy += ', use "toolchain: clang-cross"'
    if driver.triple.abi == "android":
        remedy = 'Use "toolchain: android-ndk"'
    elif driver.triple.system == "macos":
        remedy = f'Set "{key}" to a Clang with Apple\'s SDK'
    elif "float" in differing[0]:
        remedy = "Remove -mfloat-abi or -mabi from its flags, use a hard-float SDK"
    problem = "it is for {}, but its compiler builds for {}".format(*differing)
    raise driver.error(problem, remedy + driver.fallback, shlex.join([*compiler, *arguments]))
