"""A target's CPUs as flags that any GCC or Clang knows, and the test that chooses among them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvmpack.emit import c_text
from tvmpack.program import CpuLevel
from tvmpack.triple import Triple

_X86 = ("ssse3", "sse4.1", "sse4.2", "avx", "avx2", "fma", "avx512f", "avx512vl", "avx512bw")
_CPUID = "({ unsigned a = 0, b, c, d; __get_cpuid_count(7, 1, &a, &b, &c, &d); a >> 4 & 1; })"
_HEADERS = {"getauxval": "sys/auxv.h", "__get_cpuid": "cpuid.h"}
_AT_HWCAP = "getauxval(AT_HWCAP) >> {} & 1"
# The features that the kernels gain from: each one's flag, and its test.
_FEATURES: dict[str, dict[str, tuple[str, str]]] = {
    "x86_64": {
        **{
            name: (f"-m{name}", f'__builtin_cpu_supports("{name}")') for name in (*_X86, "avx512dq")
        },
        # Older compilers have no test for it, but it came before FMA.
        "f16c": ("-mf16c", '__builtin_cpu_supports("fma")'),
        "avxvnni": ("-mavxvnni", _CPUID),  # Clang had the flag long before a test
        "avx512vnni": ("-mavx512vnni", '__builtin_cpu_supports("avx512vnni")'),
        "avx512bf16": ("-mavx512bf16", '__builtin_cpu_supports("avx512bf16")'),
    },
    "aarch64": {
        "dotprod": ("-march=armv8.2-a+dotprod", _AT_HWCAP.format(20)),
        # The last -march wins, and BF16 came after the dot products.
        "bf16": ("-march=armv8.2-a+dotprod+bf16", "getauxval(AT_HWCAP2) >> 14 & 1"),
    },
    "arm": {"neon": ("-mfpu=neon", _AT_HWCAP.format(12))},
    "riscv64": {"v": ("-march=rv64gcv", _AT_HWCAP.format(21))},
}
# Only newer compilers know these, so a tree asks for each only if a kernel has its word.
_ON_DEMAND = {"avxvnni": "DOT_QUADS(i32x8", "avx512vnni": "DOT_", "dotprod": "DOT_LANE"}
_ON_DEMAND |= {"avx512bf16": "bfloat16_", "bf16": "bfloat16_"}


class Cpu(NamedTuple):
    name: str
    features: tuple[str, ...]
    flags: list[str]
    tests: list[str]
    bodies: Sequence[str]  # of the kernels


def distinct_cpus(
    triple: Triple, levels: Sequence[CpuLevel], bodies: Sequence[Sequence[str]]
) -> list[Cpu]:
    """The most demanding first. Of levels that C cannot tell apart, the least stands for all."""
    known, cpus = _FEATURES.get(triple.architecture, {}), {}
    if triple.architecture == "aarch64" and triple.system != "linux":
        known = {}  # it has no getauxval
    names = c_text.distinct(c_text.identifier(level.cpu) for level in levels)
    for name, level, own in zip(names, levels, bodies, strict=True):
        has = set(level.features) - ({"f16c"} if "fma" not in level.features else set())
        has -= {f for f, word in _ON_DEMAND.items() if not any(word in body for body in own)}
        features = tuple(feature for feature in known if feature in has)
        tests = list(dict.fromkeys(known[feature][1] for feature in features))
        cpus[features] = Cpu(name, features, [known[f][0] for f in features], tests, own)
    return list(cpus.values())


def chooser(cpus: Sequence[Cpu]) -> Iterator[str]:
    """The definition of `tp_choose_level`."""
    for function, header in _HEADERS.items():
        if any(function in test for cpu in cpus for test in cpu.tests):
            yield f"#include <{header}>\n"
    yield "int tp_choose_level(int *level) {"
    for number, cpu in enumerate(cpus):
        if not cpu.tests:
            yield f"    return *level = {number}, 0;\n}}"
            return
        yield "    if ({})".format(" &&\n        ".join(cpu.tests))
        yield f"        return *level = {number}, 0;"
    needs = ", ".join(cpus[-1].features)
    yield '    return tp_fail(TVMPACK_BAD_DEVICE, "this CPU lacks some of what the kernels need: "'
    yield f'                   "{needs}; export again with its -mcpu");\n}}'
