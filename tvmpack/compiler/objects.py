"""Adapt TVM's LLVM module to what the target's linker and instructions need."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tvm

from tvmpack.triple import Triple


def adapt(module: Any, triple: Triple, assembly: Iterable[tuple[str, str]] = ()) -> Any:
    """TVM has no options for these changes, but it reads back the text of a module.

    `assembly` is what `Code.assembly` recorded: the names of calls, and what takes their place.
    """
    edits = _edits(triple)
    edits += [(rf"(call <\d+ x \w+> )@{name}\b", rf"\1{text}") for name, text in assembly]
    if not edits:
        return module
    code = module.inspect_source("ll")
    for pattern, replacement in edits:
        code = re.sub(pattern, replacement, code, flags=re.MULTILINE)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "kernels.ll"
        source.write_text(code)
        return tvm.get_global_func("ffi.Module.load_from_file.ll")(str(source), "ll")


def _edits(triple: Triple) -> list[tuple[str, str]]:
    if triple.system == "windows":
        return [
            # The runtime defines these hooks, and COFF lets no definition override another.
            (r"^(@__TVMBackend\w+) = linkonce .*", r"\1 = external dso_local global ptr"),
            (r"^\$__TVMBackend\w+ = comdat any", ""),
            # Or the DLL would export every kernel.
            (r"^(define|@\S+ =)((?: \w+)*) dllexport ", r"\1\2 "),
        ]
    if triple.architecture == "riscv64" or (triple.system, triple.architecture) == (
        "macos",
        "x86_64",
    ):
        # TVM's copies of these helpers take halves in other registers than LLVM passes them in.
        # Without their underscores they are not used, and the C compiler's are.
        return [(r"^define weak (.*)@__(truncsfhf2|extendhfsf2)\(", r"define internal \1@\2(")]
    if triple.architecture == "arm":
        # Or the library would need the unwinder, libgcc_s.
        return [(r"^(attributes #\d+ = \{)", r"\1 nounwind")]
    return []
