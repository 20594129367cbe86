"""The names of operators and attributes in rules. ONNX's are ours, but for case and underscores."""

from __future__ import annotations

import functools
import re

from tvmpack.errors import InputError, suggest

_RENAMED = {
    "MatMul": "matmul",
    "Gemm": "matmul",
    "AveragePool": "avg_pool",
    "GlobalAveragePool": "global_avg_pool",
    "BatchNormalization": "batch_norm",
    "GroupNormalization": "group_norm",
    "InstanceNormalization": "instance_norm",
    "LayerNormalization": "layer_norm",
    "RMSNormalization": "rms_norm",
    "PRelu": "prelu",
    "IsNaN": "is_nan",
}
_SYNONYMS = {
    "multiply": "mul", "subtract": "sub", "divide": "div", "maximum": "max", "minimum": "min",
}  # fmt: skip
# Their kinds end in their number of spatial axes. A rule may leave that out.
WINDOWED = ("conv", "max_pool", "avg_pool")
COMMUTATIVE = {"add", "mul", "max", "min", "and", "or", "xor", "equal"}
BROADCASTING = COMMUTATIVE | {
    "sub", "div", "pow", "mod", "sum", "mean", "prelu", "where", "bit_shift",
    "less", "less_or_equal", "greater", "greater_or_equal",
    "bitwise_and", "bitwise_or", "bitwise_xor",
}  # fmt: skip
# The positions of a product's two factors, and of a quantised operator's scales and zero points.
FACTORS = {"matmul": (0, 1), "mat_mul_integer": (0, 1), "qlinear_mat_mul": (0, 3)}
QUANTISATION = {
    **dict.fromkeys(("quantize_linear", "dequantize_linear"), (1, 2)),
    **dict.fromkeys(("mat_mul_integer", "conv_integer"), (2, 3)),
    **dict.fromkeys(("qlinear_mat_mul", "qlinear_conv"), (1, 2, 4, 5, 6, 7)),
}
# Before opset 13 they work on all the axes from `axis` on.
FLATTENING = ("softmax", "log_softmax", "hardmax")
# Those that are not among the ONNX operator's own attributes.
_MORE_ATTRIBUTES = {kind: ["flatten"] for kind in FLATTENING}


def folded(name: str) -> str:
    return name.replace("_", "").lower()


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def kind_of(onnx_name: str) -> str:
    return _RENAMED.get(onnx_name) or snake_case(onnx_name)


def family(kind: str) -> str:
    """Such as "conv" for "conv2d"."""
    stem = re.sub(r"\d+d$", "", kind)
    return stem if stem in WINDOWED else kind


@functools.cache
def _vocabulary() -> tuple[dict[str, str], dict[str, set[str]]]:
    """The kind for each folded spelling, and each family's attributes in any opset."""
    import onnx.defs

    kinds, attributes = dict(_SYNONYMS), dict[str, set[str]]()
    for schema in onnx.defs.get_all_schemas_with_history():
        if not schema.domain:
            kind = kinds[folded(schema.name)] = kind_of(schema.name)
            kinds[folded(kind)] = kind
            known = attributes.setdefault(kind, set(_MORE_ATTRIBUTES.get(kind, [])))
            known.update(map(snake_case, schema.attributes))
    for kind in (kind for kind in attributes if kind.startswith("reduce_")):
        attributes[kind].add("axes")
    for stem in WINDOWED:
        kinds.update({folded(f"{stem}{rank}d"): f"{stem}{rank}d" for rank in (1, 2, 3)})
    return kinds, attributes


def resolve_kind(spelling: str, where: str) -> str:
    kinds = _vocabulary()[0]
    if folded(spelling) not in kinds:
        remedy = suggest(spelling, sorted(set(kinds.values())), "operators")
        raise InputError(f'unknown operator "{spelling}"', where=where, remedy=remedy)
    return kinds[folded(spelling)]


def resolve_attribute(spelling: str, chain: list[str], where: str) -> tuple[int, str]:
    """The first operator of the chain that has it, and its name. "op1.axis" picks the operator."""
    prefix = re.fullmatch(r"op([0-9]{1,4})\.(.*)", spelling)
    known = [
        (position, name)
        for position, kind in enumerate(chain)
        for name in sorted(_vocabulary()[1][family(kind)])
        if not prefix or position == int(prefix[1])
    ]
    wanted = prefix[2] if prefix else spelling
    for position, name in known:
        if folded(name) == folded(wanted):
            return position, name
    remedy = suggest(wanted, [name for _, name in known], "attributes")
    message = f'{" + ".join(chain)} has no attribute "{spelling}"'
    raise InputError(message, where=where, remedy=remedy)
