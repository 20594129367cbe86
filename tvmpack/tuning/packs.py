"""A batch for a machine that has neither TVM nor Python, and the results that come back."""

from __future__ import annotations

import io
import shutil
from collections.abc import Sequence
from pathlib import Path

from tvmpack import limits, tuning_records, whole_file
from tvmpack.cache.shared import Cache
from tvmpack.errors import InputError
from tvmpack.job import Job
from tvmpack.tuning import judging, results
from tvmpack.tuning.batch import CURRENT, UNTUNED
from tvmpack.tuning.ledger import Ledger
from tvmpack.tuning.outcome import Outcome, outcome_of, require_sound

# All of a target's packs continue one search.
PURPOSE = "packs"
_README = """Candidates from "tvmpack tune --pack". On the target's machine, while that is idle:

    ./{program} > results.txt

Then, beside the recipe:

    tvmpack tune RECIPE --results results.txt
"""


def check_destination(folder: Path) -> None:
    """Only an earlier pack is written over."""
    if folder.exists() and not (
        folder.is_dir() and (_is_pack(folder) or not any(folder.iterdir()))
    ):
        raise InputError(f"{folder} exists, and is no pack", remedy="Give --pack a new folder.")


def write(files: Sequence[Path], folder: Path) -> None:
    readme = _README.format(program=files[0].name)
    with whole_file.writing(folder / "README.txt") as file:
        file.write(readme.encode())
    for path in files:
        mode = path.stat().st_mode & 0o777
        with whole_file.writing(folder / path.name, mode) as file, path.open("rb") as source:
            shutil.copyfileobj(source, file)


def read_results(path: Path, jobs: Sequence[Job], cache: Cache) -> tuple[Job, Outcome]:
    """Into the records of the target that they are for."""
    try:
        content = whole_file.read(path, limits.MEASUREMENT_BYTES)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    # PowerShell redirects output as UTF-16.
    text = content.decode("utf-16" if content[:2] == b"\xff\xfe" else "utf-8-sig", "replace")
    measured = results.parse(io.StringIO(text, newline=None), str(path))
    target, batch = measured.heading.target, measured.heading.batch
    job = next((job for job in jobs if job.target_name == target), None)
    if job is None or job.tuning is None:
        remedy = "Give the recipe that the pack was made from."
        raise InputError(f'{path} has results for another target, "{target}"', remedy=remedy)
    require_sound(measured, cache.warn)
    if not measured.is_complete:
        cache.warn(f"{path} ends early, so only a part of it counts")
    ledger = Ledger(job.tuning, batch.machine, PURPOSE, cache)
    search, judge = ledger.search, judging.Judge(measured)
    search.learn(measured)
    if tuning_records.parse("\n".join(r.line() for r in search.records.values()).encode()).damaged:
        raise InputError(f"{path} is damaged", remedy="Copy it again, or run the pack again.")
    ledger.save()
    for number, case in enumerate(measured.heading.cases):
        if judging.is_faster(judge.whole(number, CURRENT), judge.whole(number, UNTUNED)):
            cache.warn(f"with its earlier records, {case.entry} was slower than with none")
    return job, outcome_of(search, measured, None)


def _is_pack(folder: Path) -> bool:
    readme = folder / "README.txt"
    return readme.is_file() and readme.read_bytes().startswith(_README[:40].encode())
