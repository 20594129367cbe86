"""Turn a job's target into TVM targets, one for each level of CPU."""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tvmpack import machine
from tvmpack.cache import ASIDE
from tvmpack.compiler import kernel_cache, parent
from tvmpack.compiler.schedules.cpu.machine import Machine, machine_for
from tvmpack.compiler.tvm_import import import_tvm
from tvmpack.errors import InputError, suggest
from tvmpack.job import CpuTarget
from tvmpack.program import CpuLevel
from tvmpack.toolchain.host import missing_features
from tvmpack.triple import Triple


@dataclass(frozen=True)
class _Architecture:
    baseline: str  # the CPU of a target that names none
    # Matches the features with instructions that LLVM may choose by itself. Each of them is turned
    # off unless the runtime can check for it, or for a feature that implies it.
    instructions: str
    required: tuple[str, ...] = ()  # features without which a CPU cannot run this ABI
    options: tuple[tuple[str, str], ...] = ()  # without these, LLVM passes floats as integers


_ARCHITECTURES = {
    "x86_64": _Architecture(
        "x86-64",
        r"avx10.*|avxvnniint.*|avxneconvert|egpr|ndd|push2pop2|ppx|ccmp|nf|cf|zu",
        ("64bit", "sse2"),
    ),
    "aarch64": _Architecture(
        "generic",
        r"cssc|mops|hbc|cmpbr|cpa|lut|faminmax|fprcvt|fp16fml|fp8.*|f\d+(f\d+)?mm|sme.*"
        r"|s?sve-.*|sve2[-p].*",
        ("fp-armv8",),
    ),
    "arm": _Architecture(
        "generic",
        r"v[89].*|fp-armv8.*|vfp4.*|fp16.*|fullfp16|bf16|dotprod|i8mm|hwdiv.*|mp|acquire-release",
        ("v7", "aclass", "fp64"),
        (("mfloat-abi", "hard"),),
    ),
    "riscv64": _Architecture(
        "generic-rv64",
        r"[a-z]|[xz][a-z0-9]+|experimental-.*|unaligned-.*",
        ("64bit", "m", "d"),
        (("mabi", "lp64d"),),
    ),
}
_RV64GC = ["+m", "+a", "+f", "+d", "+c", "+zifencei"]
# LLVM accepts these names, but does not list them.
_ALIASES = {"aarch64": ["apple-m1", "apple-m2", "apple-m3", "cobalt-100"]}
# LLVM has dropped these, and never uses them.
_DROPPED = ("3dnow", "3dnowa", "avx512er", "avx512pf", "mpx", "prefetchwt1")


@dataclass(frozen=True)
class Level:
    needs: CpuLevel
    config: dict[str, Any]  # of TVM's target
    machine: Machine
    triple: Triple


def cpu_levels(target: CpuTarget) -> list[Level]:
    """The most demanding first, which is the order in which the library tries them."""
    # Only LLVM knows a CPU's features, and a build that compiles no kernel need not wait for it.
    host = "native" in target.cpus and machine.cpu()
    key = ASIDE + kernel_cache.key_of(replace(target, where=""), host)
    content = parent.cached([key]).get(key)
    if content is None:
        import_tvm()
        content = json.dumps([asdict(_level(target, cpu)) for cpu in target.cpus]).encode()
        parent.keep(key, content)
    levels = [
        Level(
            CpuLevel(**level["needs"] | {"features": tuple(level["needs"]["features"])}),
            level["config"],
            Machine(**level["machine"]),
            target.triple,
        )
        for level in json.loads(content)
    ]
    return sorted(levels, key=lambda level: -len(level.needs.features))


def _removes_nothing(attribute: str) -> bool:
    """If this architecture lacks the feature, as where several targets share one -mattr."""
    names = {*_DROPPED, *(name for each in _ARCHITECTURES for name in _checked_features(each))}
    return attribute[0] == "-" and attribute[1:] in names


def _level(target: CpuTarget, cpu: str) -> Level:
    from tvm.target import Target, codegen

    name = target.triple.architecture
    architecture, checked = _ARCHITECTURES[name], _checked_features(name)
    base = {"kind": "llvm", "mtriple": str(target.triple), **dict(architecture.options)}
    cpus = [*codegen.llvm_get_cpu_archlist(Target(base)), *_ALIASES.get(name, [])]
    attributes = list(target.features)
    if cpu == "native":
        cpu = codegen.llvm_get_system_cpu()
        cpu = cpu if cpu in cpus and cpu != "generic" else ""
        attributes = _host_features(checked) + attributes
    if not cpu or (name, cpu) == ("riscv64", "generic"):
        cpu = architecture.baseline
    if cpu not in cpus:
        message = f'LLVM knows no {name} CPU "{cpu}"'
        remedy = suggest(cpu, cpus, "CPUs")
        if name == "x86_64" and cpu.startswith(("cortex-", "neoverse-")):
            remedy = "That is an Arm CPU: name its triple too, as in -mtriple=aarch64-linux-gnu."
        raise InputError(message, where=target.where, remedy=remedy)

    def config(cpu: str, attributes: list[str]) -> dict[str, Any]:
        return {**base, "mcpu": cpu, "mattr": _RV64GC * (name == "riscv64") + attributes}

    features = _features(config(cpu, attributes))
    known = {*features, *_features(config(cpu, [])), *checked}
    # LLVM ignores a name that it does not know, and lists only the features that are on.
    for feature in sorted({f[1:] for f in target.features if not _removes_nothing(f)} - known):
        if feature not in _features(config(cpu, [f"+{feature}"])):
            message = f'LLVM knows no {name} feature "{feature}"'
            remedy = suggest(feature, checked, "features")
            raise InputError(message, where=target.where, remedy=remedy)
    if lacking := [feature for feature in architecture.required if feature not in features]:
        problem = "64-bit code" if "64bit" in lacking else f"code for {target.triple}"
        message = f'the CPU "{cpu}" cannot run {problem}: it lacks {", ".join(lacking)}'
        remedy = f"Use {architecture.baseline} for the oldest CPUs, and remove none of these."
        raise InputError(message, where=target.where, remedy=remedy)

    needs = CpuLevel(cpu, tuple(feature for feature in checked if feature in features))
    assured = _features(config(architecture.baseline, [f"+{f}" for f in needs.features]))
    unchecked = [f for f in features - assured if re.fullmatch(architecture.instructions, f)]
    if name == "arm" and "neon" not in features:
        unchecked.append("d32")  # only NEON guarantees the upper half of the registers
    final = config(cpu, attributes + [f"-{feature}" for feature in sorted(unchecked)])
    fitted = machine_for(name, _features(final))
    needs = replace(needs, multiplies_bfloat16=bool(fitted.bfloat_lanes))
    return Level(needs, final, fitted, target.triple)


def _features(config: dict[str, Any]) -> set[str]:
    from tvm.target import Target, codegen

    return set(map(str, codegen.llvm_get_cpu_features(Target(config))))


def _checked_features(architecture: str) -> list[str]:
    """Those that generated code may use, which the runtime can detect."""
    source = (Path(__file__).parent.parent / "runtime" / "cpu.c").read_text()
    table = source.partition(f"tp_{architecture}_features[]")[2].partition("};")[0]
    return re.findall(r'"([^"]+)"', table)


def _host_features(checked: list[str]) -> list[str]:
    """A virtual machine may hide features that its CPU's name implies."""
    missing = missing_features(checked)
    if missing is None:
        return []
    # Removals come last, so that nothing can imply them again.
    return [f"+{name}" for name in checked if name not in missing] + [f"-{n}" for n in missing]
