"""Run the C runtime's tests under the address and undefined-behaviour, and thread, sanitizers."""

import re

import harness

# The rounds of each test in c/soak.c, at a scale of 1.
ROUNDS = {"calls": 20_000, "opens": 300, "loads": 100, "threads": 500}
# The thread sanitizer cannot follow threads that start after a fork, and its own locks and the
# address sanitizer's are not safe in the child of a busy process.
NEEDS_PLAIN = "fork"
OPTIONS = {"TSAN_OPTIONS": "halt_on_error=1"}


def check(folder, kind, bundle, scale):
    """Returns the names of the tests that ran."""
    flags, source = harness.SANITIZERS[kind], harness.SOURCES / "whole_api.c"
    whole_api = harness.compile_c(folder / f"api_{kind}", *flags, source, *harness.linking(bundle))
    soak = harness.soak_program(folder / f"soak_{kind}", bundle, *flags)
    commands = {
        name: [whole_api, name, bundle / "first.params"]
        for name in re.findall(r"TEST\((\w+)\);", source.read_text())
    }
    for name, rounds in ROUNDS.items():
        commands[f"soak {name}"] = [soak, name, bundle / "libfirst.so", max(int(rounds * scale), 1)]
    names = [name for name in commands if name != NEEDS_PLAIN]
    for name in names:
        harness.run(*commands[name], **OPTIONS)
    return names


def run(folder, scale):
    for kind, bundle in harness.build(folder, ["address", "thread"]).items():
        names = check(folder, kind, bundle, scale)
        yield f"{harness.SANITIZERS[kind][0]}: no report from {len(names)}: {', '.join(names)}"


if __name__ == "__main__":
    harness.main(__doc__, run, scale=1.0)
