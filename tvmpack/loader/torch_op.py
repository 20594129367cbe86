"""A bundle's function as a PyTorch operator, which torch.compile can keep in its graph."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from tvmpack import shape_rules
from tvmpack.errors import ArgumentError
from tvmpack.loader.signatures import Signature

# "tvmpack", or a name of its own for the copy in each wheel.
_NAMESPACE = __name__.rpartition(".")[0].replace(".", "_")
_serials = itertools.count()
# PyTorch removes the operators of a library that is collected.
_registrations: list[Any] = []


def register(
    torch: Any,
    name: str,
    call: Callable[..., Any],
    signatures: Sequence[Signature],
    entries: dict[str, Any],
) -> Any:
    """`entries` is that part of the manifest."""
    first, *others = signatures
    counts = len(first.inputs), len(first.outputs)
    if not counts[0] or any((len(v.inputs), len(v.outputs)) != counts for v in others):
        remedy = "An operator needs an input, and variants that have equally many tensors."
        raise ArgumentError(f'"{name}" cannot be a PyTorch operator', remedy=remedy)
    rules = {variant.name: entries[variant.name]["shape_rules"] for variant in signatures}
    variants = sorted(signatures, key=lambda variant: rules[variant.name]["looseness"])

    def fake(*inputs: Any) -> Any:
        for variant in variants:
            if outputs := _empty_outputs(torch, variant, rules[variant.name], inputs):
                return outputs[0] if len(outputs) == 1 else tuple(outputs)
        given = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in inputs)
        raise ArgumentError(f"no variant of {name} fits {given}")

    operator = f"{name}_{next(_serials)}"
    parameters = ", ".join(f"Tensor x{i}" for i in range(counts[0]))
    results = "Tensor" if counts[1] == 1 else f"({', '.join(['Tensor'] * counts[1])})"
    library = torch.library.Library(_NAMESPACE, "FRAGMENT")
    _registrations.append(library)
    library.define(f"{operator}({parameters}) -> {results}")
    library.impl(operator, call, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{_NAMESPACE}::{operator}", fake, lib=library)
    return getattr(getattr(torch.ops, _NAMESPACE), operator).default


def _empty_outputs(
    torch: Any, variant: Signature, rules: dict[str, Any], inputs: Sequence[Any]
) -> list[Any]:
    """Empty unless the variant fits."""
    if [tensor.dtype for tensor in inputs] != [getattr(torch, t.dtype) for t in variant.inputs]:
        return []
    measured = functools.cache(lambda _: torch.library.get_ctx().new_dynamic_size())
    extremes = {"min": torch.sym_min, "max": torch.sym_max, "measured": measured}
    shapes = shape_rules.output_shapes(rules, [tensor.shape for tensor in inputs], extremes)
    example = next((tensor for tensor in inputs if tensor.is_cuda), inputs[0])
    return [
        example.new_empty(shape, dtype=getattr(torch, info.dtype))
        for shape, info in zip(shapes or [], variant.outputs, strict=False)
    ]
