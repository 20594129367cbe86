"""The file of tuning records. Each line stands alone, so that files merge line by line.

    v1 MACHINE KIND SIGNATURE THREADS SPEEDUP NAME=OPTION...  # a note

An option is only ever compared with those that a schedule offers.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tvmpack import limits, whole_file
from tvmpack.errors import InputError, first_few

VERSION = 1
HEADING = "# tvmpack tune: version, machine, kind, signature, threads, speed-up, choices"
_RECORD = re.compile(
    rf"v{VERSION} ([\w.+/-]{{1,400}}) (kernel|layer) ([0-9a-f]{{16}}) (\d{{1,4}}) (\d{{1,6}}\.\d\d)"
    r"((?: [a-z0-9_]{1,64}=[\w.+-]{1,64}){0,64})",
    re.ASCII,
)
_OTHER_VERSION = re.compile(rf"v(?!{VERSION} )(\d{{1,9}}) ", re.ASCII)


@dataclass(frozen=True)
class Record:
    machine: str
    kind: str  # "kernel" for a schedule's choices, "layer" for a pass's
    signature: str
    threads: int
    speedup: float  # over the defaults
    settings: tuple[tuple[str, str], ...]  # those that are not the default
    note: str = field(default="", compare=False)

    @property
    def key(self) -> tuple[str, str]:
        return self.machine, self.signature

    def line(self) -> str:
        words = [f"v{VERSION}", self.machine, self.kind, self.signature, str(self.threads)]
        words += [f"{self.speedup:.2f}", *map("=".join, self.settings)]
        note = re.sub(r"[^ -~]", "?", self.note)
        return " ".join(words) + f"  # {note}" * bool(note)


@dataclass
class Records:
    """What a file holds."""

    by_key: dict[tuple[str, str], Record] = field(default_factory=dict)
    damaged: list[int] = field(default_factory=list)  # lines, counted from 1
    other_versions: dict[int, list[int]] = field(default_factory=dict)  # likewise
    other_lines: list[str] = field(default_factory=list)  # those, and comments
    is_missing: bool = False
    is_foreign: bool = False  # it has text or data, and no sign of being a file of records

    def of(self, machine: str) -> dict[str, Record]:
        return {signature: r for (own, signature), r in self.by_key.items() if own == machine}

    def problems(self) -> Iterator[str]:
        if self.damaged:
            yield f"skipped damaged records on {_lines_text(self.damaged)}"
        for version, lines in sorted(self.other_versions.items()):
            yield (
                f"skipped records of version {version} on {_lines_text(lines)};"
                f" this tvmpack reads version {VERSION}"
            )


def parse(content: bytes) -> Records:
    """It never fails. Of two records for one kernel the faster counts, whatever their order."""
    records = Records()
    text = content.decode("utf-8-sig", "surrogateescape")
    for number, line in enumerate(text.split("\n"), 1):
        data, _, note = line.partition("#")
        data = " ".join(data.split())
        if record := _record(data, note.strip()):
            rival = records.by_key.get(record.key, record)
            records.by_key[record.key] = max(record, rival, key=lambda r: (r.speedup, r.line()))
            continue
        if other := _OTHER_VERSION.match(data):
            records.other_versions.setdefault(int(other[1]), []).append(number)
        elif data:
            records.damaged.append(number)
        if line.strip() not in ("", HEADING):
            records.other_lines.append(line.rstrip())
    records.is_foreign = bool(records.damaged) and not records.by_key and HEADING not in text
    return records


def read(path: Path) -> Records:
    try:
        if path.exists() and not path.is_file():
            raise OSError("it is not a regular file")
        content = whole_file.read(path, limits.MEASUREMENT_BYTES)
    except FileNotFoundError:
        return Records(is_missing=True)
    except OSError as error:
        message = f"cannot read the tuning records {path}: {error.strerror or error}"
        raise InputError(message, remedy='Correct the recipe\'s "tuning".') from None
    return parse(content)


def update(path: Path, new: Iterable[Record], dropped: Collection[tuple[str, str]] = ()) -> None:
    """All else in the file stays, even what this version cannot read."""
    records = read(path)
    kept = {key: record for key, record in records.by_key.items() if key not in dropped}
    kept.update((record.key, record) for record in new)
    lines = [HEADING, *records.other_lines, *(kept[key].line() for key in sorted(kept))]
    with whole_file.writing(path) as file:
        file.write("".join(f"{line}\n" for line in lines).encode("utf-8", "surrogateescape"))


def prune(path: Path, machine: str, used: Collection[str]) -> None:
    own = read(path).of(machine)
    if unused := [record.key for signature, record in own.items() if signature not in used]:
        update(path, [], unused)


def _record(data: str, note: str) -> Record | None:
    if not (found := _RECORD.fullmatch(data)):
        return None
    machine, kind, signature, threads, speedup, words = found.groups()
    settings = dict(word.split("=") for word in words.split())
    if len(settings) < len(words.split()):
        return None
    pairs = tuple(sorted(settings.items()))
    return Record(machine, kind, signature, int(threads), float(speedup), pairs, note)


def _lines_text(lines: list[int]) -> str:
    return f"line{'s' * (len(lines) > 1)} {first_few(list(map(str, lines)), 5)}"
