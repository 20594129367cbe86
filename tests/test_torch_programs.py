"""torch.export programs, judged against the modules that they were exported from."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import support
import torch
from torch import nn
from torch.export import Dim

import tvmpack
from tvmpack import dims
from tvmpack.compiler.frontends.torch import translation
from tvmpack.compiler.frontends.torch.importer import _in_pytorch_terms, import_torch
from tvmpack.compiler.frontends.torch.signature import ProgramDimensions
from tvmpack.compiler.ir.graph import Graph
from tvmpack.job import EntrySpec, TorchSource
from tvmpack.model_files import torch_file, torch_loading, torch_sizes
from tvmpack.recipe import load_jobs
from tvmpack.recipe.scaffold import write_recipe
from tvmpack.verify import torch_reference
from tvmpack.verify.entries import verify_all


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(50, 8), nn.LayerNorm(8)
        self.mix = nn.Conv1d(8, 8, 3, padding=1)

    def forward(self, ids, extra, factor):
        x = self.norm(self.table(ids))
        x = nn.functional.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=True)[:, 0]
        if extra["pairs"].shape[0] % 2 == 0:
            x = x * factor
        rest = [extra["odd"] * ids.sum(), None, extra["pairs"]]
        return {"logits": nn.functional.gelu(self.mix(x.mT)), "rest": rest}


def tagger_inputs(batch, length, pairs):
    extra = {"odd": torch.randn(2 * batch + 1), "pairs": torch.randn(pairs)}
    return torch.randint(50, (batch, length)), extra, 3


def save(path, module, inputs, shapes=None):
    torch.export.save(torch.export.export(module, inputs, dynamic_shapes=shapes), path)
    return path


def module_of(function):
    return type("Module", (nn.Module,), {"forward": lambda self, x: function(x)})()


def spec_of(path, **settings):
    return EntrySpec("f", "f", TorchSource(path), **settings)


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    torch.manual_seed(0)
    module, batch = Tagger().eval(), Dim("batch", max=8)
    shapes = {0: batch, 1: Dim.AUTO}, {"odd": {0: 2 * batch + 1}, "pairs": {0: Dim.AUTO}}, None
    path = tmp_path_factory.mktemp("torch") / "tagger.pt2"
    return module, save(path, module, tagger_inputs(3, 5, 4), shapes)


@pytest.fixture(scope="module")
def recipe(tagger):
    variants = {"one": {"dims": {"batch": 1, "length": 6}}, "any": {}}
    function = {"model": "tagger.pt2", "inputs": {"ids": ["batch", "length"]}, "variants": variants}
    path = support.write_recipe(tagger[1].parent, {"tag": function})
    tvmpack.build(path)
    return path


@pytest.fixture(scope="module")
def library(recipe):
    return tvmpack.load(recipe.parent / "dist/native")


@pytest.mark.parametrize("sizes", [(1, 6, 2), (1, 1, 2), (8, 19, 10)])
def test_it_computes_what_the_module_does(tagger, library, sizes):
    ids, extra, factor = tagger_inputs(*sizes)
    with torch.no_grad():
        wanted = tagger[0](ids, extra, factor)
    results = library["tag"](ids=ids, extra_odd=extra["odd"], extra_pairs=extra["pairs"])
    for ours, theirs in zip(results, [wanted["logits"], *wanted["rest"][::2]], strict=True):
        support.assert_close(ours.numpy(), theirs.numpy())


def test_names_and_ranges_come_from_the_program(library):
    signature = library.signatures["any"]
    assert [output.name for output in signature.outputs] == ["logits", "rest_0", "rest_2"]
    assert signature.inputs[1].shape == ("2 * batch + 1",)
    assert library.bundle.manifest["entries"]["any"]["dims"]["batch"]["max"] == 8
    assert library.signatures["one"].inputs[1].shape == (3,)


@pytest.mark.parametrize(("sizes", "text"), [((9, 4, 2), "batch"), ((2, 4, 3), "% 2")])
def test_sizes_that_it_was_not_traced_for_are_refused(library, sizes, text):
    ids, extra, _ = tagger_inputs(*sizes)
    with pytest.raises(tvmpack.ArgumentError, match=text):
        library["any"](ids, extra["odd"], extra["pairs"])


def test_verify_asks_pytorch(recipe):
    (job,) = load_jobs(recipe)
    verdict = verify_all([replace(job, entries=job.entries[1:])], None, print)
    assert {(c.reference, c.passed) for c in verdict.comparisons} == {("PyTorch", True)}
    assert len({str(c.inputs) for c in verdict.comparisons}) >= 4


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"dims": (("ids_dim0", (1, 9)),)}, "from 0 to 8"),
        ({"inputs": (("ids", (9, None)),)}, "from 0 to 8"),
        ({"inputs": (("extra_pairs", (5,)),)}, "% 2"),
        ({"inputs": (("ids", (2, None)), ("extra_odd", (4,)))}, "must be equal"),
        ({"inputs": (("idz", (2, 2)),)}, "ids"),
    ],
)
def test_a_recipe_cannot_leave_the_programs_ranges(tagger, settings, text):
    with pytest.raises(tvmpack.InputError, match=text):
        dimensions = ProgramDimensions(spec_of(tagger[1], **settings), torch_file.read(tagger[1]))
        dimensions.require_all(Graph(), [])


def test_init_lists_its_dimensions(tagger, tmp_path):
    text = write_recipe(str(tagger[1]), tmp_path / "recipe.yaml", force=False)
    (tmp_path / "recipe.yaml").write_text(text.replace("# dims", "dims").replace("#   ", "  "))
    (spec,) = load_jobs(tmp_path / "recipe.yaml")[0].entries
    assert dict(spec.dims) == {"ids_dim0": (1, 8), "ids_dim1": (1, 64), "extra_pairs_dim0": (1, 64)}
    ProgramDimensions(spec, torch_file.read(tagger[1])).require_all(Graph(), [])


def rewritten(source, path, member, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(member) else old.read(name))
    return path


def test_nothing_is_unpickled(tagger, tmp_path):
    path = rewritten(tagger[1], tmp_path / "a.pt2", "sample_inputs/model.pt", lambda _: b"junk")
    assert torch_loading.load(torch_file.read(path), "").example_inputs is None

    def pickled(text):
        return text.replace(b'"use_pickle": false', b'"use_pickle": true', 1)

    path = rewritten(tagger[1], tmp_path / "b.pt2", "weights_config.json", pickled)
    with pytest.raises(tvmpack.InputError, match=r"(?s)pickled objects.*table\.weight"):
        torch_file.read(path)


def test_a_program_from_a_gpu_loads_without_one(tagger, tmp_path):
    def on_gpu(text):
        return text.replace(b'"type": "cpu", "index": null', b'"type": "cuda", "index": 0')

    path = rewritten(tagger[1], tmp_path / "a.pt2", ".json", on_gpu)
    assert "cuda" in json.dumps(torch_file.read(path).program)
    assert torch_loading.load(torch_file.read(path), "").state_dict["table.weight"].is_cpu


def test_other_files_are_explained(tagger, tmp_path):
    path = tmp_path / "m.pt2"
    torch.save({"w": torch.ones(1)}, path)
    contents = {
        path.read_bytes(): "checkpoint",
        tagger[1].read_bytes()[:-99]: "cut short",
        b"version https://git-lfs.github.com/spec/v1": "git lfs pull",
        b"": "not a torch.export program",
    }
    for content, text in contents.items():
        path.write_bytes(content)
        with pytest.raises(tvmpack.InputError, match=text):
            torch_file.read(path)


def test_without_pytorch_the_extra_is_named(tagger, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(tvmpack.ToolchainError, match=r"\[torch\]"):
        import_torch(spec_of(tagger[1]))


def test_every_operator_without_a_translation_is_named(tagger, tmp_path):
    module = module_of(lambda x: torch.linalg.qr(x)[0] + torch.special.bessel_j0(x))
    path = save(tmp_path / "m.pt2", module, (torch.ones(3, 3),))
    with pytest.raises(tvmpack.CompileError, match=r"(?s)aten\.linalg_qr.*aten\.special_bessel_j0"):
        translation.translate(path, tmp_path / "m.onnx", "")
    path = rewritten(
        path, tmp_path / "n.pt2", "model.json", lambda t: t.replace(b".aten.", b".my.")
    )
    with pytest.raises(tvmpack.CompileError, match=r"(?s)my\.linalg_qr.*my\.special_bessel_j0"):
        torch_loading.load(torch_file.read(path), "")


def test_refused_onnx_operators_get_their_pytorch_names(tmp_path):
    path = save(tmp_path / "m.pt2", module_of(torch.linalg.det), (torch.ones(3, 3),))
    result = translation.translate(path, tmp_path / "m.onnx", "")
    (node,) = (name for name, operator in result.operators.items() if "det" in operator)
    (what,) = _in_pytorch_terms(f"Det: {node}", result)
    assert "linalg_det" in what and what.startswith("aten.")


def test_a_size_without_a_bound_is_not_called_unsupported(tmp_path, monkeypatch):
    path = save(tmp_path / "m.pt2", module_of(lambda x: torch.arange(x.item())), (torch.tensor(3),))
    result = translation.translate(path, tmp_path / "m.onnx", "")
    monkeypatch.setattr("tvmpack.compiler.frontends.torch.importer.translated", lambda *_: result)
    with pytest.raises(tvmpack.CompileError, match="with no bound") as caught:
        import_torch(spec_of(path))
    assert "dims:" in caught.value.remedy


def test_a_module_with_state_is_refused(tmp_path):
    path = save(tmp_path / "m.pt2", nn.BatchNorm1d(3).train(), (torch.randn(4, 3),))
    with pytest.raises(tvmpack.CompileError, match=r"(?s)in place.*running_mean"):
        translation.translate(path, tmp_path / "m.onnx", "")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_reference_in_16_bits_is_also_run_in_float32(tmp_path, dtype):
    module = module_of(lambda x: (x + 4096) - 4096)
    path = save(tmp_path / "m.pt2", module, (torch.ones(2, dtype=dtype),))
    x = np.array([0.5, 1], str(dtype).removeprefix("torch."))
    [[estimate]] = torch_reference.run_reference(spec_of(path), [{"x": x}])
    assert (estimate.precise.tolist(), estimate.stepwise.tolist()) == ([0.5, 1], [0, 0])


@pytest.mark.parametrize(
    "condition",
    [
        "L['x'].size()[0] % 3 == 1 or not L['x'].size()[0] < 9",
        "max(1, L['x'].size()[0] // 2) != 3 and 2 * L['x'].size()[0] ** 2 >= 8",
        "-L['x'].size()[0] + 7 > 0",
    ],
)
def test_conditions_mean_what_they_do_in_python(condition):
    margin = torch_sizes.margin(condition, {}, {"x": (dims.Symbol("n").dim,)})
    for n in range(12):
        assert (dims.evaluate(margin, {"n": n}) >= 0) == eval(
            condition, {"L": {"x": torch.ones(n)}}
        )
    with pytest.raises(torch_sizes.Unreadable):
        torch_sizes.margin("math.floor(L['x'].size()[0] * 0.3) == 1", {}, {"x": (5,)})
