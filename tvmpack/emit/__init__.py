"""Writers of a bundle's files. Each reads the `Program` alone, so they cannot disagree."""

from pathlib import Path

RUNTIME_FOLDER = Path(__file__).parent.parent / "runtime"
