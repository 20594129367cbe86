"""The operators that ONNX Runtime defines, for which ONNX has no cases."""

import numpy as np
from one_node import Open, given, integers, one_node
from support import normal

SIZES = [{"b": 2, "s": 5, "p": 3, "t": 8}, {"b": 1, "s": 1, "p": 20, "t": 21}]
X, KEYS, PAST = "b s 32", "b s 16", "b 2 p 8"
TABLES = [normal(30, 4), normal(30, 4, seed=1)]
# ONNX Runtime's grouped attention rotates only heads of a multiple of 16 features.
WIDE_TABLES = [normal(30, 8), normal(30, 8, seed=1)]


def fused(op, inputs, outputs="y", sizes=SIZES, **attributes):
    return one_node(f"com.microsoft.{op}", inputs, outputs, sizes, **attributes)


def padding(random, shape):
    return (np.arange(shape[-1]) < random.integers(1, shape[-1] + 1, [*shape[:-1], 1])).astype("i4")


def bytes_(*shape, dtype="uint8", low=0, high=256):
    return integers(low, high, dtype)(np.random.default_rng(1), shape)


def projected(*rest, outputs="y", width=96, **attributes):
    inputs = [X, normal(32, width, scale=0.2), normal(width), *rest]
    return fused("Attention", inputs, outputs, num_heads=4, **attributes)


def grouped(inputs, last, total, *tables, **attributes):
    lengths = [Open(str(len(last)), given(last)), np.int32(total)]
    heads = {"num_heads": 4, "kv_num_heads": 2, **attributes}
    return fused("GroupQueryAttention", [*inputs, *lengths, *tables], "y,k,v", [{}], **heads)


def blocks(bits, *rest):
    inputs = [Open("b s 40"), bytes_(6, 3, 2 * bits), normal(18), *rest]
    return fused("MatMulNBits", inputs, K=40, N=6, bits=bits, block_size=16)


EMBEDDINGS = [normal(50, 32), normal(9, 32, seed=1), normal(2, 32), normal(32), normal(32, seed=1)]
IDS = [Open("b s", integers(0, 50, "int32")), Open("b s", integers(0, 2, "int32"))]
# ONNX Runtime's products of bytes saturate on some CPUs unless the weights have 7 bits.
WEIGHTS = bytes_(32, 6, dtype="int8", low=-64, high=64)

CASES = {
    "gelu": fused("Gelu", [X]),
    "bias_gelu": fused("BiasGelu", [X, normal(32)]),
    "fast_gelu": fused("FastGelu", [X, normal(32)]),
    "quick_gelu": fused("QuickGelu", [X], alpha=1.3),
    "fused_matmul": fused("FusedMatMul", ["b 32 s", X], transA=1, transB=1, alpha=0.3),
    "rms_norm": one_node("SimplifiedLayerNormalization", [X, normal(32)], sizes=SIZES, epsilon=0.1),
    "skip_norm": fused(
        "SkipLayerNormalization", [X, X, *(normal(32, seed=k) for k in range(3))], "y,,,sum"
    ),
    "skip_rms_norm": fused(
        "SkipSimplifiedLayerNormalization",
        [X, X, normal(32), normal(32, seed=1)],
        "y,,,sum",
        epsilon=0.1,
    ),
    "embeddings": fused(
        "EmbedLayerNormalization", [*IDS, *EMBEDDINGS, Open("b s", padding)], "y,lengths,sum"
    ),
    "embeddings_at_positions": fused(
        "EmbedLayerNormalization",
        [IDS[0], None, *EMBEDDINGS[:2], None, *EMBEDDINGS[3:], None, IDS[1]],
        "y,lengths",
    ),
    "attention_with_lengths": projected(Open("b", given([5, 2], [1]))),
    "attention_with_mask_and_bias": projected(
        Open("b s", padding), None, "1 4 s s", width=80, qkv_hidden_sizes=[32, 32, 16], scale=0.2
    ),
    "attention_with_past": projected(
        Open("b t", padding), "2 b 4 p 8", outputs="y,present", unidirectional=1
    ),
    "cross_attention": fused(
        "MultiHeadAttention",
        [X, "b t 32", "b t 16", normal(80), Open("b s t", padding), "b 1 s t"],
        num_heads=4,
        mask_filter_value=-3.0,
    ),
    "split_keys": fused("MultiHeadAttention", [X, "b 4 t 8", "b 4 t 8"], num_heads=4),
    "heads_with_past": fused(
        "MultiHeadAttention",
        [KEYS, KEYS, KEYS, None, None, None, PAST, PAST],
        "y,k,v",
        num_heads=2,
        unidirectional=1,
    ),
    "rotary": fused("RotaryEmbedding", [X, Open("b s", integers(0, 30)), *TABLES]),
    "rotary_from_an_offset": fused(
        "RotaryEmbedding",
        ["b 2 s 12", Open("1", integers(1, 20)), *TABLES],
        interleaved=1,
        num_heads=2,
        rotary_embedding_dim=8,
    ),
    "grouped_prompt": grouped(["2 5 32", "2 5 16", "2 5 16", None, None], [4, 4], 5, softcap=1.5),
    "grouped_token": grouped(
        ["2 1 128", None, None, "2 2 6 16", "2 2 6 16"], [6, 3], 7, *WIDE_TABLES, do_rotary=1
    ),
    "grouped_second_prompt": grouped(
        ["1 3 64", "1 3 32", "1 3 32", "1 2 6 16", "1 2 6 16"],
        [8],
        9,
        *WIDE_TABLES,
        do_rotary=1,
        rotary_interleaved=1,
        scale=0.4,
    ),
    "integers_to_floats": fused(
        "MatMulIntegerToFloat",
        [
            *(Open("b s 32", integers(0, 256, "uint8")), WEIGHTS),
            *(np.float32(0.01), normal(6, scale=0.01), np.uint8(100), WEIGHTS[0], normal(6)),
        ],
    ),
    "dynamic_product": fused(
        "DynamicQuantizeMatMul", [X, WEIGHTS, np.float32(0.01), np.int8(3), normal(6)]
    ),
    "four_bits": blocks(4),
    "four_bits_with_zero_points": blocks(4, bytes_(12), None, normal(6)),
    "eight_bits": blocks(8, bytes_(18)),
}
