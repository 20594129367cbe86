"""Fuzz the Python parsers with atheris, each until it has had its CPU time.

The work folder keeps each one's corpus, findings and tally, so a run that is stopped goes on where
it was. A finding does not end a run. At the end all are tried again, and any that still shows fails
the command.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MEMORY = 4 << 30
# libFuzzer's own changes, which know nothing of the syntax.
SHARE_OF_PLAIN_CHANGES = 0.2


def tally_of(folder):
    path = folder / "tally.json"
    return json.loads(path.read_text()) if path.exists() else {"inputs": 0, "cpu_seconds": 0}


def fuzz(name, work, seconds):
    """It ends the process."""
    import atheris

    with atheris.instrument_imports(include=["tvmpack"]):
        from parsers import PARSERS, faults

        import tvmpack.report

    folder = work / name
    for part in ("corpus", "findings"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    scratch = tempfile.TemporaryDirectory()
    parser = PARSERS[name](work, Path(scratch.name))
    for number, seed in enumerate(parser.seeds()):
        (folder / "corpus" / f"seed{number}").write_bytes(seed)
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    tally, counted = tally_of(folder), time.process_time()

    def one(content):
        nonlocal counted
        if error := faults.fault(parser, content):
            path = folder / "findings" / faults.signature(error)
            if not path.exists() or faults.fault(parser, path.read_bytes()) is None:
                path.write_bytes(content)
        tally["inputs"] += 1
        if (now := time.process_time()) > counted + 1:
            tally["cpu_seconds"] += now - counted
            counted = now
            tvmpack.whole_file.write(folder / "tally.json", json.dumps(tally).encode())
            if tally["cpu_seconds"] >= seconds:
                scratch.cleanup()
                os._exit(0)

    def mutate(content, size, seed):
        choices = random.Random(seed)
        if choices.random() < SHARE_OF_PLAIN_CHANGES:
            return atheris.Mutate(content, size)
        return parser.mutate(content, choices)[:size]

    options = ["-max_len=32768", "-timeout=3600", "-report_slow_units=3600", "-verbosity=0"]
    options.append(f"-artifact_prefix={folder}/findings/")
    atheris.Setup([sys.argv[0], *options, str(folder / "corpus")], one, custom_mutator=mutate)
    atheris.Fuzz()


def report(names, work):
    """Whether no finding is open."""
    from parsers import PARSERS, faults

    print("| parser | CPU minutes | inputs | corpus | found | open |", "|" + " --- |" * 6, sep="\n")
    still_open = []
    for name in names:
        tally, findings = tally_of(work / name), sorted(work.glob(f"{name}/findings/*"))
        with tempfile.TemporaryDirectory() as scratch:
            parser = PARSERS[name](work, Path(scratch))
            errors = {path: faults.fault(parser, path.read_bytes()) for path in findings}
        shown = [f"{path}: {error!r:.200}" for path, error in errors.items() if error]
        corpus = len(list(work.glob(f"{name}/corpus/*")))
        figures = f"{tally['cpu_seconds'] // 6 / 10} | {tally['inputs']:,} | {corpus:,}"
        print(f"| {name} | {figures} | {len(findings)} | {len(shown)} |")
        still_open += shown
    print(*still_open, sep="\n")
    return not still_open


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("parsers", nargs="*", help="by default all")
    options.add_argument("--seconds", type=float, default=600, help="0 only prints the figures")
    options.add_argument("--work", type=Path, default=Path("build/fuzz-python"))
    options.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    given = options.parse_args()
    work = given.work.absolute()
    if given.here:
        fuzz(given.parsers[0], work, given.seconds)
    from parsers import PARSERS

    names, ended_well = given.parsers or list(PARSERS), True
    for name in names:
        if tally_of(work / name)["cpu_seconds"] < given.seconds:
            command = [sys.executable, __file__, name, "--here", f"--work={work}"]
            ended_well &= not subprocess.call([*command, f"--seconds={given.seconds}"])
    sys.exit(not (report(names, work) and ended_well))


if __name__ == "__main__":
    main()
