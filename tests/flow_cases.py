"""Models with branches, loops, and sizes that depend on the data."""

from typing import NamedTuple

import numpy as np
import onnx
import support
from support import assert_close, normal


class Case(NamedTuple):
    model: onnx.ModelProto
    feeds: tuple
    dims: dict


def case(text, *feeds, dims=None, **weights):
    model = support.model(text, 20, **weights)

    def clear(graph):
        for output in graph.output:
            if output.type.HasField("tensor_type"):
                output.type.tensor_type.ClearField("shape")
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            if attribute.HasField("g"):
                clear(attribute.g)

    clear(model.graph)
    return Case(model, [{k: np.asarray(x) for k, x in feed.items()} for feed in feeds], dims or {})


def functions(names=None):
    return {name: {"model": CASES[name].model, "dims": CASES[name].dims} for name in names or CASES}


def check(library, name, feeds=None):
    for feed in feeds or CASES[name].feeds:
        expected = support.reference(CASES[name].model, feed)
        for ours, theirs in zip(support.as_list(library[name](feed)), expected, strict=True):
            assert_close(ours, theirs)


def recurrent(op, gates, outputs, *feeds):
    sizes = {"w": (2, gates * 5, 3), "r": (2, gates * 5, 5)}
    return case(
        f"""g (float[s,b,3] x) => ({", ".join(f"float {y}" for y in outputs.split(","))}) {{
            {outputs} = {op}<hidden_size=5, direction="bidirectional">(x, w, r)
        }}""",
        *({"x": normal(*shape, 3)} for shape in feeds),
        **{name: normal(*shape, scale=0.4) for name, shape in sizes.items()},
    )


CASES = {
    # The untaken branch would fault for the last two feeds.
    "branch": case(
        """g (bool c, float[4,3] x, int64[2] at, int64 by) => (float y, int64 z) {
            e = Exp(x)
            r, z = If<then_branch=a () => (float r1, int64 z1) { r1 = Gather(e, at)  z1 = Neg(by) },
                      else_branch=b () => (float r2, int64 z2) {
                          r2 = MatMul(w, e)  z2 = Div(ten, by) }>(c)
            y = Relu(r)
        }""",
        *(
            {"c": c, "x": normal(4, 3), "at": at, "by": by}
            for c, at, by in [(True, [3, 0], 2), (False, [9, 0], 3), (True, [1, 1], 0)]
        ),
        w=normal(2, 4),
        ten=10,
    ),
    "branches_of_two_shapes": case(
        """g (float[n,3] x) => (float y, int64 shape) {
            total = ReduceSum<keepdims=0>(x)  c = Greater(total, zero)
            r = If<then_branch=a () => (float r1) { r1 = Concat<axis=0>(x, x) },
                   else_branch=b () => (float r2) { r2 = Transpose(x) }>(c)
            y = Softmax(r)  shape = Shape(r)
        }""",
        *({"x": normal(n, 3) + shift} for n in (1, 5) for shift in (-3, 3)),
        zero=np.float32(0),
    ),
    "branch_on_a_length": case(
        """g (float[n,3] x) => (float y) {
            rows = Shape<end=1>(x)  c = Greater(rows, four)
            y = If<then_branch=a () => (float r1) { r1 = Slice(x, zero, four) },
                   else_branch=b () => (float r2) { r2 = Concat<axis=0>(x, x) }>(c)
        }""",
        *({"x": normal(n, 3)} for n in (0, 3, 4, 5, 9)),
        four=[4],
        zero=[0],
    ),
    "shape_from_a_branch": case(
        """g (float[n,6] x, bool c) => (float y, float z) {
            shape = If<then_branch=a () => (int64 s1) { s1 = Shape(x) },
                       else_branch=b () => (int64 s2) { s2 = Identity(small) }>(c)
            y = ConstantOfShape(shape)  z = Slice(x, origin, shape)
        }""",
        *({"x": normal(n, 6), "c": c} for n in (1, 4) for c in (True, False)),
        small=[2, 9],
        origin=[0, 0],
    ),
    "squeeze_of_an_open_axis": case(
        """g (float[2,n] x) => (float y) {
            width = Shape<start=1>(x)  c = Equal(width, one)
            y = If<then_branch=a () => (float r1) { r1 = Squeeze(x, one) },
                   else_branch=b () => (float r2) { r2 = Neg(x) }>(c)
        }""",
        {"x": normal(2, 5)},
        one=[1],
    ),
    "loop_with_early_exit": case(
        """g (int64 most, bool start, float[n] x) => (float last, float y) {
            last, y = Loop<body=b (int64 i, bool go, float[n] s) => (
                    bool on, float next, float seen) {
                next = Add(s, x)  top = ReduceMax<keepdims=0>(next)  on = Less(top, limit)
                f = Cast<to=1>(i)  seen = Mul(s, f)
            }>(most, start, x)
        }""",
        *({"most": m, "start": True, "x": abs(normal(n))} for m, n in [(50, 3), (2, 5), (1, 1)]),
        dims={"Loop_0.steps": "0..64"},
        limit=np.float32(9),
    ),
    "while_loop": case(
        """g (int64 first) => (int64 last, int64 steps) {
            start = Greater(first, one)
            last, steps = Loop<body=b (int64 i, bool go, int64 v, int64 k) => (bool on, int64 next,
                                                                              int64 more) {
                rest = Mod(v, two)  odd = Equal(rest, one)
                next = If<then_branch=a () => (int64 up) { t = Mul(v, three)  up = Add(t, one) },
                          else_branch=c () => (int64 down) { down = Div(v, two) }>(odd)
                on = Greater(next, one)  more = Add(k, one)
            }>("", start, first, zero)
        }""",
        *({"first": first} for first in (1, 2, 6, 27)),
        zero=0,
        one=1,
        two=2,
        three=3,
    ),
    "nested_loops": case(
        """g (float[n,m] x) => (float a, float b, float y) {
            shape = Shape(x)  rows = Gather(shape, zero)  columns = Gather(shape, one)
            a, b, y = Loop<body=outer (int64 i, bool go, float p, float q) => (
                    bool on, float p2, float q2, float sums) {
                row = Gather(x, i)  p2 = Identity(q)  on = Identity(go)
                q2, sums = Loop<body=inner (int64 j, bool go2, float s) => (bool on2, float s2,
                                                                           float seen) {
                    v = Gather(row, j)  s2 = Add(s, v)  seen = Sin(s2)  on2 = Identity(go2)
                }>(columns, "", p)
            }>(rows, "", first, second)
        }""",
        *({"x": normal(*shape)} for shape in [(1, 1), (3, 5), (4, 2)]),
        zero=0,
        one=1,
        first=np.float32(1),
        second=np.float32(-2),
    ),
    # Each part's size is known only after the inner loop or branch has written it.
    "collected_from_inner_flow": case(
        """g (float[n,3] x, int64 stop, bool c) => (float y, float z) {
            y, z = Scan<num_scan_inputs=1, scan_output_directions=[0, 1],
                        body=outer (float[3] row) => (float all, float r) {
                last, all = Loop<body=inner (int64 i, bool go, float[3] s) => (
                        bool on, float next, float seen) {
                    next = Add(s, row)  seen = Neg(next)  on = Less(i, stop)
                }>(nine, yes, row)
                r = If<then_branch=a () => (float r1) { r1 = Concat<axis=0>(row, row) },
                       else_branch=b () => (float r2) { r2 = Neg(row) }>(c)
            }>(x)
        }""",
        *({"x": normal(4, 3), "stop": stop, "c": c} for stop, c in [(2, True), (20, False)]),
        nine=9,
        yes=True,
    ),
    "growing_state": case(
        """g (float[n,4] x) => (float y) {
            y = Loop<body=b (int64 i, bool go, float[?,4] cache) => (bool on, float longer) {
                mean = ReduceMean(cache, zero)  p = MatMul(mean, w)  new = Sin(p)
                longer = Concat<axis=0>(cache, new)
                top = ReduceMax<keepdims=0>(new)  on = Greater(top, limit)
            }>(most, yes, x)
        }""",
        *({"x": normal(n, 4, seed=seed)} for n in (1, 3) for seed in range(3)),
        most=9,
        yes=True,
        zero=[0],
        w=normal(4, 4),
        limit=np.float32(0.5),
    ),
    # Each part is written in place: into the next state, and into what the loop collects.
    "joined_state": case(
        """g (float[2,32] x) => (float y, float z) {
            y, z = Loop<body=b (int64 i, bool go, float[2,32] s) => (bool on, float t, float o) {
                on = Identity(go)  p = MatMul(s, w)  a = Sin(p)  q = MatMul(s, v)
                t = Concat<axis=1>(q, a)  n = Neg(s)  o = Concat<axis=1>(x, n)
            }>(most, yes, x)
        }""",
        {"x": normal(2, 32)},
        most=3,
        yes=True,
        w=normal(32, 16, scale=0.2),
        v=normal(32, 16, seed=1, scale=0.2),
    ),
    "rows_by_slices": case(
        """g (float[n,3] x, int64 count) => (float y) {
            y = Loop<body=b (int64 i, bool go) => (bool on, float row) {
                start = Unsqueeze(i, zero)  end = Add(start, two)  part = Slice(x, start, end)
                row = Exp(part)  on = Identity(go)
            }>(count, "")
        }""",
        {"x": normal(6, 3), "count": 5},
        {"x": normal(2, 3), "count": 1},
        dims={"Loop_0.trips": "0..8"},
        zero=[0],
        two=[2],
    ),
    "long_scan": case(
        """g (float[4] first, float[4,n] x) => (float last, float y, float z) {
            last, y, z = Scan<
                num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
                scan_output_axes=[-1, 0], scan_output_directions=[1, 0],
                body=b (float[4] s, float[4] column) => (float next, float seen, float top) {
                    p = MatMul(s, w)  q = Add(p, column)  next = Tanh(q)  seen = Neg(next)
                    top = ReduceMax(q)
                }>(first, x)
        }""",
        *({"first": normal(4), "x": normal(4, n)} for n in (1, 2, 601)),
        w=normal(4, 4, scale=0.3),
    ),
    "lstm": recurrent("LSTM", 4, "y,h,c", (1, 1), (6, 3), (530, 1)),
    "gru": recurrent("GRU", 3, "y,h", (2, 2), (9, 3)),
    "slice_by_values": case(
        """g (float[n,3] x, int64[1] start, int64[1] end) => (float y, float z) {
            y = Slice(x, start, end)  back = Slice(x, end, start, zero, minus)  z = Exp(back)
        }""",
        *(
            {"x": normal(7, 3), "start": [start], "end": [end]}
            for start, end in [(1, 4), (-3, 2**63 - 1), (5, 2), (-(2**63), -2), (9, 12), (0, 0)]
        ),
        zero=[0],
        minus=[-2],
    ),
    "shapes_from_values": case(
        """g (int32[n] lengths, float[12] x, int64[1] rows) => (int64 y, float z) {
            total = ReduceSum<keepdims=0>(lengths)  wide = Cast<to=7>(total)
            y = Range(one, wide, one)
            shape = Concat<axis=0>(rows, four)  z = Reshape(x, shape)
        }""",
        *({"lengths": np.int32(v), "x": normal(12), "rows": [3]} for v in ([2, 5, 1], [0])),
        dims={"Range_2.limit": "0..20"},
        one=1,
        four=[4],
    ),
    "zero_in_a_shape": case(
        """g (float[n,2,2] x, int64[1] rows) => (float y) {
            shape = Concat<axis=0>(rows, four)  y = Reshape(x, shape)
        }""",
        *({"x": normal(3, 2, 2), "rows": [rows]} for rows in (3, 0)),
        four=[4],
    ),
}


def ties(*shape, dtype="float32"):
    return np.round(normal(*shape) * 20).astype(dtype)


def detections(batches, classes, count):
    boxes = np.concatenate([normal(batches, count, 2), abs(normal(batches, count, 2, seed=1))], 2)
    return {"boxes": boxes, "scores": ties(batches, classes, count) / 40}


def long_feeds():
    """Comparing all pairs would take minutes."""
    x, at = ties(2, 400_000), np.random.default_rng(0).integers(0, 9**6, [2, 9**6, 3])
    return {
        "top_k_from_data": [{"x": x, "k": np.array([k])} for k in (10, 300_000)],
        "scatter_adds": [{"x": normal(2, 9**6, 3), "at": at, "new": normal(*at.shape, seed=1)}],
        "detector": [detections(1, 3, 200_000)],
    }


def scattering(reduction, kind="float", dtype="float32"):
    def feed(length, count):
        at = np.random.default_rng(count).integers(-length, length, [2, count, 3])
        updates = 1 + normal(2, count, 3) * 0.1 if kind == "float" else ties(2, count, 3)
        return {"x": ties(2, length, 3, dtype=dtype), "at": at, "new": updates.astype(dtype)}

    return case(
        f"""g ({kind}[2,n,3] x, int64[2,m,3] at, {kind}[2,m,3] new) => ({kind} y) {{
            y = ScatterElements<axis=1, reduction="{reduction}">(x, at, new)
        }}""",
        *(feed(*sizes) for sizes in [(1, 1), (5, 70), (90, 7), (3, 300)]),
    )


CASES |= {
    "masked_rows": case(
        """g (float[n,4] x, float[n] scores) => (float y, float kept, int64 count) {
            mask = Greater(scores, zero)  found = NonZero(mask)  at = Transpose(found)
            rows = GatherND(x, at)  kept = Compress<axis=0>(scores, mask)
            column = Unsqueeze(kept, one)  scaled = Mul(rows, column)  p = MatMul(scaled, w)
            shape = Shape<end=1>(p)  new = Concat<axis=0>(shape, pairs)
            y = Reshape<allowzero=1>(p, new)  count = Size(kept)
        }""",
        *({"x": normal(n, 4), "scores": normal(n) + by} for n, by in [(9, 0), (300, 0), (4, 9)]),
        {"x": normal(3, 4), "scores": normal(3) - 9},
        zero=np.float32(0),
        one=[1],
        pairs=[3, 2],
        w=normal(4, 6),
    ),
    "non_zero": case(
        "g (int32[a,3,b] x) => (int64 y) { y = NonZero(x) }",
        *({"x": np.int32(normal(a, 3, b))} for a, b in [(2, 5), (1, 1), (0, 2), (11, 17)]),
    ),
    "top_k_from_data": case(
        "g (float[2,n] x, int64[1] k) => (float y, int64 at) { y, at = TopK(x, k) }",
        *({"x": ties(2, n), "k": [k]} for n, k in [(1, 1), (7, 0), (300, 3), (70, 70), (513, 90)]),
    ),
    "smallest_of_columns": case(
        "g (int64[300,2] x) => (int64 y, int64 at) { y, at = TopK<axis=0, largest=0>(x, k) }",
        {"x": ties(300, 2, dtype="int64") << 40},
        k=[5],
    ),
    "unique": case(
        """g (float[n] x) => (float y, int64 a, int64 b, int64 c,
                               float z, int64 d, int64 e, int64 f) {
            y, a, b, c = Unique(x)  z, d, e, f = Unique<sorted=0>(x)
        }""",
        *({"x": ties(n) + 0} for n in (1, 9, 200)),
    ),
    "unique_rows": case(
        """g (int64[n,3] x) => (int64 y, int64 a, int64 b, int64 c) {
            y, a, b, c = Unique<axis=0>(x)
        }""",
        {"x": np.int64(normal(60, 3))},
    ),
    "detector": case(
        """g (float[b,n,4] boxes, float[b,c,n] scores) => (int64 kept, float y, float best) {
            kept = NonMaxSuppression<center_point_box=1>(boxes, scores, most, overlap, least)
            pairs = Gather<axis=1>(kept, ends)  chosen = GatherND(boxes, pairs)
            s = GatherND(scores, kept)  count = Shape(s)  k = Min(count, five)
            best, at = TopK(s, k)  y = Gather(chosen, at)
        }""",
        *(detections(*sizes) for sizes in [(1, 1, 1), (2, 3, 40), (1, 2, 300)]),
        {"boxes": normal(1, 3, 4), "scores": normal(1, 1, 3) - 9},
        most=[12],
        overlap=np.float32([0.1]),
        least=np.float32([0]),
        ends=[0, 2],
        five=[5],
    ),
    "suppression_without_limits": case(
        """g (float[1,n,4] boxes, float[1,1,n] scores, int64[1] most, float[1] overlap)
            => (int64 y) {
            y = NonMaxSuppression(boxes, scores, most, overlap)
        }""",
        *(
            {**detections(1, 1, 30), "most": [most], "overlap": np.float32([0.3])}
            for most in (2**63 - 1, 4, 0)
        ),
    ),
    "running_totals": case(
        """g (float[n,3] x, int32[2,n] counts) => (float y, int32 z) {
            y = CumSum<reverse=1>(x, zero)  z = CumSum<exclusive=1>(counts, one)
        }""",
        *({"x": normal(n, 3), "counts": ties(2, n, dtype="int32")} for n in (1, 16, 17, 4100)),
        zero=0,
        one=1,
    ),
    "regions": case(
        """g (float[2,3,9,14] x, float[n,4] boxes, int64[n] at) => (float y, float z) {
            y = RoiAlign<output_height=2, output_width=3>(x, boxes, at)
            z = RoiAlign<mode="max", coordinate_transformation_mode="output_half_pixel">(
                x, boxes, at)
        }""",
        *(
            {
                "x": normal(2, 3, 9, 14),
                "boxes": np.sort(normal(n, 2, 2) * 5 + 5, 1).reshape(n, 4),
                "at": np.arange(n) % 2,
            }
            for n in (1, 9)
        ),
    ),
    "appended_list": case(
        """g (float[n,2,3] x) => (float y, float z, float last) {
            rows = SplitToSequence<keepdims=0>(x)  count = SequenceLength(rows)
            none = SequenceEmpty()
            all, last = Loop<body=b (int64 i, bool go, seq(float[]) old, float[2,3] s) => (
                    bool on, seq(float[]) new, float next) {
                row = SequenceAt(rows, i)  next = Add(row, s)
                new = SequenceInsert(old, next)  on = Identity(go)
            }>(count, yes, none, first)
            y = ConcatFromSequence<axis=1, new_axis=1>(all)  z = ConcatFromSequence<axis=-1>(all)
        }""",
        *({"x": normal(n, 2, 3)} for n in (1, 5)),
        yes=True,
        first=normal(2, 3),
    ),
    "list_of_selections": case(
        """g (float[3,5] x) => (float y) {
            none = SequenceEmpty()
            all = Loop<body=b (int64 i, bool go, seq(float[]) old) => (bool on, seq(float[]) new) {
                row = Gather(x, i)  mask = Greater(row, zero)  kept = Compress(row, mask)
                new = SequenceInsert(old, kept)  on = Identity(go)
            }>(three, yes, none)
            y = ConcatFromSequence<axis=0>(all)
        }""",
        {"x": normal(3, 5)},
        yes=True,
        three=3,
        zero=np.float32(0),
    ),
    "scatter_replaces": scattering("none", "int8", "int8"),
    "scatter_adds": scattering("add"),
    "scatter_maximum": scattering("max", "int32", "int32"),
}

# With bounds, a GPU's steps for these are few and small.
CASES |= {
    "few_boxes": CASES["suppression_without_limits"]._replace(dims={"n": "1..40"}),
    "few_sums": CASES["scatter_adds"]._replace(dims={"n": "1..90", "m": "1..300"}),
}
