"""Run ONNX's own node cases through a runtime, and sort them by how they end."""

import json
import warnings
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import onnx
import support
import yaml
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

import tvmpack
from tvmpack.compiler.frontends.onnx.importer import import_onnx
from tvmpack.compiler.frontends.onnx.operators import CONVERTERS
from tvmpack.dtypes import DTYPES, is_float
from tvmpack.job import EntrySpec, OnnxSource
from tvmpack.model_files import onnx_file

REFUSALS = support.ROOT / "tests" / "data" / "onnx_refusals.yaml"
_DATA = Path(onnx.__file__).parent / "backend" / "test" / "data"
ENDINGS = ("passed", "refused", "wrong", "crashed")

# The inputs that decide a shape or a mode. The cases feed them; models hold them as constants.
CONSTANT_INPUTS = {
    "Col2Im": [1, 2],
    "DFT": [1, 2],
    "Loop": [0],
    "Pad": [1, 3],
    "Range": [0, 1, 2],
    "Resize": [2, 3],
    "Slice": [3, 4],
    "STFT": [1, 3],
    **{op: [0] for op in ("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow")},
    **{op: [1] for op in ("AffineGrid", "CenterCropPad", "CumProd", "CumSum", "Expand", "OneHot")},
    **{op: [1] for op in ("Reshape", "Squeeze", "Tile", "Unpack", "Unsqueeze")},
    **{op: [1] for op in CONVERTERS if op.startswith("Reduce") or op == "Upsample"},
    **{op: [2] for op in ("Dropout", "MaxUnpool")},
}
# These expect 2e-7, the noise of a float32 FFT, where the result is 0, with a tolerance of 1e-7.
# They are judged against ONNX's reference in float64.
NOISY = ("dft_inverse", "dft_inverse_opset19")
# The list of refusals and the manual's counts are for this release, which needs Python 3.11.
IS_LISTED_RELEASE = onnx.__version__.startswith("1.24.")
# Earlier releases expect other results for these, which ONNX has since corrected.
_CORRECTED = (
    "maxunpool_export_with_output_shape",
    "resize_downsample_scales_cubic_align_corners",
    "resize_downsample_scales_linear_align_corners",
)


class Outcome(NamedTuple):
    ending: str
    reason: str = ""


def _value(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value if value is None or isinstance(value, list) else np.asarray(value)


class Case:
    def __init__(self, case):
        self.name, self.rtol, self.atol = case.name.removeprefix("test_"), case.rtol, case.atol
        self.model = onnx.ModelProto()
        self.model.CopyFrom(case.model)
        graph, opset = self.model.graph, self.model.opset_import[0]
        self.operators = {node.op_type for node in graph.node}
        inputs, self.expected = (list(map(_value, values)) for values in case.data_sets[0])
        self.is_plain = all(
            isinstance(x, np.ndarray) and x.dtype.name in DTYPES for x in inputs + self.expected
        )
        # A case has the opset in which its operator last changed, which may be before our first.
        if len(graph.node) == 1 and not (node := graph.node[0]).domain:
            is_latest = onnx.defs.get_schema(node.op_type).since_version == opset.version
            opset.version = max(opset.version, 7 * is_latest)
        names = [value.name for value in onnx_file.real_inputs(self.model)]
        self.inputs = dict(zip(names, inputs, strict=True))
        for node in graph.node:
            for position in CONSTANT_INPUTS.get(node.op_type, []):
                if position < len(node.input) and (name := node.input[position]) in self.inputs:
                    value = onnx.numpy_helper.from_array(self.inputs.pop(name), name)
                    graph.initializer.append(value)
        if self.name in NOISY:
            wide = {name: x.astype("float64") for name, x in self.inputs.items()}
            exact = ReferenceEvaluator(self.model).run(None, wide)
            self.expected = [x.astype("float32") for x in exact]

    def judge(self, results):
        try:
            self._compare(results, self.expected)
        except AssertionError as error:
            return Outcome("wrong", str(error)[:500])
        return Outcome("passed")

    def _compare(self, actual, expected):
        if isinstance(expected, list):
            assert len(actual) == len(expected), "the number of results differs"
            for pair in zip(actual, expected, strict=True):
                self._compare(*pair)
        elif expected is None or actual is None:
            assert actual is expected, "only one of the results is there"
        else:
            ours, theirs = (f"{x.dtype}{list(x.shape)}" for x in (actual, expected))
            assert ours == theirs, f"{ours} is not {theirs}"
            if not is_float(expected.dtype.name):
                np.testing.assert_array_equal(actual, expected)
                return
            # The tolerances of ONNX's own runner.
            rtol = max(self.rtol, 2**-6) if expected.dtype.name == "bfloat16" else self.rtol
            actual, expected = actual.astype("float64"), expected.astype("float64")
            np.testing.assert_allclose(actual, expected, rtol=rtol, atol=self.atol)


def all_cases():
    """Nodes and small models, without the copies that have an operator's function body."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = [Case(case) for case in collect_testcases(None) if "_expanded" not in case.name]
    is_older = tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24)
    cases = [case for case in cases if not (is_older and case.name in _CORRECTED)]
    return [*cases, *model_cases()]


def _stored_case(name, model, inputs, outputs, rtol=1e-3):
    data_sets = [(inputs, list(map(onnx.load_tensor, outputs)))]
    return Case(SimpleNamespace(name=name, model=model, data_sets=data_sets, rtol=rtol, atol=1e-7))


def model_cases():
    """ONNX's small models of several nodes."""
    for folder in sorted((_DATA / "simple").iterdir()):
        inputs, outputs = (sorted(folder.glob(f"*_0/{side}_*.pb")) for side in ("input", "output"))
        name, model = f"model_{folder.name.removeprefix('test_')}", onnx.load(folder / "model.onnx")
        yield _stored_case(name, model, list(map(onnx.load_tensor, inputs)), outputs)


def light_cases():
    """ONNX's whole networks, whose weights are constants, on the ramp that its runner gives."""
    for path in sorted((_DATA / "light").glob("*.onnx")):
        model = onnx.load(path)
        shapes = map(onnx_file.declared_shape, onnx_file.real_inputs(model))
        inputs = [np.float32(np.arange(np.prod(s)).reshape(s) / np.prod(s)) for s in shapes]
        settings = _DATA / "real" / path.stem.replace("light", "test") / "data.json"
        outputs = sorted(path.parent.glob(f"{path.stem}_output_*.pb"))
        yield _stored_case(
            path.stem, model, inputs, outputs, json.loads(settings.read_text())["rtol"]
        )


def through_tvmpack(cases, folder, build):
    """Each case's outcome. `build` makes one bundle of all the models that are not refused."""
    outcomes, accepted = {}, {}
    for number, case in enumerate(cases):
        path = folder / f"case{number}.onnx"
        onnx.save(case.model, path)
        try:
            import_onnx(EntrySpec(case.name, case.name, OnnxSource(path)))
        except tvmpack.CompileError as refusal:
            first = (refusal.detail or refusal.message).splitlines()[0]
            outcomes[case.name] = Outcome("refused", first.partition(": ")[0])
        except Exception as error:
            outcomes[case.name] = Outcome("crashed", repr(error))
        else:
            accepted[path] = case
    library = tvmpack.load(build({path.stem: str(path) for path in accepted}))
    for path, case in accepted.items():
        try:
            outcomes[case.name] = case.judge(support.as_list(library[path.stem](case.inputs)))
        except tvmpack.TvmpackError as error:
            outcomes[case.name] = Outcome("crashed", str(error))
    return outcomes


def refusals(outcomes):
    """The names of the refused cases, under each reason."""
    found = {}
    for name, outcome in sorted(outcomes.items()):
        if outcome.ending == "refused":
            found.setdefault(outcome.reason, []).append(name)
    return found


def listed_refusals():
    return yaml.safe_load(REFUSALS.read_text())


def table_rows(runtime, cases, outcomes):
    models = [case for case in cases if case.name.startswith("model_")]
    cases = [case for case in cases if case not in models]
    groups = {"all": cases, "plain numeric tensors": [case for case in cases if case.is_plain]}
    for label, group in {**groups, "models": models}.items():
        counts = Counter(outcomes[case.name].ending for case in group)
        numbers = " | ".join(f"{n:,}" for n in (len(group), *(counts[e] for e in ENDINGS)))
        yield f"| {runtime} | {label} | {numbers} |"
