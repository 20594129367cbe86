"""Each earlier definition of an operator, down to opset 7, means what ONNX Runtime takes it to."""

import node_cases
import onnx
import support

import tvmpack
from tvmpack.compiler.frontends.onnx.importer import import_onnx
from tvmpack.job import EntrySpec, OnnxSource

CASES_FOR_EACH_DEFINITION = 4
# ONNX Runtime fails this case in its own version too: it leaves out the definition's epsilon.
WRONG_IN_THE_REFERENCE = {"mvn_zero_variance"}
if support.IS_OLD_ONNX_RUNTIME:
    # It gives NaN for a masked row, wraps opset 9's indices, and skips an empty sequence.
    WRONG_IN_THE_REFERENCE |= {
        "attention_causal_boolmask_nan_robustness",
        "attention_24_fullymasked_qk_matmul_output_mode3_zero",
        "attention_24_qk_matmul_output_mode3_softmax_precision",
        "onehot_negative_indices",
        "onehot_out_of_range_indices",
        "reversesequence_batch",
    }


def earlier_versions(case):
    """The case's node under each, with its inputs as constants, so that importing computes it."""
    (node,), version = case.model.graph.node, case.model.opset_import[0].version
    version = onnx.defs.get_schema(node.op_type, version).since_version - 1
    while version >= 7 and onnx.defs.has(node.op_type, version):
        schema = onnx.defs.get_schema(node.op_type, version)
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        model.opset_import[0].version, model.ir_version = max(schema.since_version, 7), 10
        model.graph.initializer.extend(
            map(onnx.numpy_helper.from_array, case.inputs.values(), case.inputs)
        )
        del model.graph.input[:]
        for output in model.graph.output:
            output.type.tensor_type.ClearField("shape")
        as_attributes(model, schema)
        yield schema.since_version, model
        version = schema.since_version - 1


def as_attributes(model, schema):
    """Move the inputs that were attributes in that version."""
    (node,), latest = model.graph.node, onnx.defs.get_schema(schema.name)
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    while schema.max_input < len(node.input) <= len(latest.inputs):
        name = latest.inputs[len(node.input) - 1].name.lower().removeprefix("constant_")
        given = node.input.pop()
        if given and (name not in schema.attributes or not values[given].size):
            node.input.append(given)
            return
        if given:
            is_list = schema.attributes[name].type.name.endswith("S")
            value = values[given].reshape(-1).tolist()
            node.attribute.append(onnx.helper.make_attribute(name, value if is_list else value[0]))


def test_earlier_definitions_agree_with_onnx_runtime(tmp_path):
    counts, wrong, path = {}, [], tmp_path / "m.onnx"
    for case in node_cases.all_cases():
        if not case.is_plain or len(case.model.graph.node) > 1 or case.model.graph.node[0].domain:
            continue
        if case.name in WRONG_IN_THE_REFERENCE:
            continue
        for version, model in earlier_versions(case):
            key = (*case.operators, version)
            if counts.get(key, 0) == CASES_FOR_EACH_DEFINITION:
                continue
            try:
                expected = support.reference(model, {})
            except Exception:
                continue  # the case is not valid in that version
            onnx.save(model, path)
            try:
                graph = import_onnx(EntrySpec("f", "f", OnnxSource(path)))
            except tvmpack.CompileError:
                continue
            copies = [graph.producer(output).expr for output in graph.outputs]
            results = [x.data.data if x.op == "load" else None for x in copies]
            if all(result is not None for result in results):
                counts[key] = counts.get(key, 0) + 1
                try:
                    for pair in zip(results, expected, strict=True):
                        support.assert_close(*pair, 1e-3 if pair[0].itemsize == 2 else 2e-5)
                except AssertionError as error:
                    wrong.append(f"{case.name} at {version}: {error}")
    assert not wrong, "\n".join(wrong)
    assert len(counts) > 150
