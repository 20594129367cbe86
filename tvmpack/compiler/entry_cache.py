"""A model's entry as it was lowered, so that an unchanged model is neither imported nor packed.

`cache/entries.py` is the other end. It keeps the weights, which never come here.
"""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np

from tvmpack.arrays import numpy_type
from tvmpack.compiler import parent
from tvmpack.compiler.choices import Layers
from tvmpack.compiler.ir import expr as ir
from tvmpack.compiler.ir.nest import Nest
from tvmpack.compiler.kernel_cache import key_of
from tvmpack.compiler.lower import Lowered
from tvmpack.job import EntrySpec, Job, PythonSource, TorchSource
from tvmpack.program import KeptWeight, Weight
from tvmpack.reads import watch

Model = tuple[Lowered, Layers]
# Less than either is lowered again sooner than it is looked up.
_LEAST_BYTES, _LEAST_CALLS = 1 << 18, 20
_MODULES = (
    *("tvmpack.dims", "tvmpack.program", "tvmpack.compiler.ir."),
    *("tvmpack.compiler.choices", "tvmpack.compiler.lower"),
)


def models(job: Job, lower: Callable[[EntrySpec], Model]) -> dict[str, Model]:
    """Call it before any of the user's Python has run, which could change how they are lowered."""
    # An offload's plugin is the user's Python too, and its regions span the entries.
    specs = [s for s in job.entries if not (job.offloads or isinstance(s.source, PythonSource))]
    kept = (parent.ask("entries", None) if specs else None) or {}
    found, weights = {}, dict[Any, Any]()
    for spec in specs:
        model = _unpickled(kept[spec.name]) if spec.name in kept else None
        if model is None:
            with watch.apart() as reads:
                model = _sharing(lower(spec), weights)
            if reads and _is_worth_keeping(spec, model[0]) and (content := _pickled(model)):
                digests = [weight.digest for weight in model[0].weights]
                parent.ask("entry", (spec.name, content, digests, reads))
        found[spec.name] = model
    return found


def _sharing(model: Model, known: dict[Any, Any]) -> Model:
    """Or each variant would hold a copy of the weights."""
    own = tuple(
        replace(w, data=known.setdefault((w.data.dtype, w.data.shape, w.digest), w.data))
        for w in model[0].weights
    )
    return model[0]._replace(weights=own), model[1]


def _is_worth_keeping(spec: EntrySpec, lowered: Lowered) -> bool:
    is_heavy = sum(weight.data.nbytes for weight in lowered.weights) >= _LEAST_BYTES
    is_long = len(lowered.entry.calls) >= _LEAST_CALLS
    return is_heavy or is_long or isinstance(spec.source, TorchSource)


def _pickled(model: Model) -> bytes | None:
    # What cannot be kept costs only time.
    with suppress(RecursionError, pickle.PicklingError, TypeError, AttributeError):
        _Pickler(stream := io.BytesIO()).dump((model, key_of(model[0].bodies)))
        return stream.getvalue()
    return None


def _unpickled(content: bytes) -> Model | None:
    with suppress(pickle.UnpicklingError, RecursionError):
        model: Model
        model, key = _Unpickler(io.BytesIO(content)).load()
        return model if key_of(model[0].bodies) == key else None
    return None


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ir.Expr):
            return _expr, (value.op, value.dtype, value.args, value.indices, value.axes, value.data)
        if isinstance(value, ir.Lookup):
            return ir.Lookup, (value.expr, value.extent)
        if isinstance(value, Nest):
            return Nest, (value.expr, value.loops)
        if isinstance(value, Weight):
            return _weight, (value.name, value.data.dtype.name, value.data.shape, value.digest)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    """It makes nothing but the compiler's own data, whatever the cache holds."""

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name in ("_expr", "_weight"):
            return getattr(sys.modules[__name__], name)
        if module.startswith(_MODULES):
            found = vars(import_module(module)).get(name)
            if isinstance(found, type) and found.__module__ == module:
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is not the compiler's data")


def _expr(op: str, dtype: str, args: Any, indices: Any, axes: Any, data: Any) -> ir.Expr:
    return ir.node(op, dtype, args, indices=indices, axes=axes, data=data)


def _weight(name: str, dtype: str, shape: tuple[int, ...], digest: str) -> Weight:
    return KeptWeight(name, np.empty(0, numpy_type(dtype)), digest, shape)
