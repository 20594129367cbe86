"""Records may combine any options, so those drawn at random must be right at every size.

For a long run, set TVMPACK_TEST_BATCHES. Each batch after the first takes all the kernels' cases.
"""

import os
import random
from unittest import mock

import pytest
import support
from kernel_cases import CASES

import tvmpack
from tvmpack import tuning_records
from tvmpack.compiler.choices import Choices, spelling
from tvmpack.compiler.levels import cpu_levels
from tvmpack.compiler.lower import ProgramBuilder
from tvmpack.compiler.schedules.cpu import schedule
from tvmpack.compiler.tasks import lower
from tvmpack.compiler.tuned import kernel_signature, machine_names
from tvmpack.compiler.tvm_import import import_tvm
from tvmpack.recipe import load_jobs

FEW = ["symbolic_rows", "depthwise", "attention", "winograd4"]


def write_random_records(job, seed):
    import_tvm()
    draw, levels, pick = random.Random(seed).choice, cpu_levels(job.target), Choices.pick

    def pick_another(self, name, default, options):
        options = [option for option in options if option != default] or [default]
        self.wanted = {name: spelling(draw(options)), **self.wanted}
        return pick(self, name, default, options)

    builder = ProgramBuilder(job, [])
    with mock.patch.object(Choices, "pick", pick_another):
        entries = lower(job, levels, builder, {}, lambda _: None)
        made = {("layer", key): own for entry in entries for key, own in entry.choices.items()}
        for body in builder.bodies:
            own = made["kernel", kernel_signature(body)] = Choices()
            schedule(body, levels[0].machine, own)
    (machine,) = machine_names(job, levels)
    new = (
        tuning_records.Record(machine, *key, 1, 1, tuple(c.wanted.items()))
        for key, c in made.items()
    )
    tuning_records.update(job.tuning, new)


@pytest.mark.parametrize("batch", range(int(os.environ.get("TVMPACK_TEST_BATCHES", "1"))))
def test_random_options(batch, tmp_path):
    cases = CASES if batch else {name: CASES[name] for name in FEW}
    models = {name: case.model for name, case in cases.items()}
    recipe = support.write_recipe(tmp_path, models, tuning="random.tuning")
    write_random_records(*load_jobs(recipe), batch)
    (bundle,) = tvmpack.build(recipe).values()
    use = bundle.manifest["tuning"]
    assert use["tuned"] >= len(cases) and not use["untuned"] and not use["warnings"]
    one, several = (tvmpack.load(bundle, threads) for threads in (1, 5))
    for name, case in cases.items():
        for feed in case.feeds:
            support.assert_close(
                result := several[name](feed), *support.reference(case.model, feed)
            )
            assert result.tobytes() == one[name](feed).tobytes(), name
