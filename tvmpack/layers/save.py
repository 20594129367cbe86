"""Keep a run's tensors, and a model of its first wrong layer with a recipe that builds that."""

from __future__ import annotations

import glob
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from tvmpack.job import EntrySpec, Job
from tvmpack.layers import replay
from tvmpack.layers.judge import Finding
from tvmpack.layers.record import Record
from tvmpack.layers.recording import Recording, write_recording
from tvmpack.layers.replay import Expected, Run
from tvmpack.loader import samples
from tvmpack.recipe.document import Document
from tvmpack.recipe.flags import shell_words
from tvmpack.verify.estimate import Estimate

_LAYER = "layer"
# The recipe's keys whose values may name files.
_PATH_KEYS = {
    "toolchain", "extends", "cc", "cxx", "sysroot", "cflags", "ldflags", "env_script", "runner",
    "include_dirs", "sources", "libraries", "device_libraries", "nvcc_flags", "plugin",
}  # fmt: skip
_COMMAND_KEYS = {"cc", "cxx", "cflags", "ldflags", "nvcc_flags", "runner"}
_NAME_KEYS = {*_COMMAND_KEYS, "toolchain", "extends", "device_libraries", "plugin"}


def save_tensors(
    folder: Path, record: Record, recording: Recording, run: Run, expected: Mapping[int, Expected]
) -> None:
    write_recording(folder / "run.recording", recording)
    names = {index: record.layers[index].name for index in run.layers}
    samples.write_arrays(folder / "tensors.npz", {names[i]: a for i, a in run.layers.items()})
    whole = {names[i]: each.whole for i, each in expected.items() if each.whole is not None}
    samples.write_arrays(folder / "reference.npz", whole)
    # That of an earlier run would be mistaken for this one's.
    if (folder / _LAYER / "actual.npz").exists():
        shutil.rmtree(folder / _LAYER)


def save_wrong_layer(
    folder: Path,
    recipe: Path,
    job: Job,
    spec: EntrySpec,
    record: Record,
    run: Run,
    expected: Mapping[int, Expected],
    wrong: Finding,
) -> Path:
    """Returns the folder that has it."""
    folder = folder / _LAYER
    folder.mkdir(exist_ok=True)
    own = expected[wrong.index].own
    assert own is not None
    samples.write_arrays(folder / "actual.npz", {wrong.tensor: run.layers[wrong.index]})
    wanted = own.precise if isinstance(own, Estimate) else own
    samples.write_arrays(folder / "expected.npz", {wrong.tensor: wanted})
    ends = [i for i in run.layers if i < wrong.index and not expected[i].joins_next]
    function, inputs = replay.save_layer(spec, record, run, wrong.index, ends, folder.absolute())
    samples.write_arrays(folder / "inputs.npz", inputs)
    content = _one_target(recipe, job)
    content["functions"] = {spec.function: {**function, "precision": spec.precision}}
    text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
    (folder / "recipe.yaml").write_text(text, "utf-8")
    return folder


def _one_target(recipe: Path, job: Job) -> dict[str, Any]:
    """The recipe's settings for the job's target, for use in another folder."""
    whole = Document(recipe).data
    content: dict[str, Any] = {"name": job.name}
    if whole.get("library"):
        content["library"] = whole["library"]
    if whole.get("targets"):
        content["targets"] = {job.target_name: whole["targets"][job.target_name]}
    if whole.get("toolchains"):
        content["toolchains"] = whole["toolchains"]
    for offload in job.offloads:
        settings = {**whole["offloads"][offload.name], "optional": True}
        if parts := (settings.pop("targets", None) or {}).get(job.target_name):
            settings["targets"] = {job.target_name: parts}
        # Headers are also looked for beside the recipe.
        settings["cflags"] = [*_words(settings.get("cflags")), f"-iquote{job.folder.absolute()}"]
        content.setdefault("offloads", {})[offload.name] = settings
    moved: dict[str, Any] = _with_whole_paths(content, "", job.folder)
    return moved


def _words(value: Any) -> list[Any]:
    return shell_words(value) if isinstance(value, str) else list(value or [])


def _with_whole_paths(value: Any, key: str, folder: Path) -> Any:
    if isinstance(value, dict):
        return {name: _with_whole_paths(item, name, folder) for name, item in value.items()}
    if isinstance(value, list):
        return [_whole_path(item, key, folder) for item in value]
    if isinstance(value, str) and key in _COMMAND_KEYS and "${" not in value:
        return _with_whole_paths(shell_words(value), key, folder)
    return _whole_path(value, key, folder)


def _whole_path(word: Any, key: str, folder: Path) -> Any:
    """`word`, with the file that it names, if it does."""
    if key not in _PATH_KEYS or not isinstance(word, str):
        return word
    flag, path, rest = re.split(r"^(-[IL]|--sysroot=|)(.*?)(:\w+|)$", word, flags=re.DOTALL)[1:4]
    # A bare word is a command's or a toolchain's name.
    is_name = key in _NAME_KEYS and not flag and not re.search(r"[/.]", path)
    exists = (
        path and not path.startswith("~") and glob.glob(str(Path(glob.escape(str(folder)), path)))
    )
    return f"{flag}{folder.absolute() / path}{rest}" if exists and not is_name else word
