"""Let another target's bundle be the reference.

It runs twice: as it is, and with each layer's result replaced by the recorded one as soon as
it has been read. In that run each of its layers starts from the tensors that the recorded one got.
"""

from __future__ import annotations

from tvmpack.arrays import converted
from tvmpack.errors import BundleError
from tvmpack.layers.parts import Array
from tvmpack.layers.record import BUILD_AGAIN, Record, read_record
from tvmpack.layers.replay import Expected, Run
from tvmpack.loader.library import Library


def expected_by(
    other: Library, entry: str, record: Record, run: Run
) -> tuple[dict[int, Expected], list[Array]]:
    """For each layer of `run`, and the outputs."""
    target, theirs = other.bundle.manifest["target"].get("name"), read_record(other.bundle, entry)
    if theirs.model != record.model:
        message = f'"{entry}" was built from another model for the target "{target}"'
        raise BundleError(message, remedy=BUILD_AGAIN)
    alone = other[entry].watch(run.inputs)
    if alone.error:
        raise BundleError(f'the target "{target}" cannot be the reference', detail=alone.error)
    ours, their_first = _first_of_each_name(record), _first_of_each_name(theirs)
    replacements = {
        index: converted(run.layers[ours[layer.name]], layer.stored_dtype)
        for index, layer in enumerate(theirs.layers)
        if ours.get(layer.name) in run.layers and their_first[layer.name] == index
    }
    guided = other[entry].watch(run.inputs, replacements)
    found = {}
    for index in run.layers:
        layer = record.layers[index]
        if (twin := their_first.get(layer.name)) is None:
            reason = f'the target "{target}" does not store it, so it counts to the next layer'
            found[index] = Expected(reason=reason, joins_next=True)
            continue
        is_copy = ours[layer.name] != index
        own = run.layers.get(ours[layer.name]) if is_copy else guided.layers.get(twin)
        whole = converted(alone.layers[twin], layer.dtype)
        if own is None:
            reason = f'the target "{target}" refuses the tensors that it got. {guided.error}'
            found[index] = Expected(None, whole, reason)
        else:
            found[index] = Expected(converted(own, layer.dtype), whole)
    return found, alone.outputs


def _first_of_each_name(record: Record) -> dict[str, int]:
    """A later one is a copy into an output."""
    return {layer.name: index for index, layer in reversed(list(enumerate(record.layers)))}
