"""The manual's pages, and the examples in them."""

import re
from collections import Counter
from dataclasses import dataclass

from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Example:
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def file_name(self):
        """A whole file names itself in a comment on its first line."""
        found = re.match(r"(?:#|/\*) ([\w/-]+\.\w+)(?: \*/)?\n", self.text)
        return found and found[1]

    @property
    def script(self):
        """A console's commands start with "$ ", and its other lines are what they print."""
        if self.language != "console":
            return self.text
        return "".join(line[2:] for line in self.text.splitlines(True) if line.startswith("$ "))

    @property
    def printed(self):
        lines = self.text.splitlines() if self.language == "console" else []
        return [line for line in lines if not line.startswith("$ ")]


def examples(*languages, page=None):
    found = []
    for path in PAGES:
        text = path.read_text()
        for block in _FENCE.finditer(text):
            line = text.count("\n", 0, block.start()) + 1
            if (block[1] in languages or not languages) and page in (None, path.name):
                found.append(Example(path.name, line, block[1], block[2]))
    return found


def prose(path):
    return _FENCE.sub("", path.read_text())


def code_spans(path):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(path))]


def anchors(path):
    """As GitHub makes them of headings, with a number for each that is repeated."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    names = Counter(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings)
    return {f"{name}-{n}" if n else name for name, count in names.items() for n in range(count)}
