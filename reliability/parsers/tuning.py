"""Tuning records: they are read, written back, and read again."""

from parsers.mutation import changed_text
from tvmpack import tuning_records
from tvmpack.compiler.choices import Choices

WORDS = (
    "v1 ", "v2 ", " kernel ", " layer ", "0123456789abcdef", " 1.00", " tile=", "=", " ", "\t", "#",
    "\n", "\r\n", "\r", "\ufeff", "\xa0", "\u2028", "<<<<<<<\n", "0", "9", ".",
    tuning_records.HEADING,
)  # fmt: skip


class Tuning:
    def __init__(self, shared, scratch):
        self.path = scratch / "records.txt"

    def seeds(self):
        settings = (("block", "4"), ("tile", "5x2x8"))
        made = [
            tuning_records.Record(
                "x86_64/znver3+avx2", "kernel", "3f" * 8, 1, 1.08, settings, "conv"
            ),
            tuning_records.Record("x86_64/znver3+avx2", "layer", "8c" * 8, 2, 1.31, settings[:1]),
            tuning_records.Record("cuda/sm_90", "kernel", "3f" * 8, 1, 1.0, ()),
        ]
        self.path.unlink(missing_ok=True)
        tuning_records.update(self.path, made)
        whole = self.path.read_bytes()
        return [whole, whole + whole.replace(b"1.08", b"1.20") + b"v2 a later format\n"]

    def mutate(self, content, random):
        return changed_text(content, random, WORDS)

    def read(self, content):
        self.path.write_bytes(content)
        found = tuning_records.read(self.path)
        assert all(problem.isprintable() for problem in found.problems())
        for record in found.by_key.values():
            assert Choices(dict(record.settings)).pick("block", 1, [2, 4]) in (1, 2, 4)
        lines = content.removeprefix("\ufeff".encode()).split(b"\n")
        backwards = tuning_records.parse(b"\n".join([b"", *reversed(lines)]))
        assert backwards.by_key == found.by_key
        tuning_records.update(self.path, [])
        again = tuning_records.read(self.path)
        assert (again.by_key, again.other_lines) == (found.by_key, found.other_lines)
        assert len(again.damaged) == len(found.damaged)
