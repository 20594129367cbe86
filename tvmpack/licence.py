"""tvmpack's licence, which goes wherever its runtime does."""

from pathlib import Path

IDENTIFIER = "Apache-2.0"
_PACKAGE = Path(__file__).parent


def file() -> Path:
    """A wheel has it inside the package, and a checkout above it."""
    inside = _PACKAGE / "LICENSE"
    return inside if inside.exists() else _PACKAGE.parent / "LICENSE"
