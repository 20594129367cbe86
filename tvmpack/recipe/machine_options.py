"""The options that people bring from GCC and Clang, as LLVM's CPU and features."""

from __future__ import annotations

import re
from typing import Any

from tvmpack.triple import Triple

NAMES = ("march", "mfpu", "mfloat-abi", "mabi")
_ABIS = {
    "x86_64": ("sysv",),
    "aarch64": ("lp64", "aapcs"),
    "arm": ("aapcs-linux", "aapcs", "aapcs-vfp"),
    "riscv64": ("lp64d",),
}
_FPUS = {
    "auto": [],
    "vfp": ["-neon"],
    "vfpv3": ["-neon"],
    "vfpv3-d16": ["-neon"],
    "vfpv4": ["+vfp4", "-neon"],
    "vfpv4-d16": ["+vfp4", "-neon"],
    "neon": ["+neon"],
    "neon-vfpv3": ["+neon"],
    "neon-fp16": ["+neon"],
    "neon-vfpv4": ["+neon", "+vfp4"],
    "neon-fp-armv8": ["+neon", "+vfp4"],
    "crypto-neon-fp-armv8": ["+neon", "+vfp4"],
}
# The extensions after a "+" that LLVM has another name for.
_AARCH64_NAMES = {
    "simd": "neon",
    "fp": "fp-armv8",
    "fp16": "fullfp16",
    "rdma": "rdm",
    "fcma": "complxnum",
    "flagm2": "altnzcv",
    "frintts": "fptoint",
    "jscvt": "jsconv",
    "memtag": "mte",
    "profile": "spe",
    "rcpc2": "rcpc-immo",
    "rng": "rand",
}
_ARM_NAMES = {"fp": [], "simd": ["+neon"], "nosimd": ["-neon"], "mp": [], "sec": [], **_FPUS}


def translate(triple: Triple, options: dict[str, Any]) -> tuple[str, list[str]]:
    """The CPU, which may be "", and the features. Raises ValueError for a contradiction."""
    _check_abi(triple, options)
    cpu, *extensions = str(options.get("mcpu", "")).split("+")
    features: list[str] = []
    if "march" in options:
        named, features = _march(triple, str(options["march"]).lower())
        if named and cpu and named != cpu:
            raise ValueError(f"-march={named} and -mcpu={cpu} name different CPUs")
        cpu = cpu or named
    features += _extensions(triple, extensions)
    if "mfpu" in options:
        fpu = str(options["mfpu"])
        if triple.architecture != "arm":
            raise ValueError(f"-mfpu is for 32-bit Arm, not for {triple.architecture}")
        if fpu not in _FPUS:
            raise ValueError(f"-mfpu={fpu} is not one of {', '.join(_FPUS)}")
        features += _FPUS[fpu]
    return cpu, features


def _check_abi(triple: Triple, options: dict[str, Any]) -> None:
    """The triple decides the ABI, so these options can only agree with it."""
    if (floats := options.get("mfloat-abi", "hard")) != "hard":
        raise ValueError(f"-mfloat-abi={floats} contradicts {triple}, whose float ABI is hard")
    abis = {"windows": ("ms",)}.get(triple.system, _ABIS[triple.architecture])
    if (abi := options.get("mabi", abis[0])) not in abis:
        raise ValueError(f"-mabi={abi} contradicts {triple}, whose ABI is {abis[0]}")


def _march(triple: Triple, text: str) -> tuple[str, list[str]]:
    architecture = triple.architecture
    base, *extensions = text.split("+")
    # As in llc, it may just repeat the architecture.
    if text.replace("arm64", "aarch64") == architecture:
        return "", []
    if text == "native":
        return text, []
    if architecture == "x86_64" and not re.match(r"arm|aarch|rv\d|riscv", text):
        return text, []
    if architecture == "aarch64" and (found := re.fullmatch(r"arm(v[89](\.\d)?)-?a", base)):
        level = [] if found[1] == "v8" else [f"+{found[1]}a"]
        return "", level + _extensions(triple, extensions)
    if architecture == "arm" and re.fullmatch(r"armv7(-?a|ve)?|armv8-?a", base):
        return "", _extensions(triple, [name for name in extensions if name != "crc"])
    if architecture == "riscv64" and (found := re.fullmatch(r"rv64([a-wy]+)_?(\w*)", text)):
        letters = found[1].replace("g", "imafd")
        if "d" not in letters:
            raise ValueError(f"-march={text} has no doubles, which {triple} needs")
        absent = [f"-{letter}" for letter in "mac" if letter not in letters]
        names = [*letters.replace("i", ""), *filter(None, found[2].split("_"))]
        return "", [f"+{name}" for name in names] + absent
    raise ValueError(f"-march={text} does not fit {triple}")


def _extensions(triple: Triple, names: list[str]) -> list[str]:
    features = []
    for name in names:
        if triple.architecture == "arm" and name in _ARM_NAMES:
            features += _ARM_NAMES[name]
            continue
        sign, name = ("-", name[2:]) if name.startswith("no") else ("+", name)
        features.append(sign + _AARCH64_NAMES.get(name, name))
    return features
