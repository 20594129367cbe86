"""A bundle's manifest, plan and graph JSON, through all that reads them in Python."""

import json
import shutil
from dataclasses import asdict

import numpy as np
import onnx

import tvmpack
from parsers.faults import attempt
from parsers.mutation import changed_json
from tvmpack import integrity, provenance, shape_rules, tuning_use
from tvmpack.bench import budgets
from tvmpack.bundle import MANIFEST, Bundle
from tvmpack.cli.inspect_command import inspect
from tvmpack.layers.record import read_record
from tvmpack.loader import samples
from tvmpack.pack import pack
from tvmpack.recipe import load_jobs

MODELS = {
    "dense": """(float[n,4] x, int64[2] i) => (float[2,4] y) {
        p = MatMul(x, w)  q = Add(p, x)  y = Gather(q, i) }""",
    "flow": """(float[4] x, int64 turns) => (int64[1,?] y) {
        z = Loop(turns, , x) <body = b (int64 i, bool c, float[4] a) => (bool d, float[4] r) {
            d = Identity(c)  r = Neg(a) }>
        y = NonZero(z) }""",
}
RECIPE = """
name: seed
tuning: records.txt
functions: {dense: {model: dense.onnx, dims: {n: 2..9}}, flow: {model: flow.onnx}}
targets: {native: {target: llvm, offload: [adder]}}
offloads:
  adder:
    rules:
      - match: add
        call: "for (int i = 0; i < {out0.size}; i++) {out0}[i] = {in0}[i] + {in1}[i]"
"""


def seed_project(folder):
    """Its recipe. The bundle beside it has an open size, an offload, a loop and a found size."""
    recipe = folder / "recipe.yaml"
    if not (folder / "dist/native").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in MODELS.items():
            model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> g {text}')
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(4, dtype="f"), "w"))
            onnx.save(model, folder / f"{name}.onnx")
        recipe.write_text(RECIPE)
        tvmpack.build(recipe)
    return recipe


class _BundleFile:
    """It works on a copy of the seed bundle."""

    def __init__(self, shared, scratch):
        [self.job] = load_jobs(seed_project(shared / "seed"))
        self.scratch, self.folder = scratch, shutil.copytree(self.job.out, scratch / "bundle")
        self.manifest = json.loads((self.folder / MANIFEST).read_bytes())

    def mutate(self, content, random):
        return changed_json(content, random)

    def show(self):
        inspect(self.folder, page=self.scratch / "page.html")


class Manifest(_BundleFile):
    def seeds(self):
        needs = {
            "gpu": {"driver_cuda": "13.0", "archs": ["sm_90"], "ptx": "90", "libraries": ["cudnn"]},
            "opencl": {"version": "1.2", "extensions": ["cl_khr_fp64"]},
        }
        with_gpu = self.manifest | {"needs": self.manifest["needs"] | needs}
        without_plan = {key: value for key, value in self.manifest.items() if key != "plan"}
        return [json.dumps(each).encode() for each in (self.manifest, with_gpu, without_plan)]

    def read(self, content):
        (self.folder / MANIFEST).write_bytes(content)
        bundle = Bundle.open(self.folder)
        attempt(self.show)
        attempt(integrity.check, bundle)
        if use := bundle.manifest.get("tuning"):
            print(tuning_use.summary("native", use), *tuning_use.warnings({"native": use}))
        attempt(budgets.size_checks, bundle, "1MB")
        attempt(lambda: list(provenance.changes(self.job, bundle.manifest)))
        for entry in MODELS:
            attempt(lambda entry: asdict(read_record(bundle, entry)), entry)
        attempt(self._call)
        # A wheel costs as much as a hundred inputs.
        attempt(pack, self.folder, sum(content) % 64 == 0, str(self.scratch), "seed", "1")

    def _call(self):
        with tvmpack.load(self.folder, threads=1) as library:
            for entry, signature in library.signatures.items():
                sizes = samples.dimension_values(library, entry, 3)
                # Large sizes are for the caller to refuse, and not worth their time here.
                if max(sizes.values(), default=0) < 10_000:
                    inputs = samples.made_up_inputs(library, entry, sizes)
                    library[entry](inputs)
                    if rules := library.bundle.manifest["entries"][entry].get("shape_rules"):
                        shapes = [inputs[info.name].shape for info in signature.inputs]
                        extremes = {"min": min, "max": max, "measured": lambda _: 1}
                        shape_rules.output_shapes(rules, shapes, extremes)


class Plan(_BundleFile):
    """Whoever changes a file can change its hash in the manifest too."""

    def seeds(self):
        return [(self.job.out / self.manifest["plan"]).read_bytes()]

    def read(self, content):
        self._replace(self.manifest["plan"], content)
        attempt(self.show)
        read_record(Bundle.open(self.folder), "dense")

    def _replace(self, name, content):
        (self.folder / name).write_bytes(content)
        self.manifest["files"][name] = integrity.identify(self.folder / name)._asdict()
        (self.folder / MANIFEST).write_text(json.dumps(self.manifest))


class Graph(Plan):
    """It is read where a bundle has no plan."""

    def seeds(self):
        return [(self.job.out / f"{entry}.graph.json").read_bytes() for entry in MODELS]

    def read(self, content):
        self.manifest.pop("plan", None)
        entry = "flow" if b"turns" in content else "dense"
        other = "dense.graph.json" if entry == "flow" else "flow.graph.json"
        self._replace(other, (self.job.out / other).read_bytes())
        self._replace(f"{entry}.graph.json", content)
        attempt(self.show)
        read_record(Bundle.open(self.folder), entry)
