"""What this machine can run."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

# Where /proc/cpuinfo's name for a feature is not LLVM's, give or take punctuation.
_KERNEL_NAMES = {
    "vfp4": "vfpv4", "hwdiv-arm": "idiva",
    "sse3": "pni", "bmi": "bmi1", "lzcnt": "abm", "neon": "asimd", "fullfp16": "asimdhp",
    "rdm": "asimdrdm", "complxnum": "fcma", "dotprod": "asimddp", "fptoint": "frint",
}  # fmt: skip


def missing_features(features: Sequence[str]) -> list[str] | None:
    """Those of LLVM's CPU features that this machine lacks; None if the kernel does not say."""
    try:
        text = Path("/proc/cpuinfo").read_text()
    except OSError:
        return None
    line = re.search(r"^(?:flags|Features)\s*:(.*)$", text, re.MULTILINE)
    if line is None:
        return None
    flags = set(line[1].replace("_", "").split())
    return [f for f in features if not flags & {f.replace(".", ""), _KERNEL_NAMES.get(f)}]
