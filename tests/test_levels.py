"""Code for a CPU uses no instruction that the library does not check for when it opens."""

import pytest
from tvm.target import Target, codegen

from tvmpack.compiler.levels import cpu_levels
from tvmpack.errors import InputError
from tvmpack.job import CpuTarget
from tvmpack.recipe.targets import parse_target
from tvmpack.triple import Triple

ARM, RISCV = "armv7-linux-gnueabihf", "riscv64-linux-gnu"


def level_of(triple, cpu, *features):
    return cpu_levels(CpuTarget(Triple.parse(triple), (cpu,), features))[0]


@pytest.mark.parametrize(
    ("triple", "cpu", "checked", "unused"),
    [
        ("x86_64-linux-gnu", "diamondrapids", {"avx512f"}, {"egpr", "ndd", "avx10.2"}),
        ("aarch64-linux-gnu", "olympus", {"sve2"}, {"cssc", "fp16fml", "mops"}),
        ("arm64-apple-darwin", "apple-m1", {"dotprod"}, {"fp16fml"}),
        (ARM, "", {"neon"}, {"vfp4", "hwdiv-arm"}),
        (ARM, "cortex-a9", {"neon"}, {"fp16", "mp"}),
        (ARM, "cortex-a72", {"neon", "vfp4", "hwdiv-arm"}, {"v8", "fp-armv8"}),
        (RISCV, "", set(), {"v", "zba"}),
        (RISCV, "spacemit-x60", {"v", "zvl256b", "zbb"}, {"zicond", "zvfh", "zfh", "zicbop"}),
        (RISCV, "sifive-p670", {"v"}, {"zvbb", "zvl256b", "unaligned-vector-mem"}),
    ],
)
def test_features_are_checked_or_unused(triple, cpu, checked, unused):
    level = level_of(triple, cpu)
    enabled = set(codegen.llvm_get_cpu_features(Target(level.config)))
    assert checked <= set(level.needs.features) <= enabled
    assert not unused & enabled


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "words"),
    [
        (ARM, "cortex-m4", [], "lacks aclass"),
        (ARM, "arm1176jzf-s", [], "lacks v7"),
        (RISCV, "sifive-e76", [], "64-bit code"),
        (RISCV, "", ["-d"], "lacks d"),
        (RISCV, "cortex-a72", [], "no riscv64 CPU"),
    ],
)
def test_a_cpu_that_cannot_run_the_abi_is_refused(triple, cpu, features, words):
    with pytest.raises(InputError, match=words):
        level_of(triple, cpu, *features)


@pytest.mark.parametrize("sign", "+-")
@pytest.mark.parametrize(
    ("triple", "cpu", "feature", "words"),
    [
        (RISCV, "", "vector", 'no riscv64 feature "vector"'),
        ("aarch64-linux-gnu", "cortex-a76", "dotprd", 'Did you mean "dotprod"'),
        ("x86_64-linux-gnu", "skylake-avx512", "avx512", 'Did you mean "avx512f"'),
    ],
)
def test_an_unknown_feature_is_refused(triple, cpu, feature, words, sign):
    with pytest.raises(InputError, match=words):
        level_of(triple, cpu, sign + feature)


@pytest.mark.parametrize(("triple", "feature"), [(RISCV, "neon"), ("x86_64-linux-gnu", "3dnow")])
def test_a_feature_of_other_cpus_may_be_removed_but_not_added(triple, feature):
    assert level_of(triple, "", f"-{feature}").needs.features == level_of(triple, "").needs.features
    with pytest.raises(InputError, match=f'feature "{feature}"'):
        level_of(triple, "", f"+{feature}")


def test_a_known_feature_may_be_removed_even_where_it_is_off():
    level = level_of("aarch64-linux-gnu", "cortex-a76", "-dotprod", "-crc", "-mops")
    assert not {"dotprod", "crc", "mops"} & set(codegen.llvm_get_cpu_features(Target(level.config)))


def test_extensions_may_be_removed_by_gccs_names():
    names = ["fcma", "flagm2", "frintts", "jscvt", "memtag", "profile", "rcpc2", "rng"]
    text = "+no".join(["llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n2", *names])
    (level,) = cpu_levels(parse_target(text, None, [], ""))
    assert not {"complxnum", "fptoint"} & set(level.needs.features)
