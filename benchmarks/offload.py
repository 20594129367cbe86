"""What an offloaded call costs, against calling the vendor's function directly, both from C."""

from __future__ import annotations

import statistics
import subprocess
from pathlib import Path

import onnx
from common import print_heading, print_row, write_recipe

import tvmpack

HERE = Path(__file__).parent
VENDOR = HERE.parent / "configs/offloads/imp/vendor"
SIDE = 64
MODEL = f"""<ir_version: 10, opset_import: ["": 17]>
    add (int32[{SIDE}, {SIDE}] a, int32[{SIDE}, {SIDE}] b) => (int32[{SIDE}, {SIDE}] c) {{
        c = Add(a, b)
    }}"""
RULE = {"match": "add", "dtypes": ["int32"], "call": "imp_add({in0}, {in1}, {out0}, {out0.size})"}


def call_cost(folder: Path) -> None:
    onnx.save(onnx.parser.parse_model(MODEL), folder / "add.onnx")
    print_heading(f"{SIDE} × {SIDE} int32 add", "direct", "offloaded", "ratio")
    for flags in (["-O2"], ["-O3"], ["-O3", "-march=native"]):
        library = folder / "libImp.so"
        subprocess.check_call(["cc", *flags, "-shared", "-fPIC", VENDOR / "imp.c", "-o", library])
        imp = {"headers": [str(VENDOR / "imp.h")], "libraries": [str(library)], "rules": [RULE]}
        recipe = write_recipe(folder, "offloaded", {"model": "add.onnx"}, offloads={"imp": imp})
        bundle = tvmpack.build(recipe)["native"].path
        program = bundle / "offload_cost"
        includes = [f"-DSIDE={SIDE}", f"-I{bundle}", f"-I{VENDOR}"]
        link = [f"-L{bundle}", "-loffloaded", "-lImp", "-Wl,-rpath,$ORIGIN", "-o", program]
        subprocess.check_call(["cc", "-O2", *includes, HERE / "offload_cost.c", *link])
        turns = [line.split() for line in subprocess.check_output([program]).splitlines()]
        direct, ours = (statistics.median(map(float, side)) for side in zip(*turns, strict=True))
        label = f"vendor's code built with {' '.join(flags)}"
        print_row(label, f"{direct:.0f} ns", f"{ours:.0f} ns", f"{ours / direct:.2f}")
