"""Write TVM's LLVM module as an object file that the target's linker can take."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import tvm

from tvmpack.triple import Triple


def write_object(module: Any, triple: Triple, path: Path) -> None:
    if edits := _edits(triple):
        # TVM has no options for these, but it reads back the text of a module.
        code = module.inspect_source("ll")
        for pattern, replacement in edits:
            code = re.sub(pattern, replacement, code, flags=re.MULTILINE)
        source = path.with_suffix(".ll")
        source.write_text(code)
        module = tvm.get_global_func("ffi.Module.load_from_file.ll")(str(source), "ll")
    module.write_to_file(str(path))


def _edits(triple: Triple) -> list[tuple[str, str]]:
    if triple.system == "windows":
        return [
            # The runtime defines these hooks, and COFF lets no definition override another.
            (r"^(@__TVMBackend\w+) = linkonce .*", r"\1 = external dso_local global ptr"),
            (r"^\$__TVMBackend\w+ = comdat any", ""),
            # Or the DLL would export every kernel.
            (r"^(define|@\S+ =)((?: \w+)*) dllexport ", r"\1\2 "),
        ]
    if (triple.system, triple.architecture) == ("macos", "x86_64"):
        # There, LLVM passes halves to these helpers as integers, which TVM's copies do not expect.
        # Without their underscores they are not used, and the system's are.
        return [(r"^define weak (.*)@__(truncsfhf2|extendhfsf2)\(", r"define internal \1@\2(")]
    if triple.architecture == "arm":
        # Or the library would need the unwinder, libgcc_s.
        return [(r"^(attributes #\d+ = \{)", r"\1 nounwind")]
    return []
