"""What ONNX's node cases leave out: symbolic and larger sizes, old opsets, and bad indices."""

import contextlib

import microsoft_cases
import numpy as np
import onnx
import pytest
import support
from one_node import OneNode, Open, given, integers, one_node
from onnx.reference import ReferenceEvaluator
from support import assert_close, normal

import tvmpack
from tvmpack.compiler.frontends.onnx.importer import import_onnx
from tvmpack.job import EntrySpec, OnnxSource

IMAGES = [{"h": 5, "w": 7}, {"h": 12, "w": 3}]
TEXTS = [{"b": 2, "s": 5, "p": 3, "t": 8}, {"b": 1, "s": 1, "p": 40, "t": 41}]
BYTES = integers(0, 256, "uint8")


def resize(target, opset=19, roi=None, **attributes):
    inputs = [target] if target.dtype == "float32" else [np.float32([]), target]
    inputs = ["1 2 h w", *([roi] if opset > 10 else []), *inputs]
    return one_node("Resize", inputs, sizes=IMAGES, opset=opset, **attributes)


def recurrent(op, gates, *rest, steps="6", outputs="y,h", **attributes):
    weights = [normal(2, gates * 5, size, scale=0.5) for size in (3, 5)] + [normal(2, gates * 10)]
    inputs = [f"{steps} b 3", *weights, *rest]
    return one_node(
        op, inputs, outputs, TEXTS, hidden_size=5, direction="bidirectional", **attributes
    )


def grid_sample(mode, padding, aligned):
    settings = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
    return one_node("GridSample", ["2 3 h w", "2 4 9 2"], sizes=IMAGES, **settings)


def from_text(text, *feeds, **weights):
    model = support.model(text, 20, **weights)
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    return OneNode("", model, feeds, {})


def boxes(random, shape):
    return np.sort(random.uniform(-6, 30, [shape[0], 2, 2]), 1).reshape(shape).astype("float32")


def scan(steps):
    return from_text(
        f"""g (float[4] first, float[4,{steps}] x) => (float last, float y) {{
            last, y = Scan<
                num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
                scan_output_axes=[-1], scan_output_directions=[1],
                body=b (float[4] s, float[4] column) => (float[4] next, float[4] seen) {{
                    p = MatMul(s, w)  q = Add(p, column)  next = Tanh(q)  seen = Neg(next)
                }}>(first, x)
        }}""",
        {"first": normal(4), "x": normal(4, steps)},
        w=normal(4, 4, scale=0.3),
    )


LENGTHS = Open("b", given([6, 0], [2]))
CASES = {
    **microsoft_cases.CASES,
    "masked_attention": one_node(
        "Attention",
        ["b s 32", "b s 16", "b s 16", "b 1 s t", "b 2 p 8", "b 2 p 8"],
        "y,k,v",
        TEXTS,
        23,
        q_num_heads=4,
        kv_num_heads=2,
        is_causal=1,
    ),
    "partial_rotary": one_node(
        "RotaryEmbedding",
        ["b 2 s 12", normal(9, 4), normal(9, 4, seed=1), Open("b s", integers(0, 9))],
        sizes=TEXTS,
        opset=23,
        rotary_embedding_dim=8,
    ),
    "resize_cubic": resize(np.int64([1, 2, 9, 4]), mode="cubic", exclude_outside=1),
    "resize_antialias": resize(np.int64([1, 2, 3, 2]), mode="linear", antialias=1),
    "resize_nearest": resize(np.float32([1, 1, 1.5, 0.75])),
    "resize_opset_10": resize(np.float32([1, 1, 1.5, 0.75]), 10, mode="linear"),
    "resize_as_tensorflow": resize(
        np.int64([1, 2, 9, 4]),
        11,
        np.float32([]),
        coordinate_transformation_mode="tf_half_pixel_for_nn",
        nearest_mode="floor",
    ),
    "upsample": one_node("Upsample", ["1 2 h w"], sizes=IMAGES, opset=7, scales=[1.0, 1, 2.5, 2]),
    "dilated_transpose": one_node(
        "ConvTranspose",
        ["1 4 h w", normal(4, 3, 3, 2)],
        sizes=IMAGES,
        dilations=[2, 3],
        strides=[3, 2],
        pads=[1, 0, 2, 1],
        group=2,
    ),
    "maxima": one_node(
        "MaxPool",
        [Open("2 3 h w", integers(0, 4, "float32"))],
        "y,at",
        IMAGES,
        kernel_shape=[3, 2],
        pads=[1, 1, 1, 0],
        strides=[2, 1],
        storage_order=1,
    ),
    **{
        f"grid_{mode}_{padding}_{aligned}": grid_sample(mode, padding, aligned)
        for mode in ("nearest", "linear", "cubic")
        for padding, aligned in [("border", 0), ("reflection", 0), ("reflection", 1)]
    },
    "boxes": one_node(
        "RoiAlign",
        ["2 3 h w", Open("6 4", boxes), Open("6", integers(0, 2))],
        sizes=IMAGES,
        opset=10,
        sampling_ratio=2,
        output_height=3,
        output_width=2,
        spatial_scale=0.5,
    ),
    "running_sum": one_node(
        "CumSum",
        [Open("2 n", integers(-9, 9)), 1],
        sizes=[{"n": n} for n in (1, 16, 17, 5000)],
        reverse=1,
        exclusive=1,
    ),
    "top_in_rounds": one_node("TopK", [Open("2 3001", integers(0, 900, "float32")), [11]], "y,at"),
    "top_of_open_axis": one_node("TopK", ["h w", [3]], "y,at", IMAGES, axis=0, largest=0),
    "scatter_to_a_corner": one_node(
        "ScatterElements",
        ["h w", Open("9 2", integers(-5, 5)), "9 2"],
        sizes=IMAGES,
        reduction="add",
    ),
    "scatter_rows": one_node(
        "ScatterND", ["h w", Open("2 1", given([[4], [-4]], dtype="int64")), "2 w"], sizes=IMAGES
    ),
    "scatter_at_constants": one_node(
        "ScatterND", ["4 5 w", [[[3, 1], [0, -1]]], "1 2 w"], sizes=IMAGES
    ),
    "hardmax_opset_11": one_node("Hardmax", ["2 h w"], sizes=IMAGES, opset=11),
    "layer_norm_opset_13": one_node("LayerNormalization", ["3 8", normal(8), normal(8)], opset=13),
    "integer_power": one_node("Pow", [Open("99", integers(-5, 6)), Open("99", integers(0, 22))]),
    "lstm": recurrent(
        "LSTM", 4, LENGTHS, "2 b 5", "2 b 5", normal(2, 15), outputs="y,h,c", clip=1.5
    ),
    "gru_of_bounded_length": recurrent("GRU", 3, steps="s", dims={"s": "1..7"}),
    "gru_that_resets_last": recurrent("GRU", 3, LENGTHS, "2 b 5", linear_before_reset=1),
    "rnn": recurrent("RNN", 1, activations=["Relu", "Sigmoid"]),
    "quantised_conv": one_node(
        "QLinearConv",
        [
            *(Open("1 4 h w", BYTES), np.float32(1 / 64), np.uint8(120)),
            *(microsoft_cases.bytes_(6, 2, 3, 3), np.float32([1, 2, 4] * 2) / 512, np.uint8(130)),
            *(np.float32(1 / 16), np.uint8(9), np.int32([-900, 50, 7000] * 2)),
        ],
        sizes=IMAGES,
        group=2,
        pads=[1, 1, 1, 1],
    ),
    "deep_integer_product": one_node(
        "MatMulInteger",
        [Open("h 3000", BYTES), microsoft_cases.bytes_(3000, 20), np.uint8(3)],
        sizes=IMAGES,
    ),
    "last_row_broadcasts": from_text(
        "g (float[n,3] x) => (float y) { last = Slice(x, start, end)  y = Div(x, last) }",
        *({"x": normal(n, 3)} for n in (0, 1, 4)),
        start=[-1],
        end=[2**63 - 1],
    ),
    "scan": scan(40),
    "loop_that_stops_itself": from_text(
        """g (float[n] x) => (float last, float y) {
            last, y = Loop<body=b (int64 i, bool go, float[n] s) => (bool on, float[n] next,
                                                                    float[n] seen) {
                on = Less(i, three)  next = Add(s, x)  seen = Sin(s)
            }>("", yes, x)
        }""",
        {"x": normal(5)},
        yes=True,
        three=3,
    ),
    "branch_on_a_size": from_text(
        """g (float[n,3] x) => (float y) {
            width = Shape<start=1>(x)  wide = Greater(width, two)  outer = Exp(x)
            y = If<then_branch=a () => (float[n,3] r) { r = Neg(outer) },
                   else_branch=b () => (float[n,3] r) { r = Abs(x) }>(wide)
        }""",
        {"x": normal(2, 3)},
        two=[2],
    ),
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    functions = {name: {"model": case.model, "dims": case.dims} for name, case in CASES.items()}
    return tvmpack.load(support.build(tmp_path_factory.mktemp("beyond"), functions)["native"], 2)


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnx_runtime(library, name):
    for feed in CASES[name].feeds:
        if name == "partial_rotary" and support.IS_OLD_ONNX_RUNTIME:  # which refuses it
            expected = ReferenceEvaluator(CASES[name].model).run(None, feed)
        else:
            expected = support.reference(CASES[name].model, feed)
        for ours, theirs in zip(support.as_list(library[name](feed)), expected, strict=True):
            assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("name", "position", "value"),
    [
        ("scatter_to_a_corner", 1, 5),
        ("scatter_rows", 1, -6),
        ("boxes", 2, 2),
        ("lstm", 4, 7),
        ("partial_rotary", 3, 9),
        ("grouped_token", 5, 7),
    ],
)
def test_an_index_out_of_range_fails_the_call(library, name, position, value):
    feed = {key: x.copy() for key, x in CASES[name].feeds[0].items()}
    feed[f"x{position}"].flat[-1] = value
    with pytest.raises(tvmpack.ArgumentError, match="out of range"):
        library[name](feed)


def imported(tmp_path, model):
    onnx.save(model, tmp_path / "m.onnx")
    return import_onnx(EntrySpec("f", "f", OnnxSource(tmp_path / "m.onnx")))


def optimised_steps(tmp_path, model):
    from tvmpack.compiler.passes import optimise

    graph = imported(tmp_path, model)
    for part in (graph, *graph.bodies):
        optimise(part, 3)
    return [step for part in (graph, *graph.bodies) for step in part.steps]


@pytest.mark.parametrize("name", ["masked_attention", "split_keys", "attention_with_lengths"])
def test_attention_reaches_its_schedule(tmp_path, name):
    from tvmpack.compiler.ir.contraction import recognise_attention

    nests = [step.nest for step in optimised_steps(tmp_path, CASES[name].model)]
    assert sum(bool(recognise_attention(nest.expr, nest.loops)) for nest in nests) == 1


@pytest.mark.parametrize(
    "make", [scan, lambda steps: recurrent("LSTM", 4, steps=str(steps))], ids=["scan", "lstm"]
)
def test_a_longer_sequence_needs_no_more_steps(tmp_path, make):
    counts = [len(optimised_steps(tmp_path, make(steps).model)) for steps in (6, 100, 5000)]
    assert counts == counts[:1] * 3


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (recurrent("RNN", 1, activations=["Elu", "Elu"]), "RNN with the activation elu"),
    ],
)
def test_refusals(tmp_path, case, reason):
    with pytest.raises(tvmpack.CompileError, match=reason):
        imported(tmp_path, case.model)


def misshapen(model):
    """Copies of `model`, each with one input that has an axis too many, none, or an empty one."""
    for position in range(len(model.graph.input) + len(model.graph.initializer)):
        for change in (lambda s: [*s, 2], lambda s: [], lambda s: [*s[:-1], 0]):
            copy = onnx.ModelProto.FromString(model.SerializeToString())
            value = [*copy.graph.input, *copy.graph.initializer][position]
            if isinstance(value, onnx.TensorProto):
                data = onnx.numpy_helper.to_array(value)
                data = np.ones(change(data.shape), data.dtype)
                value.CopyFrom(onnx.numpy_helper.from_array(data, value.name))
            else:
                kind = value.type.tensor_type
                shape = change([size.dim_param or size.dim_value for size in kind.shape.dim])
                value.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind.elem_type, shape))
            yield copy


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.operator])
def test_a_misshapen_input_is_never_an_internal_error(tmp_path, name):
    for model in misshapen(CASES[name].model):
        with contextlib.suppress(tvmpack.InputError, tvmpack.CompileError):
            imported(tmp_path, model)


def test_one_message_lists_what_is_unsupported_inside_branches_too(tmp_path):
    model = support.model("""g (bool c, float[3] x) => (float[3] y, int64[1,n] z) {
        y = If<then_branch=a () => (float[3] r) { r = acme.Warp(x) },
               else_branch=b () => (float[3] r) { r = Det(x) }>(c)
        z = Bernoulli(y)
    }""")
    with pytest.raises(tvmpack.CompileError) as caught:
        imported(tmp_path, model)
    assert sorted(line.partition(":")[0] for line in caught.value.detail.splitlines()) == [
        "Bernoulli",
        "Det",
        "acme.Warp",
    ]
