"""Use a library for long, from C and Python: memory, threads and descriptors must stay flat."""

import gc
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import harness
import numpy as np

import tvmpack

# The rounds of each test in c/soak.c, and of each function below.
IN_C = {
    "calls": 1_000_000,
    "opens": 10_000,
    "loads": 1_000,
    "threads": 10_000,
    "forks": 1_000,
    "idle": 5_000,
}
IN_PYTHON = {"calls": 1_000_000, "opens": 10_000, "reloads": 1_000, "threads": 10_000}
THREADS, MANY_ROWS, WARM_UP = 8, 40_000, 30
FACTORS = np.arange(1, 5, dtype="float32")
ANSWERS = {
    "scale": lambda x: x * FACTORS,
    "scheduled": lambda x: 2 * x + 1,
    "in_parallel": lambda x: x,
    "nonzero": lambda x: np.array(x.nonzero()),
}
VALUES = (np.arange(MANY_ROWS * 4 + 4000, dtype="float32") % 997).reshape(-1, 4)


def call_once(library, number, large_every):
    """Of any entry, some strided, some on the pool, some refused."""
    name = list(ANSWERS)[number % 4]
    x = VALUES[number % 1000 :][: number % 13 if number % large_every else MANY_ROWS]
    x = x[::-1] if number % 7 < 2 else x
    try:
        y = library[name](x if number % 23 else x.view("int32"))
    except tvmpack.ArgumentError:
        assert number % 23 == 0
    else:
        assert y.tobytes() == ANSWERS[name](x).tobytes(), (name, x.shape)


def usage():
    gc.collect()
    return {
        "resident": int(Path("/proc/self/statm").read_text().split()[1])
        * os.sysconf("SC_PAGESIZE"),
        "objects": sys.getallocatedblocks(),
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "bundles' mappings": Path("/proc/self/maps").read_text().count("first."),
    }


def check_flat(one_round, rounds, objects_each=0.5):
    for number in range(WARM_UP):
        one_round(number)
    before = usage()
    for number in range(rounds):
        one_round(number)
    growth = {name: value - before[name] for name, value in usage().items()}
    # A thread stays listed for a moment after it has been joined.
    limits = {"resident": 8 << 20, "objects": 500 + objects_each * min(rounds, 2000), "threads": 2}
    assert all(grown <= limits.get(name, 0) for name, grown in growth.items()), growth
    return "growth: " + ", ".join(f"{name} {grown}" for name, grown in growth.items())


def calls(bundle, rounds):
    with tvmpack.load(bundle, 3) as library:
        for number in range(1, 5):
            call_once(library, number, 1)
        return check_flat(lambda number: call_once(library, number, 4999), rounds)


def opens(bundle, rounds):
    """Every other one is left to the garbage collector."""

    def one_round(number):
        library = tvmpack.load(bundle, 3)
        call_once(library, number, 49)
        if number % 2:
            library.close()

    with tvmpack.load(bundle):
        return check_flat(one_round, rounds)


def reloads(bundle, rounds):
    """Each round replaces the library's file, as a build does, while the last is still open."""
    copy = Path(shutil.copytree(bundle, bundle.with_name("reloaded"), dirs_exist_ok=True))
    opened = [tvmpack.load(copy, 2)]

    def one_round(number):
        Path(shutil.copy(bundle / "libfirst.so", copy / "new")).replace(copy / "libfirst.so")
        opened.append(tvmpack.load(copy, 2))
        for library in opened:
            call_once(library, number, 49)
        del opened[0]

    # The loader remembers which files it has seen.
    return check_flat(one_round, rounds, objects_each=8)


def threads(bundle, rounds):
    def use(first):
        with tvmpack.load(bundle, 2) as own:
            for number in range(first, first + rounds):
                call_once(own if number // 4 % 2 else shared, number, 101)

    with tvmpack.load(bundle, 3) as shared, ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(use, range(THREADS)))
    return ""


def in_c(program, name, bundle, rounds):
    # Blocks in a thread's cache would count as in use.
    tunables = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    return harness.run(program, name, bundle / "libfirst.so", rounds, timeout=3600, **tunables)


def run(folder, languages, scale):
    bundle = harness.build(folder, ["plain"])["plain"]
    program = harness.soak_program(folder / "soak", bundle)
    for language in languages:
        for name, full in (IN_C if language == "c" else IN_PYTHON).items():
            rounds = max(int(full * scale), 1)
            if language == "c":
                found = in_c(program, name, bundle, rounds)
            else:
                found = globals()[name](bundle, rounds)
            yield f"{language} {name}: {rounds:,} rounds; {found or 'all answers right'}"


if __name__ == "__main__":
    harness.main(__doc__, run, languages=["c", "python"], scale=1.0)
