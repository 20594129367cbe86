"""Read back what `bench --json` printed, as a baseline or as a profile."""

from __future__ import annotations

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, ValidationError

from tvmpack import limits, whole_file
from tvmpack.errors import InputError


class _Part(BaseModel):
    """Keys with defaults are missing from older output."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _Kernel(_Part):
    kernel: str
    total_ms: NonNegativeFloat


class Recorded(_Part):
    entry: str
    inputs: dict[str, list[int]]
    threads: int
    median_ms: NonNegativeFloat
    library_bytes: int | None = None
    params_bytes: int
    arena_bytes: int
    kernels: list[_Kernel] | None = None
    call_ms: list[NonNegativeFloat | None] | None = None
    emulated: bool = False


class _File(_Part):
    entries: list[Recorded] = Field(min_length=1)


def read_baseline(path: Path) -> dict[str, Recorded]:
    return _read(path, "baseline", "")


def read_profile(path: Path) -> dict[str, Recorded]:
    entries = _read(path, "profile", " --profile")
    if any(recorded.kernels is None for recorded in entries.values()):
        raise InputError(f"{path} has no times of kernels", remedy=how_to_record(" --profile"))
    return entries


def how_to_record(options: str = "") -> str:
    return f'Record it with "tvmpack bench BUNDLE{options} --json > FILE".'


def _read(path: Path, role: str, options: str) -> dict[str, Recorded]:
    remedy = how_to_record(options)
    try:
        entries = _File.model_validate_json(whole_file.read(path, limits.MEASUREMENT_BYTES)).entries
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", remedy=remedy) from None
    except ValidationError as error:
        first = error.errors()[0]
        detail = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
        raise InputError(f"{path} is no {role}", detail=detail, remedy=remedy) from None
    return {recorded.entry: recorded for recorded in entries}
