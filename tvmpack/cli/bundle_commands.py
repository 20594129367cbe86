"""The commands that start from a bundle. They import late, so that --help is quick."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tvmpack.cli import output
from tvmpack.cli.bundle_options import bundles_job
from tvmpack.cli.options import (
    BundleFolder,
    BundlesRecipe,
    Debug,
    Inputs,
    Json,
    OpenclDevice,
    Runner,
    Threads,
    runner_words,
)
from tvmpack.errors import InputError


def run(
    bundle: BundleFolder,
    entry: Annotated[str, Argument(help="An entry, or a function that has variants.")],
    inputs: Inputs = None,
    outputs: Annotated[Path | None, Option("--outputs", help="The .npz file to write.")] = None,
    record: Annotated[
        Path | None, Option("--record", help='Keep every layer, for "verify --recording".')
    ] = None,
    threads: Threads = None,
    runner: Runner = None,
    opencl_device: OpenclDevice = None,
    recipe: BundlesRecipe = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Run an entry on the arrays of an .npz file."""
    from tvmpack.layers.recording import record_run, write_recording
    from tvmpack.loader import samples
    from tvmpack.runners import open_library

    arrays = {} if inputs is None else samples.read_arrays(inputs)
    job = bundles_job(bundle, recipe)
    with open_library(bundle, threads, runner_words(runner), job) as library:
        if inputs is None and all(variant.inputs for variant in library[entry].variants):
            remedy = 'Write one with numpy.savez; "tvmpack inspect" shows the names and shapes.'
            raise InputError(f"{entry} needs --inputs, an .npz file", remedy=remedy)
        signature = library[entry].resolve(arrays)
        if record:
            write_recording(record, record_run(library, signature.name, arrays))
        result = library[signature.name](arrays)
    names = [info.name for info in signature.outputs]
    results = dict(zip(names, result if isinstance(result, tuple) else [result], strict=True))
    if outputs:
        samples.write_arrays(outputs, results)
    described = [
        {"name": n, "dtype": a.dtype.name, "shape": list(a.shape)} for n, a in results.items()
    ]
    if as_json:
        file = str(outputs.absolute()) if outputs else None
        how = {"runner": library.runner, "emulated": library.emulator is not None}
        output.print_json({"entry": signature.name, "outputs": described, "file": file, **how})
    else:
        rows = [(signature.name, *item.values()) for item in described]
        output.print_table(["entry", "output", "type", "shape"], rows)


def program(
    bundle: BundleFolder,
    path: Annotated[Path | None, Option("--output", "-o", help="Default: in the bundle.")] = None,
    recipe: BundlesRecipe = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Build a small program that runs and times the bundle on its own machine, without Python."""
    from tvmpack.bundle import Bundle
    from tvmpack.runners.program import write_program

    written = write_program(Bundle.open(bundle), bundles_job(bundle, recipe), path)
    if as_json:
        output.print_json({"program": str(written.absolute()), "bytes": written.stat().st_size})
    else:
        print(output.printable(f"Wrote {written}. Run it with --help on the target's machine."))
