"""Turn a job's target into TVM targets, one for each level of CPU."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm.target import Target, codegen

from tvmpack.compiler.schedules.cpu.machine import Machine, machine_for
from tvmpack.errors import InputError, suggest
from tvmpack.job import CpuTarget
from tvmpack.program import CpuLevel
from tvmpack.toolchain.host import missing_features

_BASELINES = {"x86_64": "x86-64", "aarch64": "generic"}


@dataclass(frozen=True)
class Level:
    needs: CpuLevel
    config: dict[str, Any]  # of TVM's target
    machine: Machine


def cpu_levels(target: CpuTarget) -> list[Level]:
    """The most demanding first, which is the order in which the library tries them."""
    levels = [_level(target, cpu) for cpu in target.cpus]
    return sorted(levels, key=lambda level: -len(level.needs.features))


def _level(target: CpuTarget, cpu: str) -> Level:
    architecture = target.triple.architecture
    checked = _checked_features(architecture)
    generic = Target({"kind": "llvm", "mtriple": str(target.triple)})
    cpus = list(codegen.llvm_get_cpu_archlist(generic))
    attributes = list(target.features)
    if cpu == "native":
        cpu = codegen.llvm_get_system_cpu()
        cpu = cpu if cpu in cpus and cpu != "generic" else ""
        attributes = _host_features(checked) + attributes
    cpu = cpu or _BASELINES[architecture]
    if cpu not in cpus:
        message = f'LLVM knows no {architecture} CPU "{cpu}"'
        raise InputError(message, where=target.where, remedy=suggest(cpu, cpus, "CPUs"))
    config = {"kind": "llvm", "mtriple": str(target.triple), "mcpu": cpu, "mattr": attributes}
    features = set(codegen.llvm_get_cpu_features(Target(config)))
    added = {feature[1:] for feature in target.features if feature[0] == "+"}
    for name in sorted(added - features - set(checked)):
        message = f'LLVM knows no {architecture} feature "{name}"'
        raise InputError(message, where=target.where, remedy=suggest(name, checked, "features"))
    if architecture == "x86_64" and "64bit" not in features:
        message = f'the CPU "{cpu}" cannot run 64-bit code'
        raise InputError(message, where=target.where, remedy="Use x86-64 for the oldest CPUs.")
    needs = CpuLevel(cpu, tuple(name for name in checked if name in features))
    return Level(needs, config, machine_for(architecture, features))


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
