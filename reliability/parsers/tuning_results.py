"""What a tuning pack printed, through `tune --results`."""

import subprocess

import onnx

from parsers.mutation import changed_json, changed_text
from tvmpack import tuning_records
from tvmpack.cache.shared import Cache
from tvmpack.cli.tune_command import tune
from tvmpack.machine import digest_of
from tvmpack.recipe import load_jobs
from tvmpack.tuning import packs

MODEL = "g (float[n,24] a, float[24,40] b) => (float[n,40] y) { y = MatMul(a, b) }"
RECIPE = "{tuning: records.txt, functions: {f: {model: f.onnx}}, targets: {t: {target: llvm}}}"
START = b"tvmpack tuning results 1 "
FAULTS = b"differs 0 1 0 2 32 0.5\ndiffers 0 2 -1 2 32 1e-7\nfailed 0 2 0 it hung\n"
WORDS = (
    "\n", "\r\n", "\r", " ", "0", "1", "2", "-1", "9" * 18, "nan", "1e30", "\u2028", "end\n",
    "\nchecked 0 1\n", "\nfailed 0 0 0 x\n", "\nfailed 1 0 0 x\n", "\nmachine 0 qemu\n",
    "\ntime 0 1 0 0\n", "\ntime 1 0 7 1 1\n", f"\n{FAULTS.decode()}",
)  # fmt: skip


def measured(folder):
    """What a pack of a small product prints."""
    if not (folder / "results.txt").exists():
        folder.mkdir(parents=True, exist_ok=True)
        text = f'<ir_version: 10, opset_import: ["": 17]> {MODEL}'
        onnx.save(onnx.parser.parse_model(text), folder / "f.onnx")
        (folder / "recipe.yaml").write_text(RECIPE)
        tune(folder / "recipe.yaml", budget="0.01s", threads=1, candidates=2, pack=folder / "pack")
        (folder / "results.txt").write_bytes(subprocess.check_output(folder / "pack/measure"))
    return (folder / "results.txt").read_bytes()


class Results:
    """An input has the heading as plain JSON. It is given its digest, so that it is read."""

    def __init__(self, shared, scratch):
        heading, _, self.lines = measured(shared / "tuned").partition(b"\n")
        self.heading = bytes.fromhex(heading.split()[-1].decode())
        (scratch / "recipe.yaml").write_text(RECIPE)
        self.jobs = load_jobs(scratch / "recipe.yaml", need_sources=False)
        self.path, self.cache = scratch / "results.txt", Cache(False, None, lambda _: None)

    def seeds(self):
        faulty = self.lines.replace(b"machine", FAULTS + b"machine", 1)
        return [self.heading + b"\n" + lines for lines in (self.lines, faulty)]

    def mutate(self, content, random):
        heading, _, lines = content.partition(b"\n")
        if random.random() < 0.5:
            return changed_json(heading, random) + b"\n" + lines
        return heading + b"\n" + changed_text(lines, random, WORDS)

    def read(self, content):
        heading, _, lines = content.partition(b"\n")
        signed = f"{digest_of(heading.hex())[:16]} {heading.hex()}\n".encode()
        self.path.write_bytes(START + signed + lines)
        records = self.jobs[0].tuning
        records.unlink(missing_ok=True)
        self.cache.warnings.clear()
        packs.read_results(self.path, self.jobs, self.cache)
        assert not tuning_records.read(records).damaged
