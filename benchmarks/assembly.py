"""The compiler's assembly for layers of real networks, and the loops in it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tvmpack.compiler.codegen import compile_own
from tvmpack.compiler.frontends import import_entry
from tvmpack.compiler.ir.kernel import anonymise
from tvmpack.compiler.ir.winograd import PACKINGS
from tvmpack.compiler.levels import Level
from tvmpack.compiler.passes import optimise
from tvmpack.compiler.schedules.cpu import schedule
from tvmpack.job import EntrySpec, OnnxSource

# From ResNet-50 and MiniLM: the inputs, the nodes, and the shape of the weights.
LAYERS = {
    "3 × 3, direct": (
        "float[1,128,56,56] x",
        "c = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w)  y = Relu(c)",
        (128, 128, 3, 3),
    ),
    "3 × 3, Winograd": (
        "float[1,128,28,28] x",
        "c = Conv<pads=[1,1,1,1]>(x, w)  y = Relu(c)",
        (128, 128, 3, 3),
    ),
    "1 × 1": (
        "float[1,256,14,14] x",
        "c = Conv(x, w)  r = Relu(c)  d = Conv(r, w)  y = GlobalMaxPool(d)",
        (256, 256, 1, 1),
    ),
    "matmul": ("float[128,384] x", "y = MatMul(x, w)", (384, 1536)),
    "batch matmul": (
        "float[12,1024,64] x, float[12,512,64] z",
        "t = Transpose<perm=[0,2,1]>(z)  y = MatMul(x, t)",
        (1,),
    ),
}
_MULTIPLY_ADD = (
    r"(fmla\sv\d+\.4s|v(mla|fma)\.f32\sq|vfm(acc|add)\.v|vfmadd\d+ps\s.*zmm|vdpbf16ps|bfdot|bfmmla)"
)
_SUBTRACT = r"\b(fsub|vsub\.f32|vfsub)"
_STORE = r"(st[rpu1]|vst|vs\d|vse\d|f?s[dw]\s)"


@dataclass(frozen=True)
class Loop:
    """A loop that is one block, with its label first."""

    lines: tuple[str, ...]
    stack_registers: str  # as a pattern

    @property
    def multiply_adds(self) -> list[str]:
        """Those on whole vectors."""
        return [line for line in self.lines if re.match(_MULTIPLY_ADD, line)]

    @property
    def spills(self) -> list[str]:
        """For a loop that has no results to store: its stores, and any use of the stack."""
        stack = rf"\b({self.stack_registers})\b"
        return [line for line in self.lines if re.match(_STORE, line) or re.search(stack, line)]


def kernel_bodies(
    folder: Path, inputs: str, nodes: str, weights: tuple[int, ...], *settings: Any
) -> list[Any]:
    """`settings` are the last arguments of `optimise`."""
    text = f'<ir_version: 10, opset_import: ["": 17]> g ({inputs}) => (float y) {{ {nodes} }}'
    model = onnx.parser.parse_model(text)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    values = np.random.default_rng(0).standard_normal(weights, "float32")
    model.graph.initializer.append(onnx.numpy_helper.from_array(values, "w"))
    onnx.save(model, folder / "layer.onnx")
    graph = import_entry(EntrySpec("layer", "layer", OnnxSource(folder / "layer.onnx")))
    optimise(graph, 3, *settings)
    return [anonymise(stage.nest)[0] for stage in graph.stages]


def product_kernel(folder: Path, layer: str) -> Any:
    """The last kernel of the layer that multiplies."""
    *_, body = (body for body in kernel_bodies(folder, *LAYERS[layer]) if body.nest.contraction)
    assert (body.nest.contraction.packing in PACKINGS) == ("Winograd" in layer)
    return body


def assembly(body: Any, level: Level) -> str:
    function = schedule(body, level.machine)[0].with_attr("global_symbol", "kernel")
    return str(compile_own({"kernel": function}, level).inspect_source("asm"))


def loops(text: str) -> list[Loop]:
    found = []
    frame_pointer = re.search(r"\.cfi_def_cfa [wx]?(29|s0)\b|\.setfp\s(r11)", text)
    stack = "sp|x29|s0|r11" if frame_pointer else "sp"
    for label, block in re.findall(r"^(\.LBB\w+):(.*?)(?=^\.LBB|\Z)", text, re.M | re.S):
        lines = [line.strip() for line in block.splitlines()]
        lines = [line for line in lines if line[:1].isalpha()]
        ends = [i for i, line in enumerate(lines) if line.split()[-1] == label]
        if ends:
            found.append(Loop((f"{label}:", *lines[: ends[0] + 1]), stack))
    return found


def tile_loops(text: str) -> list[Loop]:
    """The loops that sum a register tile over the depth, apart from those for what is left over."""
    # Winograd's transforms also multiply and add, but only they subtract.
    sums = [loop for loop in loops(text) if not re.search(_SUBTRACT, "\n".join(loop.lines))]
    most = max((len(loop.multiply_adds) for loop in sums), default=0)
    return [loop for loop in sums if 2 * len(loop.multiply_adds) > most]
