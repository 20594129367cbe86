"""External data wherever a model may keep it, and inputs that fit a decoder's mask."""

import numpy as np
import onnx
import pytest
import support
from support import normal

import tvmpack
from tvmpack.compiler.frontends.onnx.importer import import_onnx
from tvmpack.errors import InputError
from tvmpack.job import EntrySpec, OnnxSource
from tvmpack.loader import samples
from tvmpack.model_files import onnx_file


def save_with_weights_in_a_branch(folder):
    proto = support.model(
        """g (float[4] x) => (float[4] y) {
            y = If<then_branch=a () => (float[4] r) { r = Add(x, w) },
                   else_branch=b () => (float[4] r) { r = Neg(x) }>(yes)
        }"""
    )
    proto.graph.initializer.append(onnx.helper.make_tensor("yes", onnx.TensorProto.BOOL, [], [1]))
    weights = onnx.numpy_helper.from_array(normal(4), "w")
    proto.graph.node[0].attribute[0].g.initializer.append(weights)
    folder.mkdir()
    path = folder / "m.onnx"
    onnx.save(proto, path, save_as_external_data=True, location="w.bin", size_threshold=0)
    return path


def weights_of(path):
    return onnx_file.read(path).graph.node[0].attribute[0].g.initializer[0].raw_data


def test_external_data_of_a_branch_is_read_and_must_be_inside(tmp_path):
    path = save_with_weights_in_a_branch(tmp_path / "model")
    assert weights_of(path) == normal(4).tobytes()
    proto = onnx.load(path, load_external_data=False)
    proto.graph.node[0].attribute[0].g.initializer[0].external_data[0].value = "../w.bin"
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(InputError, match="outside its folder"):
        onnx_file.read(path)


def test_a_git_lfs_pointer_is_not_taken_for_weights(tmp_path):
    path = save_with_weights_in_a_branch(tmp_path / "model")
    path.with_name("w.bin").write_text("version https://git-lfs.github.com/spec/v1\nsize 16\n")
    with pytest.raises(InputError, match="Git LFS pointer") as caught:
        onnx_file.read(path)
    assert "git lfs pull" in caught.value.remedy


def test_a_link_may_lead_only_to_where_the_model_is(tmp_path):
    blob = save_with_weights_in_a_branch(tmp_path / "blobs")
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "w.bin"):
        (snapshot / name).symlink_to(blob.parent / name)
    assert weights_of(snapshot / "m.onnx") == normal(4).tobytes()
    (snapshot / "m.onnx").unlink()
    (snapshot / "m.onnx").write_bytes(blob.read_bytes())
    with pytest.raises(InputError, match="leads outside"):
        onnx_file.read(snapshot / "m.onnx")


@pytest.mark.parametrize(
    ("content", "hint"),
    [(b"\x1c\0\0\0TFL3" + bytes(20), "TFLite"), (b"\x80\x02\x8a\x0a" + bytes(20), "PyTorch")],
)
def test_other_formats_are_named(tmp_path, content, hint):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(InputError, match=hint):
        onnx_file.read(tmp_path / "m.onnx")


def test_a_made_up_mask_covers_the_past_and_the_new_tokens(tmp_path):
    def decoder(total):
        proto = support.model(
            """g (float[past_sequence_length] past, float[sequence_length] x, float[t] mask)
                => (float[t] y) { all = Concat<axis=0>(past, x)  y = Mul(all, mask) }"""
        )
        proto.graph.input[2].type.tensor_type.shape.dim[0].dim_param = total
        return proto

    totals = ["past_sequence_length + sequence_length", "total_sequence_length"]
    functions = {f"f{k}": decoder(total) for k, total in enumerate(totals)}
    library = tvmpack.load(support.build(tmp_path, functions)["native"])
    for name in functions:
        sizes = samples.dimension_values(library, name, 5, spread=True)
        inputs = samples.made_up_inputs(library, name, sizes)
        expected = np.concatenate([inputs["past"], inputs["x"]]) * inputs["mask"]
        np.testing.assert_array_equal(library[name](inputs), expected)


def test_local_functions_may_nest_and_take_attributes(tmp_path):
    proto = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20, "own": 1]>
        g () => (float[4] y) { half = own.twice<slope=0.5>(t)  y = own.twice(half) }
        <domain: "own", opset_import: ["own": 1]>
        twice <slope> (x) => (y) { t = own.leak<a: float = @slope>(x)  y = own.leak(t) }
        <domain: "own", opset_import: ["": 20]>
        leak <a: float = 0.25> (x) => (y) { y = LeakyRelu<alpha: float = @a>(x) }""")
    proto.graph.initializer.append(
        onnx.numpy_helper.from_array(np.float32([-128, 8, -256, 0]), "t")
    )
    onnx.save(proto, tmp_path / "m.onnx")
    graph = import_onnx(EntrySpec("f", "f", OnnxSource(tmp_path / "m.onnx")))
    assert graph.steps[-1].reads[0].data.tolist() == [-1, 8, -2, 0]


BRANCH = "g () => (float[2] t) { t = Neg(x)  t = Abs(x) }"


@pytest.mark.parametrize(
    ("inputs", "nodes", "name"),
    [
        ("float[2] x", "y = Neg(x)  y = Abs(x)", "y"),
        ("float[2] x", "w = Abs(x)  y = Add(x, w)", "w"),
        ("float[2] x", "x = Abs(w)  y = Add(x, w)", "x"),
        ("float[2] x, float[2] x", "y = Neg(x)", "x"),
        ("float[2] x", "y = LeakyRelu<alpha=0.5, alpha=0.25>(x)", "alpha"),
        ("float[2] x, bool c", f"y = If<then_branch={BRANCH}, else_branch={BRANCH}>(c)", "t"),
    ],
)
def test_a_graph_that_can_be_read_in_two_ways_is_refused(tmp_path, inputs, nodes, name):
    proto = support.model(f"g ({inputs}) => (float[2] y) {{ {nodes} }}", w=normal(2))
    onnx.save(proto, tmp_path / "m.onnx")
    with pytest.raises(InputError, match=f'"{name}" more than once'):
        import_onnx(EntrySpec("f", "f", OnnxSource(tmp_path / "m.onnx")))


@pytest.mark.parametrize("mark", ["?", "*", "-1", "None"])
def test_a_mark_for_any_size_ties_no_axes_together(mark):
    value = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [mark, mark, "n"])
    assert list(onnx_file.declared_shape(value)) == [None, None, "n"]
