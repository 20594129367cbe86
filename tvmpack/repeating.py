"""What a build leaves so that it need not be repeated: a depfile, and a note for the shortcut."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from tvmpack.builder import Built
from tvmpack.cache import shortcut
from tvmpack.cache.shared import Cache
from tvmpack.make.depfile import depfile_text
from tvmpack.reads import Reads


def depfile_of(
    results: dict[str, Built], recipe_reads: Reads, target: str | None, is_absolute: bool
) -> str:
    def spelt(path: str | Path) -> str:
        """Make and Ninja tell files apart by their spelling, so it follows the command's."""
        relative = os.path.relpath(path)
        is_far = relative.startswith("../") and os.path.commonpath([path, os.getcwd()]) == "/"
        return os.path.abspath(path) if is_absolute or is_far else relative

    recipes = [path for path in recipe_reads.paths if os.path.isfile(path)]
    rules = [
        (
            [target] if target else [spelt(file) for file in built.bundle.files],
            list(dict.fromkeys(map(spelt, [*recipes, *built.lookup.inputs]))),
        )
        for built in results.values()
    ]
    return depfile_text(rules)


def leave_shortcut(
    cache: Cache,
    results: dict[str, Built],
    recipe_reads: Reads,
    depfile: tuple[str, str] | None,
    printed: str,
) -> None:
    lookups = [built.lookup for built in results.values()]
    if not cache.store or cache.warnings or any(b.asks_outside for b in results.values()):
        return
    for built in results.values():
        # The recipe's "out" was looked for before the build made it.
        recipe_reads.paths.pop(os.path.normpath(built.bundle.path.parent), None)
    inputs = cache.files.unchanged(recipe_reads, cache.started)
    if inputs is None or recipe_reads.unrepeatable or any(lookup.not_kept for lookup in lookups):
        return
    outputs = {path: found for lookup in lookups for path, found in lookup.outputs.items()}
    variables = sorted(recipe_reads.variables.union(*(own.variables for own in lookups)))
    steps = "".join(f"{name}: up to date\n{name}: done\n" for name in results)
    with suppress(OSError):
        shortcut.leave_note(inputs, outputs, variables, depfile, printed, steps)
