"""Targets as TVM's users write them: old strings, today's mappings and tags."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from tvmpack.errors import InputError, suggest
from tvmpack.job import CpuTarget
from tvmpack.recipe import machine_options
from tvmpack.recipe.flags import shell_words
from tvmpack.triple import Triple

_USED = ("mtriple", "mcpu", "mattr", *machine_options.NAMES)
# Hints for TVM's own schedules and for compilers, which change nothing here.
_IGNORED = ("kind", "keys", "device", "model", "num-cores", "tag", "host", "opt-level", "mtune")
GPU_KINDS = ("cuda", "opencl")
_OTHER_KINDS = ("vulkan", "metal", "rocm", "nvptx", "webgpu")


def parse_target(
    target: Any, host: Any, cpus: Sequence[str], where: str, board: CpuTarget | None = None
) -> CpuTarget:
    """`board` is the toolchain's target. It gives the triple, and the CPU if none is named."""
    options = read_options(target, where)
    host_options = read_options(host or options.get("host") or "llvm", where)
    for kind in (options["kind"], host_options["kind"]):
        if kind in GPU_KINDS:
            remedy = 'Put it in "target", with an llvm target or none in "target_host".'
            raise InputError(f"{kind} cannot be a host", where=where, remedy=remedy)
    named = [_triple(o["mtriple"], where) for o in (options, host_options) if "mtriple" in o]
    if len(set(named)) > 1:
        names = " and ".join(map(str, named))
        remedy = 'Remove "target_host": on a CPU it is the target itself.'
        raise InputError(f"target and target_host differ: {names}", where=where, remedy=remedy)
    triple = named[0] if named else board.triple if board else _triple(None, where)
    if board and (board.triple.architecture, board.triple.system) != (
        triple.architecture,
        triple.system,
    ):
        message = f"the target is {triple}, but its toolchain is for {board.triple}"
        raise InputError(message, where=where, remedy='Remove -mtriple, or change "toolchain".')
    cpu, features = _machine(triple, options, where)
    # TVM's users often put the CPU's options into target_host alone.
    host_cpu, host_features = _machine(triple, host_options, where)
    if not (cpu or cpus or features):
        cpu, features = host_cpu, host_features
    if cpus and cpu:
        raise InputError('a target has both "cpus" and -mcpu', where=where, remedy="Remove one.")
    if board and not (cpus or cpu):
        cpus, features = board.cpus, [*board.features, *features]
    levels = tuple(dict.fromkeys(cpus or [cpu]))
    if "native" in levels and triple.architecture != _triple(None, where).architecture:
        message = f"-mcpu=native means this machine, which is not {triple.architecture}"
        raise InputError(message, where=where, remedy="Name the device's CPU, or leave -mcpu out.")
    return CpuTarget(triple, levels, tuple(features), where)


def _machine(triple: Triple, options: dict[str, Any], where: str) -> tuple[str, list[str]]:
    try:
        cpu, features = machine_options.translate(triple, options)
    except ValueError as reason:
        remedy = "Remove the option, or correct it or -mtriple."
        raise InputError(str(reason), where=where, remedy=remedy) from None
    listed = options.get("mattr", [])
    names = ",".join(map(str, listed)) if isinstance(listed, list) else str(listed)
    features += [f if f[0] in "+-" else f"+{f}" for f in names.replace(",", " ").split()]
    for kind, name in [("CPU", cpu or "none"), *(("feature", feature) for feature in features)]:
        if not re.fullmatch(r"[-+]?\w[\w.-]*", name, re.ASCII):
            remedy = "Write them as in -mcpu=cortex-a72 -mattr=+crc,-crypto."
            raise InputError(f'"{name}" cannot name a {kind}', where=where, remedy=remedy)
    return cpu, features


def _triple(text: Any, where: str) -> Triple:
    try:
        return Triple.host() if text is None else Triple.parse(str(text))
    except ValueError as reason:
        remedy = suggest(str(text), (t.gnu_name for t in Triple.supported()), "triples")
        if "msvc" in str(text):
            remedy = 'Use "x86_64-w64-mingw32".'
        elif re.match(r"armv[4-6]", str(text)):
            remedy = "32-bit Arm needs ARMv7 or later, so not a Raspberry Pi 1 or the first Zero."
        message = f"cannot build for {text or 'this machine'}: {reason}"
        raise InputError(message, where=where, remedy=remedy) from None


def read_options(target: Any, where: str) -> dict[str, Any]:
    """A target as a mapping that has its "kind". Only those of llvm are checked here."""
    if isinstance(target, str):
        try:
            target = json.loads(target) if target.lstrip().startswith("{") else _from_string(target)
        except (ValueError, RecursionError) as reason:
            raise InputError(f"cannot read the target: {reason}", where=where) from None
    if not isinstance(target, dict):
        raise InputError(
            'a target must be text, such as "llvm -mcpu=native", or a mapping', where=where
        )
    # As elsewhere in a recipe, a key with nothing after it counts as absent.
    target = {
        name: value for name, value in target.items() if not (name in _USED and value is None)
    }
    kind = str(target.get("kind") or target.get("tag") or "")
    if "/" in kind:
        from tvmpack import worker

        tagged = worker.call("target_of_tag", kind, where)
        return read_options({**tagged, **target, "kind": tagged["kind"]}, where)
    if kind in GPU_KINDS:
        return {**target, "kind": kind}
    if kind in _OTHER_KINDS:
        remedy = "Use llvm, cuda or opencl, or leave this target out with --only."
        raise InputError(f'the target kind "{kind}" is not supported', where=where, remedy=remedy)
    if kind != "llvm":
        remedy = 'A target starts with its kind, as in "llvm -mcpu=native".'
        if re.search("linux|apple|mingw|windows", kind):
            remedy = f'A triple goes after the kind: "llvm -mtriple={kind}".'
        raise InputError(f'unknown target kind "{kind}"', where=where, remedy=remedy)
    for name in target:
        if name not in _USED + _IGNORED:
            remedy = suggest(name, _USED, "options")
            if name.startswith(("+", "-")) and target[name] is None:
                remedy = "Inside {…} a comma ends a value, so put quotes around the features."
            raise InputError(
                f'the target option "{name}" is not supported', where=where, remedy=remedy
            )
    return {**target, "kind": kind}


def _from_string(text: str) -> dict[str, Any]:
    kind, *words = shell_words(text) or [""]
    options: dict[str, Any] = {"kind": kind}
    while words:
        option = re.fullmatch(r"--?([\w-]+)(?:=(.*))?", word := words.pop(0))
        if option is None:
            raise ValueError(f'"{word}" is not an option such as -mcpu=native')
        # Old releases of TVM called the triple -target.
        name, value = {"target": "mtriple"}.get(option[1], option[1]), option[2]
        if value is None and words and not words[0].startswith("-"):
            value = words.pop(0)
        if not value and name in _USED:
            raise ValueError(f"-{name} needs a value")
        if name in options and name != "mattr":
            raise ValueError(f"-{name} is given twice")
        options[name] = f"{options[name]},{value}" if name in options else value
    return options
